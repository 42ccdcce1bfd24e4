"""How a layer's weight of any rank folds into the matrices that NVFP4 stores."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.reshaping import reshape


class UnsupportedLayerError(ValueError):
    """A layer has no NVFP4 form. The message is the reason that a report gives for skipping it."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The roles of a weight's axes. It folds to `[*stack, *batch, N, K]`.

    `stack` stands for the leading axes that `scan` or `vmap` removes before the layer runs. They are not
    part of the layout.

    Attributes:
        shape: The weight's shape as the layer sees it.
        contracting: The axes that are summed over. They fold into K.
        batch: The axes that select one of several independent matrices. The others fold into N.
        splits: Where a model splits an axis of the weight into parts with different roles, the fields above
            describe the parts, and this counts those of each axis. It is empty otherwise.
    """

    shape: tuple[int, ...]
    contracting: tuple[int, ...]
    batch: tuple[int, ...] = ()
    splits: tuple[int, ...] = ()

    @classmethod
    def of_dot_general(cls, shape: Sequence[int], contracting: int, batch: int = 0) -> "Layout":
        """For a weight `[*batch, *contracting, *output]`, given the first two groups' lengths."""
        return cls(tuple(shape), tuple(range(batch, batch + contracting)), tuple(range(batch)))

    @property
    def ndim(self) -> int:
        """The weight's rank, without `stack`."""
        return len(self.splits or self.shape)

    @property
    def output(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i not in self.contracting + self.batch)

    @property
    def k(self) -> int:
        return math.prod(self.sizes(self.contracting))

    @property
    def n(self) -> int:
        return math.prod(self.sizes(self.output))

    @property
    def folded(self) -> "Layout":
        """The layout of the folded weight."""
        return Layout((self.n, self.k), contracting=(1,))

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[i] for i in axes)

    def split(self, size: int, axes: Sequence[int]) -> tuple[int, ...]:
        """The sizes of `axes` that fold into `size`. Inside `shard_map` the first is only a shard."""
        minor = self.sizes(axes[1:])
        return (size // math.prod(minor), *minor) if axes else ()

    def check(self, dense: Any) -> None:
        """Raises `UnsupportedLayerError` unless NVFP4 can hold this weight."""
        stack = len(dense.shape) - self.ndim
        if stack < 0 or tuple(dense.shape[stack:]) != self._joined(self.shape):
            raise UnsupportedLayerError(f"its shape {tuple(dense.shape)} does not end in {self.shape}")
        if np.dtype(dense.dtype) not in FLOAT_DTYPES:
            raise UnsupportedLayerError(f"its dtype is {dense.dtype}")
        if 0 in dense.shape:
            raise UnsupportedLayerError("it is empty")
        if self.k % 2:
            raise UnsupportedLayerError(f"it has an odd number of inputs ({self.k})")

    def group(self, items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        """Sorts one item per axis of a stacked weight into the leading ones, N's and K's.

        The first part of a split axis takes its item, and the others take `None`.
        """
        stack, counts = len(items) - self.ndim, self.splits or (1,) * self.ndim
        parts = (None if i else item for item, n in zip(items[stack:], counts, strict=True) for i in range(n))
        return self._group_parts((*items[:stack], *parts))

    def folded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: len(shape) - self.ndim], *self.sizes(self.batch), self.n, self.k)

    def fold(self, dense: jax.Array) -> jax.Array:
        """Returns `[*stack, *batch, N, K]`."""
        shape = self.folded_shape(dense.shape)
        dense = dense.reshape(*dense.shape[: dense.ndim - self.ndim], *self.shape)
        leading, n, k = self._group_parts(range(dense.ndim))
        # Merging axes before moving them leaves a plain transpose, which the quantizer reads in place.
        if k < n:
            return dense.transpose(*leading, *k, *n).reshape(*shape[:-2], self.k, self.n).swapaxes(-1, -2)
        return dense.transpose(*leading, *n, *k).reshape(shape)

    def unfolded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes, order = self.unfolding(shape)
        return self._joined([sizes[i] for i in order])

    def unfold(self, matrices: jax.Array) -> jax.Array:
        """Inverts `fold`."""
        sizes, order = self.unfolding(matrices.shape)
        return reshape(reshape(matrices, sizes).transpose(order), self.unfolded_shape(matrices.shape))

    def unfolding(self, shape: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """Returns the shape that splits N and K, and the transposition that then restores the order."""
        sizes = (*shape[:-2], *self.split(shape[-2], self.output), *self.split(shape[-1], self.contracting))
        leading, n, k = self._group_parts(range(len(sizes)))
        return sizes, np.argsort((*leading, *n, *k)).tolist()

    def _group_parts(self, items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        stack = len(items) - len(self.shape)
        batch, n, k = (
            tuple(items[stack + i] for i in axes) for axes in (self.batch, self.output, self.contracting)
        )
        return (*items[:stack], *batch), n, k

    def _joined(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Merges the parts of split axes, in a shape that may be stacked."""
        ends = list(itertools.accumulate(self.splits, initial=len(sizes) - sum(self.splits)))
        return (*sizes[: ends[0]], *(math.prod(sizes[a:b]) for a, b in itertools.pairwise(ends)))
