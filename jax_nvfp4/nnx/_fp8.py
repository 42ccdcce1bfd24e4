"""The weight of a layer that a checkpoint stores in FP8."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import padded_spec
from jax_nvfp4._ops.w8a16 import FP8Array, w8a16_matmul, w8a16_ragged_dot
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4.nnx._param import SwappedParam
from jax_nvfp4.nnx._placement import Packed


class FP8Param(SwappedParam):
    """A frozen FP8 weight `[..., N, K]` of an `nnx.Linear` or of experts. Its input is never quantized.

    Attributes:
        forms: How the checkpoint stored each of the tensors that it joins and stacks, for saving them.
        input_scale_bits: Their `input_scale`s, likewise.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: Any,
        weight: FP8Array,
        forms: tuple[Any, ...],
        input_scale_bits: jax.Array,
    ) -> None:
        self.layout, self.dtype, self.tile_k, self.forms = layout, np.dtype(dtype), weight.tile_k, forms
        self.values, self.scale_bits = Packed(weight.values), Packed(weight.scale_bits)
        self.input_scale_bits = Packed(input_scale_bits)

    @property
    def weight(self) -> FP8Array:
        return FP8Array(self.values.get_value(), self.scale_bits.get_value(), self.tile_k)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.unfolded_shape(self.weight.shape)

    def multiply(
        self, x: jax.Array, bias: jax.Array | None, out_dtype: Any = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """`residual` has the result's shape and the dtype of `x`."""
        y = w8a16_matmul(x, self.weight, residual).astype(out_dtype or x.dtype)
        return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)

    def multiply_groups(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return w8a16_ragged_dot(x, self.weight, group_sizes)

    def dense(self) -> jax.Array:
        return self.weight.dense(self.dtype).mT

    def abstract_param(self) -> nnx.Param:
        """Returns the dense variable that this stands for, with its sharding and no values."""
        values = self.weight.values
        sharding = transposed(getattr(values, "sharding", None), values.ndim)
        return nnx.Param(jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding))


def transposed(sharding: Any, ndim: int) -> Any:
    """Returns the sharding of an array whose last two axes are swapped."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    *leading, first, second = padded_spec(tuple(sharding.spec), ndim)
    return sharding.update(spec=PartitionSpec(*leading, second, first))
