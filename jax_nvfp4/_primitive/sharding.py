"""Keeps a primitive local under every kind of mesh. Left to itself, XLA would gather its operands.

One rule decides what each device computes. Explicit axes apply it while tracing, with `shard_map`. Auto axes
are known only to XLA's partitioner, which asks for it through `custom_partitioning`. Manual axes need
nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import mesh_axes, shard_count
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape, Signature

Label = str | int  # A core axis's letter, or a batch axis's number.


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The labels of a primitive's arrays and results, and into how many shards each can be split at most."""

    arrays: list[list[Label]]
    results: list[list[Label]]
    max_shards: dict[Any, int]

    @classmethod
    def of(cls, signature: Signature, shapes: Sequence[Shape]) -> "_Axes":
        operation, batch = signature.operation, signature.batch_shape(shapes)
        return cls(
            [[*leaf.batch_axes, *leaf.core_axes] for leaf in signature.leaves],
            [[*range(len(batch)), *letters] for letters in operation.axes()[1]],
            {**dict(enumerate(batch)), **operation.max_shards(signature.core_operands(shapes))},
        )


@dataclasses.dataclass(frozen=True)
class _Partition:
    """The shardings of a primitive's arrays and results, and what one device computes."""

    arrays: tuple[PartitionSpec, ...]
    results: tuple[PartitionSpec, ...]
    compute: Callable[..., tuple[jax.Array, ...]]


def _partition(
    signature: Signature, shapes: Sequence[Shape], specs: Sequence[PartitionSpec], mesh: Any
) -> _Partition:
    """Chooses shardings: x keeps its batch sharding, and w keeps its own on the remaining mesh axes.

    So a mesh axis that splits both, as in FSDP, gathers the packed weight. No block of 16 is ever cut.
    """
    axes, operation, weights = _Axes.of(signature, shapes), signature.operation, signature.weights
    requests = [
        (isinstance(label, str), leaf.operand not in operation.rows, i not in weights, label, entry)
        for i, (leaf, labels, spec) in enumerate(zip(signature.leaves, axes.arrays, specs, strict=True))
        for label, entry in zip(labels, spec, strict=False)
        if i in weights or isinstance(label, int)
    ]
    chosen: dict[Label, tuple[Any, ...]] = {}
    for *_, label, entry in sorted(requests, key=lambda request: request[:3]):
        parallel = operation.parallel_axes if label in operation.parallel_axes else ()
        used = {axis for other, taken in chosen.items() if other not in parallel for axis in taken}
        free = tuple(axis for axis in mesh_axes(entry) if axis not in used)
        if free and axes.max_shards.get(label, 1) % shard_count(mesh, free) == 0:
            chosen.setdefault(label, free)

    contracted = [
        taken
        for label, taken in chosen.items()
        if label not in operation.parallel_axes and any(label not in labels for labels in axes.results)
    ]
    reduced = tuple(axis for taken in contracted for axis in taken)

    def compute(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        if reduced:
            return tuple(operation.reduce(signature, signature.tree.unflatten(arrays), reduced))
        return tuple(signature.bind(arrays))

    def spec_of(labels: list[Label]) -> PartitionSpec:
        return PartitionSpec(*map(chosen.get, labels))

    return _Partition(tuple(map(spec_of, axes.arrays)), tuple(map(spec_of, axes.results)), compute)


def _shardy_rule(
    signature: Signature, shapes: Sequence[Shape], hinted: Sequence[int]
) -> tuple[str, dict[str, Any]]:
    """The primitive in Shardy's notation, with a `_sharding_hint` for each `hinted` array.

    Axes of K, K/2 and K/16 share one factor, of the smallest size.
    """
    axes = _Axes.of(signature, shapes)
    arrays = [*axes.arrays, *([*axes.arrays[i][:-1], "w"] for i in hinted)]
    words = [
        " ".join(
            f"f{label}" if axes.max_shards.get(label, 1) != 1 else f"f{label}_only{i}" for label in labels
        )
        for i, labels in enumerate(arrays + axes.results)
    ]
    kept = {label for labels in axes.results for label in labels}
    contracted = tuple(
        f"f{label}" for label, shards in axes.max_shards.items() if shards != 1 and label not in kept
    )
    rule = f"{', '.join(words[: len(arrays)])} -> {', '.join(words[len(arrays) :])}"
    return rule, {"reduction_factors": contracted}


def _sharding_hint(x: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
    """A dummy operand with the rows of `x` that is larger than the weight. It is never computed.

    Where a mesh axis splits both the rows and the weight, Shardy lays out the result after the larger
    operand. This makes that the rows, as `_partition` has it.
    """
    padding = max(weight.size for weight in weights) // math.prod(x.shape[:-1]) + 1
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])


