"""The operations that take a view to other views. The analysis and the rewriter both apply them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import mesh_axes
from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.reshaping import explicit_spec
from jax_nvfp4._swap.rewrite import sharding
from jax_nvfp4._swap.rewrite.factors import Index, NeedsDenseError, size_of
from jax_nvfp4._swap.rewrite.view import View, is_view
from jax_nvfp4._swap.walker import Equation, bind


def follow(eqn: Equation, operands: Sequence[Any]) -> list[View]:
    """Applies an equation to views and to the indices that go with them, or raises `NeedsDenseError`."""
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or not any(map(is_view, operands)):
        raise NeedsDenseError
    results = rule(eqn, *operands)
    return results if eqn.primitive.multiple_results else [results]


def is_lookup(eqn: Equation) -> bool:
    """Says whether an equation gathers single rows, which are activations from then on."""
    return eqn.primitive.name == "gather" and sum(size != 1 for size in eqn.params["slice_sizes"]) <= 1


def _cast(eqn: Equation, view: View) -> View:
    dtype = np.dtype(eqn.params["new_dtype"])
    if dtype not in FLOAT_DTYPES:
        raise NeedsDenseError
    return view if dtype == eqn.invars[0].aval.dtype else view.replace(casts=(*view.casts, dtype))


def _reshape(eqn: Equation, view: View, *_: Any) -> View:
    """Also serves `squeeze`."""
    shape = eqn.outvars[0].aval.shape
    if not all(isinstance(size, int) for size in shape):
        raise NeedsDenseError
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    return (view if order is None else view.transpose(order)).reshape(shape)


def _broadcast(eqn: Equation, view: View, *_: Any) -> View:
    given = dict(zip(eqn.params["broadcast_dimensions"], view.axes, strict=True))
    sizes = [1 if given.get(axis) else size for axis, size in enumerate(eqn.outvars[0].aval.shape)]
    return view.replace(
        axes=tuple(given.get(i) or new for i, new in enumerate(view.new_axes(sizes, Index.NOTHING)))
    )


def _select(eqn: Equation, which: Any, first: Any, *others: Any) -> View:
    """`vmap` turns a `cond` into a choice between each operand and its own `stop_gradient`."""
    if any(case is not first for case in others):
        raise NeedsDenseError
    return first


def _join(eqn: Equation, *views: Any) -> View:
    """Stacks or concatenates weights that are packed alike, by copying their packed bytes."""
    if not all(map(is_view, views)) or any(view.adapter for view in views):
        raise NeedsDenseError
    views = tuple(view.reshape(view.shape) for view in views)
    if len({(view.axes, view.casts, jax.tree.structure(view.stored)) for view in views}) > 1:
        raise NeedsDenseError
    view, axis = views[0], eqn.params["axis" if eqn.primitive.name == "stack" else "dimension"]
    if view.stored is not None:
        parts = (part.with_rows_shape(view.rows_shape).stored for part in views)
        view = view.replace(stored=jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts))
    if eqn.primitive.name == "stack":
        view = view.replace(axes=(*view.axes[:axis], (), *view.axes[axis:]))
    (new,) = view.new_axes([len(views)])
    sources = tuple(source for part in views for source in part.sources)
    return view.with_axis(axis, (*new, *view.axes[axis])).replace(sources=sources, k_shards=())


def _slice(eqn: Equation, view: View) -> View:
    starts, sizes = eqn.params["start_indices"], eqn.outvars[0].aval.shape
    for axis, (start, size, stride) in enumerate(
        zip(starts, sizes, eqn.params["strides"] or (1,) * len(sizes), strict=True)
    ):
        if not isinstance(start, int | np.integer):
            raise NeedsDenseError
        if stride == 1 or size == 1:
            view = view.window(axis, int(start), size)
        else:
            view = _every(view, axis, int(start), size, int(stride))
    return view


def _every(view: View, axis: int, start: int, size: int, stride: int) -> View:
    """Takes every `stride`-th index, as one column of the axis split into `[size, stride]`."""
    before, after = view.shape[:axis], view.shape[axis + 1 :]
    first, offset = divmod(start, stride)
    if view.shape[axis] % stride:
        raise NeedsDenseError
    split = view.reshape((*before, view.shape[axis] // stride, stride, *after))
    return split.window(axis + 1, offset, 1).window(axis, first, size).reshape((*before, size, *after))


def _dynamic_slice(eqn: Equation, view: View, *starts: Any) -> View:
    for axis, (atom, start, size) in enumerate(
        zip(eqn.invars[1:], starts, eqn.params["slice_sizes"], strict=True)
    ):
        if isinstance(atom, core.Literal):
            start = int(np.clip(int(atom.val), 0, view.shape[axis] - size))
        view = view.window(axis, start, size)
    return view


def _split(eqn: Equation, view: View) -> list[View]:
    sizes = [int(size) for size in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [view.window(eqn.params["axis"], start, size) for start, size in zip(starts, sizes, strict=False)]


def _unstack(eqn: Equation, view: View) -> list[View]:
    axis, shape = eqn.params["axis"], eqn.outvars[0].aval.shape
    return [view.window(axis, i, 1).reshape(shape) for i in range(view.shape[axis])]


def _gather(eqn: Equation, view: View, indices: Any) -> View:
    """Takes whole rows or matrices. An index that is out of range gives NaN where the gather fills."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    indexed = [axis for axis, size in enumerate(sizes) if size != view.shape[axis]]
    if any(sizes[axis] != 1 for axis in indexed) or _fills_with_a_number(eqn):
        raise NeedsDenseError
    factors, shape = [f for axis in indexed for f in view.axes[axis]], eqn.invars[1].aval.shape[:-1]
    new = iter(view.new_axes(shape))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (() if axis in indexed else view.axes[axis] for axis in range(len(sizes)) if axis not in dropped)
    axes = tuple(next(kept if i in numbers.offset_dims else new) for i in range(eqn.outvars[0].aval.ndim))
    stored = view.fronted(factors, [size_of(factors)])
    if stored is not None:
        positions = _positions(eqn, view.shape, indexed, indices)
        stored = jax.tree.map(lambda leaf: _take(leaf, positions, _fills(eqn)), stored)
    return view.replace(stored=stored, axes=axes, gathered=True, k_shards=())


