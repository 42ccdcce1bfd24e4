"""The stored arrays behind a view, and what the rewriter asks of them."""

import dataclasses
from typing import Protocol

import jax
import numpy as np

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.ragged_dot import ragged_dot


class Rows(Protocol):
    """Rows of K values, as a pytree of unsigned arrays.

    Every leaf starts with the same axes, which count the rows. Those with one more axis run along K.
    """

    def matmul(self, x: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
        """Multiplies `x [..., K]` by rows `[N]`, and adds `bias [N]`."""

    def ragged_dot(self, x: jax.Array, group_sizes: jax.Array, dtype: np.dtype) -> jax.Array:
        """Multiplies groups of `x [M, K]` by rows `[G, N]`."""

    def dequantize(self) -> jax.Array:
        """Returns `[..., K]` in the weight's own dtype."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Rows in NVFP4."""

    array: NVFP4Array
    quantize_x: bool | str = dataclasses.field(metadata={"static": True})

    def matmul(self, x: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
        return matmul(x, self.array.T, bias, quantize_x=self.quantize_x, preferred_element_type=dtype)  # type: ignore[arg-type]

    def ragged_dot(self, x: jax.Array, group_sizes: jax.Array, dtype: np.dtype) -> jax.Array:
        return ragged_dot(x, self.array.T, group_sizes, preferred_element_type=dtype)

    def dequantize(self) -> jax.Array:
        return dequantize(self.array)