def _spec_on(mesh: jax.sharding.Mesh, array: jax.ShapeDtypeStruct) -> PartitionSpec:
    """The mesh axes that split each axis of an array, major to minor.

    After a reshape, the partitioner may split an axis by only a factor of a mesh axis. JAX's own decoding
    fails on that. Here such an axis counts as whole.
    """
    indices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    entries = []
    for axis in range(array.ndim):
        starts = np.reshape(
            [indices[device][axis].start or 0 for device in mesh.devices.flat], mesh.axis_sizes
        )
        steps = {name: np.unique(np.diff(starts, axis=i)) for i, name in enumerate(mesh.axis_names)}
        even = {name: step.item() for name, step in steps.items() if step.size == 1 and step > 0}
        entries.append(tuple(sorted(even, key=lambda name: -even[name])) or None)
    return PartitionSpec(*entries)


def partitioned(signature: Signature, *arrays: jax.Array) -> Results:
    """Applies the primitive in a program on several devices, in a form that XLA's partitioner can split."""
    if results := signature.operation.for_partitioner(signature, signature.tree.unflatten(arrays)):
        return results
    shapes = [array.shape for array in arrays]
    hinted = [i for i, leaf in enumerate(signature.leaves) if leaf.operand == "x"][:1]

    def local(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(signature.bind(arrays[: len(shapes)]))

    def partition(mesh: Any, given: Any, results: Any) -> tuple[Any, ...]:
        if mesh.empty:  # The program's shardings name no axes, so every device does all the work.
            devices = sorted(given[0].sharding.device_set, key=lambda device: device.id)
            whole = NamedSharding(jax.sharding.Mesh(np.array(devices), "all"), PartitionSpec())
            return whole.mesh, local, (whole,) * len(results), (whole,) * len(given)
        chosen = _partition(
            signature, shapes, [_spec_on(mesh, array) for array in given[: len(shapes)]], mesh
        )

        def compute(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this under whatever mesh the user has set, but the arrays are one device's.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return chosen.compute(*arrays[: len(shapes)])

        on_mesh = functools.partial(NamedSharding, mesh)
        wanted = (*map(on_mesh, chosen.arrays), *(hint.sharding for hint in given[len(shapes) :]))
        return mesh, compute, tuple(map(on_mesh, chosen.results)), wanted

    function = custom_partitioning(local)
    function.def_partition(
        partition, decode_shardings=False, sharding_rule=lambda *_: _shardy_rule(signature, shapes, hinted)
    )
    weights = [arrays[i] for i in signature.weights]
    return function(*arrays, *(_sharding_hint(arrays[i], weights) for i in hinted))


@functools.cache
def _partitioning() -> Any:
    """The parameter of a primitive that may have to be `partitioned`.

    That is decided at lowering, so that a program on one device holds no trace of it and can be exported and
    cached. But JAX gives the devices to lowering only if the program holds a `custom_partitioning` somewhere,
    parameters included. So this is a program with one.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(identity)(np.float32(0))


def bind_sharded(signature: Signature, arrays: Sequence[jax.Array]) -> Results:
    """Applies a primitive to arrays that may be sharded in any way."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    context = jax.sharding.get_abstract_mesh()
    mesh = next((sharding.mesh for sharding in shardings if not sharding.mesh.empty), context)
    if not mesh.explicit_axes:
        local = mesh.manual_axes or context.manual_axes or any(0 in array.shape for array in arrays)
        return signature.bind(arrays, None if local else _partitioning())

    chosen = _partition(
        signature, [array.shape for array in arrays], [sharding.spec for sharding in shardings], mesh
    )
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.sharding.reshard(list(arrays), list(chosen.arrays))
        if mesh.auto_axes and not mesh.manual_axes:  # Only the partitioner sees all axes.

            def on_auto_axes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
                return tuple(bind_sharded(signature, arrays))

            return jax.sharding.auto_axes(on_auto_axes, axes=mesh.explicit_axes, out_sharding=chosen.results)(
                *arrays
            )
        # Naming the axes when all are Explicit fails under vmap. The empty set means all of them.
        names = frozenset(mesh.explicit_axes if mesh.auto_axes or mesh.manual_axes else ())
        return jax.shard_map(
            chosen.compute, in_specs=chosen.arrays, out_specs=chosen.results, axis_names=names
        )(*arrays)


def apply(operation: Operation, operands: Operands) -> Results:
    """Applies an operation to operands that may be sharded in any way."""
    return bind_sharded(Signature.of(operation, operands), jax.tree.leaves(operands))