def _fills(eqn: Equation) -> bool:
    return eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP


def _fills_with_a_number(eqn: Equation) -> bool:
    return _fills(eqn) and eqn.params["fill_value"] is not None and not np.isnan(eqn.params["fill_value"])


def _positions(eqn: Equation, shape: Sequence[int], indexed: Sequence[int], indices: jax.Array) -> Any:
    """Returns each item's position in the merged indexed axes: past their end where it is filled."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    wide = indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)
    starts = dict(zip(numbers.start_index_map, jnp.unstack(wide, axis=-1), strict=True))
    for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, indices.shape[:-1], along)
    clamped = {axis: jnp.clip(start, 0, shape[axis] - sizes[axis]) for axis, start in starts.items()}
    positions = jnp.zeros(indices.shape[:-1], np.int32)
    for axis in indexed:
        positions = positions * shape[axis] + (clamped[axis].astype(np.int32) if axis in starts else 0)
    for axis in starts if _fills(eqn) else ():
        positions = jnp.where(starts[axis] == clamped[axis], positions, math.prod(shape[i] for i in indexed))
    return positions


def _take(leaf: jax.Array, positions: jax.Array, fills: bool) -> jax.Array:
    # An unsigned array is filled with all ones, which as a row's scale is NaN.
    taken, out_sharding = explicit_spec(positions), None
    if any(taken) or any(explicit_spec(leaf)):
        used = {name for entry in taken for name in mesh_axes(entry)}
        rest = (None if used & set(mesh_axes(entry)) else entry for entry in explicit_spec(leaf)[1:])
        mesh = jax.typeof(positions if any(taken) else leaf).sharding.mesh
        out_sharding = NamedSharding(mesh, PartitionSpec(*taken, *rest))
    mode = "fill" if fills else "promise_in_bounds"
    return leaf.at[positions].get(mode=mode, wrap_negative_indices=False, out_sharding=out_sharding)


def _stop_gradient(eqn: Equation, view: View) -> View:
    return view.replace(adapter=lax.stop_gradient(view.adapter)) if view.adapter else view


def _unchanged(eqn: Equation, view: View) -> View:
    return view


_RULES: dict[str, Callable[..., Any]] = {
    "convert_element_type": _cast,
    "transpose": lambda eqn, view: view.transpose(eqn.params["permutation"]),
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "select_n": _select,
    "concatenate": _join,
    "stack": _join,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
    "gather": _gather,
    "copy": _unchanged,
    "name": _unchanged,
    "stop_gradient": _stop_gradient,
    "layout_constraint": _unchanged,
    "pvary": lambda eqn, view: view.map(lambda leaf: bind(eqn, [leaf])[0]),
    "sharding_constraint": lambda eqn, view: sharding.placed(
        view, eqn.params["sharding"], lax.with_sharding_constraint
    ),
    "reshard": lambda eqn, view: sharding.placed(view, eqn.params["dst_sharding"], jax.sharding.reshard),
    "all_gather": sharding.all_gather,
    "all_gather_invariant": sharding.all_gather,
}
