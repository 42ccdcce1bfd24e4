"""A weight as the model sees it after casts, transposes, reshapes and slices, over bytes that stay packed.

Slices and gathers act on the stored arrays, along one factor. Nothing else touches them.

The analysis follows dense weights with the same views. They store nothing, and their factors are digits of
the index into the dense array.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.reshaping import rearrange, reshape
from jax_nvfp4._swap.rewrite.adapters import Adapter
from jax_nvfp4._swap.rewrite.factors import (
    Axis,
    Factor,
    Index,
    NeedsDenseError,
    axes_of,
    coalesced,
    digits_of,
    regrouped,
    size_of,
    sizes_of,
)

_static = functools.partial(dataclasses.field, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A lazy array.

    Attributes:
        stored: The `Rows` that it reads, or `None` in the analysis.
        axes: The factors of each axis, the slowest first.
        sources: The operand of the enclosing computation that it comes from, or several that were joined.
        casts: The dtypes that the values have been converted to, in order.
        gathered: Whether a gather made it, so that expanding it costs no more than the dense gather would.
        k_shards: The mesh axes over which `shard_map` has split K, if their devices hold the same rows.
        next_stride: That of a factor that is added. It is past every factor that this view has ever had.
        adapter: What is added to the stored rows. Gradients reach it.
    """

    stored: Any
    axes: tuple[Axis, ...] = _static()
    sources: tuple[int, ...] = _static()
    casts: tuple[np.dtype, ...] = _static(default=())
    gathered: bool = _static(default=False)
    k_shards: tuple[Any, ...] = _static(default=())
    next_stride: int = _static(default=2**64)
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "next_stride", max([self.next_stride, *(f.end for f in self.factors)]))

    @classmethod
    def of_dense(cls, shape: Sequence[int], source: int) -> View:
        return cls(None, axes_of(shape, Index.ROWS), (source,))

    @classmethod
    def of_folded(cls, stored: Any, layout: Layout, folded_shape: Sequence[int], source: int) -> View:
        sizes, order = layout.unfolding(folded_shape)
        rows = len(sizes) - len(layout.contracting)
        axes = (*axes_of(sizes[:rows], Index.ROWS), *axes_of(sizes[rows:], Index.K))
        return cls(stored, tuple(axes[i] for i in order), (source,)).reshape(
            layout.unfolded_shape(folded_shape)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def factors(self) -> Axis:
        return tuple(factor for axis in self.axes for factor in axis)

    @property
    def row_factors(self) -> Axis:
        return digits_of(Index.ROWS, self.factors)

    @property
    def k_factors(self) -> Axis:
        return digits_of(Index.K, self.factors)

    @property
    def repeats(self) -> Axis:
        return digits_of(Index.NOTHING, self.factors)

    def replace(self, **changes: Any) -> View:
        return dataclasses.replace(self, **changes)

    def is_same(self, other: Any) -> bool:
        """Says whether `other`, which was computed from this view or from other sources, is this view."""
        if not isinstance(other, View) or (other.sources, other.casts) != (self.sources, self.casts):
            return False
        return list(map(coalesced, self.axes)) == list(map(coalesced, other.axes))

    def transpose(self, permutation: Sequence[int]) -> View:
        return self.replace(axes=tuple(self.axes[i] for i in permutation))

    def reshape(self, shape: Sequence[int]) -> View:
        return self.replace(axes=regrouped(self.factors, shape))

    def map(self, f: Callable[[Any], Any]) -> View:
        """Applies an operation that changes no value, such as a copy, to each stored array."""
        return self.replace(stored=jax.tree.map(f, self.stored))

    def leading(self, axis: int) -> tuple[View, Factor]:
        """Returns the slowest factor of an axis, made as large as it can be, and a view that has it."""
        view = self.with_axis(axis, coalesced(self.axes[axis]))
        return view, view.axes[axis][0]

    def resized(self, factor: Factor, size: int | None) -> View:
        """Resizes or removes a factor, and leaves the stored arrays as they are."""
        if self.adapter and factor.index is Index.ROWS and not self.adapter.can_cut(factor):
            raise NeedsDenseError
        new = () if size is None else (dataclasses.replace(factor, size=size),)
        axes = (sum((new if f == factor else (f,) for f in axis), ()) for axis in self.axes)
        return self.replace(axes=tuple(axes))

    def new_axes(self, shape: Sequence[int], index: Index = Index.ROWS) -> tuple[Axis, ...]:
        """Makes axes that are slower than all of this view's."""
        return axes_of(shape, index, self.next_stride)

    def isolated(self, factors: Sequence[Factor]) -> tuple[View, list[int]]:
        """Reshapes the stored arrays so that each of these row factors is an axis, and returns which."""
        if self.stored is None:
            return self, [0] * len(factors)
        spans = [(self.rows_before(f), self.rows_before(f) * f.size) for f in factors]
        # Boundaries between axes stay where they can, since merging two axes may lose their sharding.
        ends = set(itertools.accumulate(self.rows_shape, operator.mul))
        kept = {end for end in ends if all(a % end == 0 or end % b == 0 for a, b in spans)}
        cuts = sorted({1, *kept, *itertools.chain(*spans)})
        shape = [b // a for a, b in itertools.pairwise(cuts)]
        return self.with_rows_shape(shape), [cuts.index(start) for start, _ in spans]

    def fronted(self, factors: Sequence[Factor], shape: Sequence[int]) -> Any:
        """Returns the stored arrays with these row factors in front, where they take this shape."""
        if any(factor.index is not Index.ROWS for factor in factors):
            raise NeedsDenseError
        view, axes = self.isolated(factors)
        moved = view.map(lambda leaf: jnp.moveaxis(leaf, axes, range(len(axes))))
        return moved.map(lambda leaf: reshape(leaf, (*shape, *leaf.shape[len(axes) :]))).stored

    @property
    def rows_shape(self) -> tuple[int, ...]:
        return min((leaf.shape for leaf in jax.tree.leaves(self.stored)), key=len)

    def with_rows_shape(self, shape: Sequence[int]) -> View:
        rank = len(self.rows_shape)
        return self.map(lambda leaf: reshape(leaf, (*shape, *leaf.shape[rank:])))

    def rows_before(self, factor: Factor) -> int:
        """Counts the combinations of the row factors that are slower than this one."""
        return size_of(f for f in self.row_factors if f.stride > factor.stride)

    def map_k(self, f: Callable[[Any, int], Any]) -> View:
        """Applies `f(array, values per element)` to the stored arrays that run along K."""
        k, rank = size_of(self.k_factors), len(self.rows_shape)
        if k % BLOCK_SIZE or all(leaf.ndim == rank for leaf in jax.tree.leaves(self.stored)):
            raise NeedsDenseError
        view = self.map(lambda leaf: f(leaf, k // leaf.shape[-1]) if leaf.ndim > rank else leaf)
        return view.replace(adapter=self.adapter and Adapter(f(self.adapter.a, 1), self.adapter.b))

    def k_step(self, factor: Factor, *counts: int) -> int:
        """Returns how many values of K a factor's step spans. Each count of steps must be whole blocks."""
        step = size_of(self.k_factors[1:])
        if factor != self.k_factors[0] or any(count * step % BLOCK_SIZE for count in counts):
            raise NeedsDenseError
        return step

    def window(self, axis: int, start: Any, size: int) -> View:
        """Slices an axis. `start` may be traced, and is then clamped as in `dynamic_slice`."""
        if size == self.shape[axis]:
            return self
        view, factor = self.leading(axis)
        minor, static = size_of(view.axes[axis][1:]), isinstance(start, int)
        if not size or not isinstance(size, int):
            raise NeedsDenseError
        if size == 1 and minor > 1:
            start = start if static or self.stored is None else jnp.clip(start, 0, self.shape[axis] - 1)
            major, rest = (None, None) if start is None else divmod(start, minor)
            return view._window(factor, major, 1).window(axis, rest, 1)
        if minor > 1 and (size % minor or not static or start % minor):
            raise NeedsDenseError
        return view._window(factor, start // minor if static else start, size // minor)

    def dense(self) -> jax.Array:
        """Dequantizes what the view holds."""
        sizes, stored = sizes_of(self.factors), [self.row_factors, self.k_factors]
        values = self.stored.dequantize()
        if self.adapter:
            values = self.adapter.add_to_rows(values, self.stored.numbers, self.row_factors)
        if self.repeats:
            stored.insert(0, self.repeats)
            values = lax.broadcast(values, [size_of(self.repeats)])
        values = rearrange(values, stored, self.axes, sizes)
        return functools.reduce(lambda values, dtype: values.astype(dtype), self.casts, values)

    def _window(self, factor: Factor, start: Any, size: int) -> View:
        view = self
        if factor.index is Index.K:
            step = self.k_step(factor, *((start, size) if isinstance(start, int) else (1,)))
            start = (
                start if isinstance(start, int) else jnp.clip(start, 0, factor.size - size).astype(np.int32)
            )
            view = self.map_k(lambda leaf, unit: _cut(leaf, -1, start * step // unit, size * step // unit))
        elif factor.index is Index.ROWS:
            view, (axis,) = self.isolated([factor])
            view = view.map(lambda leaf: _cut(leaf, axis, start, size))
        view = view if isinstance(start, int) else view.replace(k_shards=())
        return view.resized(factor, None if size == 1 else size)

    def with_axis(self, axis: int, factors: Axis) -> View:
        return self.replace(axes=(*self.axes[:axis], factors, *self.axes[axis + 1 :]))


def is_view(value: Any) -> bool:
    return isinstance(value, View)


def _cut(array: jax.Array, axis: int, start: Any, size: int) -> jax.Array:
    axis %= array.ndim
    if isinstance(start, int):
        return lax.slice_in_dim(array, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
