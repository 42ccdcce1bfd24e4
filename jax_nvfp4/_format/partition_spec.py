"""From a dense weight's sharding to that of its NVFP4 leaves."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._format.swizzle import TILE_ROWS


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Any, entry: Any) -> int:
    """Into how many shards one entry of a `PartitionSpec` splits its axis."""
    return math.prod(mesh.shape[axis] for axis in mesh_axes(entry))


def padded_spec(spec: Sequence[Any], ndim: int) -> tuple[Any, ...]:
    """A `PartitionSpec`'s entries, or axis names, with `None` for the axes that they leave out."""
    return (*spec, *[None] * (ndim - len(spec)))


def partition_spec(w: NVFP4Array, spec: PartitionSpec | NamedSharding) -> Any:
    """Turns the sharding that the dense `w` would have into a tree like `w`, with one for each leaf.

    The result serves wherever JAX takes a tree of shardings: `device_put`, `jit`, `shard_map`, Orbax.

    Args:
        w: The array. Its leaves may be abstract.
        spec: A `PartitionSpec` or a `NamedSharding` for `w.shape`. The leaves get the same kind.

    Raises:
        ValueError: A `NamedSharding` would cut a block of 16.
    """
    if not isinstance(w, NVFP4Array):
        raise TypeError(f"w must be an NVFP4Array, got {type(w).__name__}.")
    if not isinstance(spec, PartitionSpec | NamedSharding):
        raise TypeError(f"spec must be a PartitionSpec or a NamedSharding, got {type(spec).__name__}.")
    entries = list(spec.spec if isinstance(spec, NamedSharding) else spec)
    if len(entries) > w.ndim:
        raise ValueError(f"{spec} has {len(entries)} entries, but {w!r} has {w.ndim} axes.")
    entries = list(padded_spec(entries, w.ndim))
    along_k = entries.pop(w.axis)

    if isinstance(spec, NamedSharding):
        k, parts = w.shape[w.axis], shard_count(spec.mesh, along_k)
        if parts > 1 and k % (parts * BLOCK_SIZE):
            raise ValueError(
                f"Splitting K = {k} into {parts} parts would cut a block of {BLOCK_SIZE}. "
                f"Shard this weight along N, or pad K to a multiple of {parts * BLOCK_SIZE}."
            )

    def leaf(*names: Any) -> Any:
        return (
            spec.update(spec=PartitionSpec(*names))
            if isinstance(spec, NamedSharding)
            else PartitionSpec(*names)
        )

    swizzled = None
    if w.swizzled_scales is not None:
        swizzled = leaf(*swizzled_spec(w.codes.shape[-2], entries, getattr(spec, "mesh", None)))
    matrix = leaf(*entries, along_k)
    return dataclasses.replace(
        w, codes=matrix, block_scales=matrix, scale_bits=leaf(*entries), swizzled_scales=swizzled
    )


def swizzled_spec(rows: int, entries: Sequence[Any], mesh: Any) -> PartitionSpec:
    """That of prepacked scales, given the entries for `[..., N]`. They split only into whole tiles."""
    parts = shard_count(mesh, entries[-1]) if mesh else 1
    return PartitionSpec(*entries[:-1], None if rows % (TILE_ROWS * parts) else entries[-1], None)
