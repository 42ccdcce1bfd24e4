"""Index arithmetic for views.

A weight's stored values form one row-major array: rows of K. A factor is one digit of the index into the rows
or into K, and an axis of a view is a sequence of factors. So `[D, heads, head_dim]`, stored as
`[heads * head_dim, D]`, has one factor of K and two of the rows. A reshape only regroups factors.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any


class NeedsDenseError(Exception):
    """An operation has no form on packed bytes."""


class Index(enum.Enum):
    """What a factor is a digit of. One that a broadcast adds indexes nothing."""

    ROWS = enum.auto()
    K = enum.auto()
    NOTHING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Factor:
    """One digit of an index.

    Attributes:
        size: How many values it takes now.
        stride, end: The index's step for this digit, and for the next slower one. Slicing changes neither.
    """

    size: int
    stride: int
    end: int
    index: Index


# The slowest factor comes first. An axis of size 1 has none.
Axis = tuple[Factor, ...]


def axes_of(shape: Sequence[int], index: Index, stride: int = 1) -> tuple[Axis, ...]:
    """Returns the axes of a row-major array whose last one has this stride."""
    if not all(isinstance(size, int) and size for size in shape):
        raise NeedsDenseError
    strides = (stride * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    pairs = zip(shape, strides, strict=True)
    return tuple(() if size == 1 else (Factor(size, step, size * step, index),) for size, step in pairs)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def sizes_of(factors: Iterable[Factor]) -> dict[Any, Any]:
    return {factor: factor.size for factor in factors}


def digits_of(index: Index, factors: Iterable[Factor]) -> Axis:
    """Returns the factors of one index, in their stored order."""
    return tuple(sorted((f for f in factors if f.index is index), key=lambda factor: -factor.stride))


def coalesced(factors: Iterable[Factor]) -> Axis:
    """Merges neighbours that are also neighbours in storage, and drops factors of size 1."""
    merged: list[Factor] = []
    for factor in factors:
        is_whole = factor.end == factor.stride * factor.size
        if is_whole and merged and (merged[-1].stride, merged[-1].index) == (factor.end, factor.index):
            slower = merged.pop()
            factor = dataclasses.replace(factor, size=slower.size * factor.size, end=slower.end)
        if factor.size != 1:
            merged.append(factor)
    return tuple(merged)


def regrouped(factors: Iterable[Factor], shape: Sequence[int]) -> tuple[Axis, ...]:
    """Returns the axes after a reshape. It splits factors where it must, and raises if it cannot."""
    left, axes = list(coalesced(factors)), []
    for size in shape:
        axis: Axis = ()
        while (needed := size // size_of(axis)) != 1:
            factor = left.pop(0)
            if needed % factor.size:
                if factor.size % needed:
                    raise NeedsDenseError
                rest = factor.size // needed
                left.insert(0, dataclasses.replace(factor, size=rest, end=factor.stride * rest))
                factor = dataclasses.replace(factor, size=needed, stride=factor.stride * rest)
            axis += (factor,)
        axes.append(axis)
    return tuple(axes)
