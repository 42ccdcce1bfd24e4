"""Reshapes that work on an Explicit mesh, where JAX refuses most merges and splits of sharded axes."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import mesh_axes, shard_count
from jax_nvfp4._primitive.operation import varying_over

# For each axis of an array, the labels of the axes that were merged into it, the slowest first.
Labels = Sequence[Sequence[Hashable]]


def explicit_spec(array: Any) -> tuple[Any, ...]:
    """Returns the Explicit mesh axes of each axis of an array or a type."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    spec = aval.sharding.spec.update(unreduced=frozenset(), reduced=frozenset())
    return (*spec, *[None] * aval.ndim)[: aval.ndim]


def explicit_part(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    """Drops the mesh axes that are not Explicit, which `reshard` refuses."""
    kept = (tuple(name for name in mesh_axes(entry) if name in mesh.explicit_axes) for entry in spec)
    return PartitionSpec(*(names or None for names in kept))


def reshape(x: jax.Array, shape: Sequence[Any]) -> jax.Array:
    """Keeps each sharding that begins where an axis of the result does, and gathers the others."""
    old, shape = explicit_spec(x), tuple(shape)
    if x.shape == shape or not any(old):
        return x.reshape(shape)
    sharding, new = jax.typeof(x).sharding, [None] * len(shape)
    for axis, entry in enumerate(old):
        shards = shard_count(sharding.mesh, entry)
        for i, size in enumerate(shape):
            if (
                entry
                and size != 1
                and size % shards == 0
                and math.prod(shape[:i]) == math.prod(x.shape[:axis])
            ):
                new[i] = entry
    return lax.reshape(x, shape, out_sharding=NamedSharding(sharding.mesh, PartitionSpec(*new)))


def rearrange(x: jax.Array, source: Labels, target: Labels, sizes: Mapping[Any, Any]) -> jax.Array:
    """Splits the axes of `x` into their labels, and merges those as `target` says."""
    old, new = ([label for axis in labels for label in axis] for labels in (source, target))
    if old != new:
        x = reshape(x, [sizes[label] for label in old]).transpose([old.index(label) for label in new])
    return reshape(x, [math.prod(sizes[label] for label in axis) for axis in target])


def resharded(x: jax.Array, aval: Any) -> jax.Array:
    """Gives `x` the Explicit sharding of a type, and inside `shard_map` the mesh axes that it varies over."""
    x = varying_over(x, aval.manual_axis_type.varying)
    return x if explicit_spec(x) == explicit_spec(aval) else jax.sharding.reshard(x, aval.sharding)
