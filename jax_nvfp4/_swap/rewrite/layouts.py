"""Derives a weight's layout from the roles that its products give to the factors of its index."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.rewrite.factors import Axis

# Neighbouring factors of a dense array: the stride of the fastest, and the end of the slowest.
Span = tuple[int, int]


class Use(NamedTuple):
    """The factors of a dense array in one product. Any others were removed by a scan or an index."""

    contracting: Axis
    batch: Axis
    free: Axis


def layout_for(shape: Sequence[int], uses: Sequence[Use]) -> Layout:
    """Returns the layout in which no use moves packed bytes, or raises `UnsupportedLayerError`.

    N takes what every use leaves free. The rest selects a matrix: first what is scanned or indexed, so that
    one layer of a stack is contiguous, and then the batch axes.
    """
    size = math.prod(shape)
    k, *others = {spans_of(use.contracting, size) for use in uses}
    if others:
        raise UnsupportedLayerError("its products contract different axes of it")
    free, batch = {spans_of(use.free, size) for use in uses}, {spans_of(use.batch, size) for use in uses}
    parts, splits = _parts(shape, k, [span for spans in free | batch for span in spans])

    def meets(i: int, spans: Sequence[Span]) -> bool:
        return any(max(parts[i][0], stride) < min(parts[i][1], end) for stride, end in spans)

    sizes = [end // stride for stride, end in parts]
    contracting = [i for i in range(len(parts)) if meets(i, k)]
    leading = [
        i
        for i, n in enumerate(sizes)
        if n > 1 and i not in contracting and not all(meets(i, spans) for spans in free)
    ]
    leading.sort(key=lambda i: any(meets(i, spans) for spans in batch))

    # The first axes are left out of the layout, so that `scan` and `vmap` may remove them from a packed tree.
    stack = 0
    while stack < len(shape) - 2 and splits[stack] == 1 and (leading[:1] == [stack] or sizes[stack] == 1):
        leading = [i for i in leading if i != stack]
        stack += 1
    return Layout(
        tuple(sizes[stack:]),
        tuple(i - stack for i in contracting),
        tuple(i - stack for i in leading),
        tuple(splits[stack:]) if max(splits) > 1 else (),
    )


def spans_of(factors: Axis, size: int) -> tuple[Span, ...]:
    """Merges neighbouring factors of an array of this size, and drops those that a gather added."""
    spans: list[Span] = []
    for stride, end in sorted((factor.stride, factor.end) for factor in factors if factor.end <= size):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == stride else stride, end))
    return tuple(spans)


def _parts(shape: Sequence[int], k: Sequence[Span], others: Sequence[Span]) -> tuple[list[Span], list[int]]:
    """Splits the axes where a span begins or ends. Returns the parts, and how many each axis has."""
    strides = [math.prod(shape[i:]) for i in range(len(shape) + 1)]
    cuts = {*strides, *itertools.chain(*k)}
    if not _divide_each_other(cuts):
        raise UnsupportedLayerError("a reshape mixes its contracted axes with the others")
    for cut in sorted(itertools.chain(*others)):
        if _divide_each_other({cut, *cuts}):
            cuts.add(cut)
    parts, counts = [], []
    for end, stride in itertools.pairwise(strides):
        inside = sorted((cut for cut in cuts if stride < cut < end), reverse=True)
        parts += [(low, high) for high, low in itertools.pairwise([end, *inside, stride])]
        counts.append(len(inside) + 1)
    return parts, counts


def _divide_each_other(cuts: set[int]) -> bool:
    return all(high % low == 0 for low, high in itertools.pairwise(sorted(cuts)))
