"""Carries what a model says about a dense weight's sharding over to the stored arrays of its view."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.partition_spec import mesh_axes, shard_count
from jax_nvfp4._primitive.operation import varying_over
from jax_nvfp4._swap.reshaping import explicit_part
from jax_nvfp4._swap.rewrite.adapters import Adapter
from jax_nvfp4._swap.rewrite.factors import Index, NeedsDenseError, size_of
from jax_nvfp4._swap.rewrite.view import View
from jax_nvfp4._swap.walker import Equation


def placed(view: View, target: Any, place: Callable[[Any, Any], Any]) -> View:
    """Applies `place(array, sharding)` to the stored arrays, given the dense array's sharding or device.

    A stored axis takes the mesh axes of all that was merged into it, as in `Placement`. So a weight that was
    packed where the model wants it does not move.
    """
    if view.stored is None:
        return view
    if not isinstance(target, NamedSharding):
        # Other kinds of sharding over several devices describe the dense shape, and cannot be translated.
        return view if len(getattr(target, "device_set", ())) > 1 else view.map(lambda a: place(a, target))
    shape, k = view.rows_shape, size_of(view.k_factors)
    ends = list(itertools.accumulate(shape, operator.mul))
    entries: list[Any] = [() for _ in range(len(shape) + 1)]
    for axis, entry in zip(view.axes, target.spec, strict=False):
        if axis and axis[0].index is not Index.NOTHING and entry is not None:
            stored_axis = sum(end <= view.rows_before(axis[0]) for end in ends)
            i = len(shape) if axis[0].index is Index.K else stored_axis
            free = PartitionSpec.UNCONSTRAINED in (entry, entries[i])
            entries[i] = PartitionSpec.UNCONSTRAINED if free else (*entries[i], *mesh_axes(entry))
    pieces = (*shape, 1 if k % BLOCK_SIZE else k // BLOCK_SIZE)
    spec = [
        None if isinstance(entry, tuple) and (not entry or count % shard_count(target.mesh, entry)) else entry
        for entry, count in zip(entries, pieces, strict=True)
    ]
    return view.map(lambda leaf: place(leaf, target.update(spec=PartitionSpec(*spec[: leaf.ndim]))))


def sharded(view: View, spec: PartitionSpec, shape: Sequence[int], mesh: Any) -> tuple[View, View]:
    """Prepares a view for `shard_map`, where each device has this shape of it.

    Returns the view with one device's axes, and the same with a `PartitionSpec` for each stored array.
    """
    split = {}
    for axis, entry in enumerate(spec):
        if shape[axis] != view.shape[axis]:
            view, factor = view.leading(axis)
            shards = view.shape[axis] // shape[axis]
            if factor.size % shards or factor.index is Index.NOTHING:
                raise NeedsDenseError
            split[factor] = entry, factor.size // shards
    rows, along_k = [factor for factor in split if factor.index is Index.ROWS], None
    view, axes = view.isolated(rows)
    for factor in split.keys() - rows:
        along_k, size = split[factor]
        view.k_step(factor, size)
        view = view.map_k(lambda leaf, _: leaf).replace(k_shards=mesh_axes(along_k))
    specs = None
    if view.adapter:
        same_over = tuple(name for name in mesh.axis_names if name not in mesh_axes(along_k))
        view = view.replace(adapter=Adapter(view.adapter.a, view.adapter.b, same_over))
    if view.stored is not None:
        by_axis = {axis: split[factor][0] for axis, factor in zip(axes, rows, strict=True)}
        entries = [*map(by_axis.get, range(len(view.rows_shape))), along_k]
        specs = view.map(lambda leaf: PartitionSpec(*entries[: leaf.ndim]))
        if view.adapter:
            specs = specs.replace(
                adapter=Adapter(PartitionSpec(None, None, along_k), PartitionSpec(), same_over)
            )
        if mesh.explicit_axes:  # `shard_map` refuses an operand that is not already sharded as it asks.
            targets = jax.tree.map(lambda spec: NamedSharding(mesh, explicit_part(spec, mesh)), specs)
            view = jax.sharding.reshard(view, targets)
    for factor, (_, size) in split.items():
        # The analysis keeps a factor of size 1, so that a layout does not depend on the number of devices.
        view = view.resized(factor, None if size == 1 and view.stored is not None else size)
    return view, view if specs is None else view.replace(stored=specs.stored, adapter=specs.adapter)


def all_gather(eqn: Equation, view: View) -> View:
    """Gathers packed bytes inside `shard_map`, as FSDP does the dense weight."""
    axis, names = eqn.params["all_gather_dimension"], mesh_axes(eqn.params["axis_name"])

    def gather(leaf: jax.Array, along: int, tiled: bool) -> jax.Array:
        params = eqn.params | {"all_gather_dimension": along, "tiled": tiled}
        return eqn.primitive.bind(varying_over(leaf, names), **params)

    if not eqn.params["tiled"]:
        view = view.replace(axes=(*view.axes[:axis], (), *view.axes[axis:]))
    # Only the shards of one matrix have the same row scales. Others stay separate rows, and are summed later.
    blocked = view.k_shards == names and any(factor.index is Index.K for factor in view.axes[axis])
    (new,) = view.new_axes([eqn.params["axis_size"]], Index.K if blocked else Index.ROWS)
    if blocked:
        view = view.map_k(lambda leaf, _: gather(leaf, leaf.ndim - 1, True)).replace(k_shards=())
    elif view.adapter and not set(names) <= set(view.adapter.same_over):
        raise NeedsDenseError
    else:
        view = view.map(lambda leaf: gather(leaf, 0, False))
    return view.with_axis(axis, (*new, *view.axes[axis]))
