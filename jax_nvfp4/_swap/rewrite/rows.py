"""The stored arrays behind a view, and what the rewriter asks of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._swap.rewrite.factors import Axis


class Rows(Protocol):
    """Rows of K values, as a pytree of unsigned arrays.

    Every leaf starts with the same axes, which count the rows. Those with one more axis run along K.
    """

    def matmul(self, x: jax.Array, bias: jax.Array | None, dtype: np.dtype, n: Axis) -> jax.Array:
        """Multiplies `x [*stack, ..., K]` by rows `[*stack, N]`, and adds `bias [*stack, N]`.

        `n` is the factors of N, which may span several matrices.
        """

    def ragged_dot(self, x: jax.Array, group_sizes: jax.Array, dtype: np.dtype) -> jax.Array:
        """Multiplies groups of `x [M, K]` by rows `[G, N]`."""

    def dequantize(self) -> jax.Array:
        """Returns `[..., K]` in the weight's own dtype."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in NVFP4. Those of a weight with an adapter have their `numbers` too."""

    array: NVFP4Array
    quantize_x: Any = dataclasses.field(metadata={"static": True})
    numbers: jax.Array | None = None

    def matmul(self, x: jax.Array, bias: jax.Array | None, dtype: np.dtype, n: Axis) -> jax.Array:
        product = functools.partial(matmul, quantize_x=self.quantize_x, preferred_element_type=dtype)
        return over_stack(product, self.array.ndim - 2)(x, self.array.T, bias)

    def ragged_dot(self, x: jax.Array, group_sizes: jax.Array, dtype: np.dtype) -> jax.Array:
        return ragged_dot(
            x, self.array.T, group_sizes, quantize_x=self.quantize_x, preferred_element_type=dtype
        )

    def dequantize(self) -> jax.Array:
        return dequantize(self.array)


def over_stack(f: Callable[..., jax.Array], count: int) -> Callable[..., jax.Array]:
    """Maps a function over the first `count` axes of all its arguments."""
    for _ in range(count):
        f = jax.vmap(f)
    return f
