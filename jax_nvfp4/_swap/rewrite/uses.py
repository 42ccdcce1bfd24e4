"""What a function does with a dense array, and the layout that follows from that."""

import dataclasses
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


@dataclasses.dataclass
class Uses:
    """All that a function does with one array.

    Attributes:
        products: How each product uses it.
        gathers: The same for each gather. What it indexes is the batch, and its last axis is contracted.
        has_row_lookups: Whether a gather takes single rows.
        has_experts: Whether a product is a `ragged_dot`, or takes matrices that were gathered.
        joined: Whether a product takes it stacked or concatenated with another.
        narrowed: Whether a product with a float32 result takes it after a cast to 16 bits.
        feeds_top_k: Whether a product's result reaches `top_k` with no other product between.
        other: The first operation that reads its values otherwise.
    """

    products: list[Use] = dataclasses.field(default_factory=list)
    gathers: list[Use] = dataclasses.field(default_factory=list)
    has_row_lookups: bool = False
    has_experts: bool = False
    joined: bool = False
    narrowed: bool = False
    feeds_top_k: bool = False
    other: str | None = None

    @property
    def is_table(self) -> bool:
        """Whether its values are looked up as activations. It may be multiplied by too."""
        return self.has_row_lookups or (bool(self.gathers) and not self.products)

    def layout(self, shape: Sequence[int]) -> Layout:
        """Returns the layout that serves these uses, or raises `UnsupportedLayerError`."""
        if self.products or self.gathers:
            return _layout_for(
                shape,
                self.products or [use._replace(batch=(), free=use.batch + use.free) for use in self.gathers],
            )
        if self.other:
            raise UnsupportedLayerError(f"it goes into {self.other}, and into no product")
        raise UnsupportedLayerError("the function does not use it")

    def can_be_calibrated(self, layout: Layout, shape: Sequence[int]) -> bool:
        """Says whether each product takes its matrices one by one, or each all the experts of a layer."""
        size, matrices = math.prod(shape), layout.folded_shape(shape)[:-2]
        if self.joined or len({_spans(use.free, size) for use in self.products}) != 1:
            return False
        experts = (tuple(f.size for f in use.batch if f.end <= size) for use in self.products)
        return not self.has_experts or all(sizes and sizes == matrices[-1:] for sizes in experts)


def _layout_for(shape: Sequence[int], uses: Sequence[Use]) -> Layout:
    """Returns the layout in which no use moves packed bytes, or raises `UnsupportedLayerError`.

    N takes what every use leaves free. The rest selects a matrix: first what is scanned or indexed, so that
    one layer of a stack is contiguous, and then the batch axes.
    """
    size = math.prod(shape)
    k, *others = {_spans(use.contracting, size) for use in uses}
    if others:
        raise UnsupportedLayerError("its products contract different axes of it")
    free, batch = {_spans(use.free, size) for use in uses}, {_spans(use.batch, size) for use in uses}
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


def _spans(factors: Axis, size: int) -> tuple[Span, ...]:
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
