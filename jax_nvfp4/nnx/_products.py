"""A swapped layer's products, with its input's scales and its adapter.

They are jitted so that an eager call moves no constant to the device, which a transfer guard forbids.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.fake_quantize import fake_quantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._swap.lora.factors import LoRA, low_rank, plus


@jax.jit(static_argnums=(0, 1), inline=True)
def multiply(
    quantize_x: bool | str,
    out_dtype: Any,
    x: jax.Array,
    bias: jax.Array | None,
    weight: NVFP4Array,
    input_scale: jax.Array | None,
    pre_quant_scale: jax.Array | None,
    lora: LoRA | None,
) -> jax.Array:
    y = matmul(
        x if pre_quant_scale is None else _scaled(x, pre_quant_scale),
        weight.T,
        bias,
        quantize_x=quantize_x,
        input_scale=input_scale,
        preferred_element_type=out_dtype,
    )
    return y if lora is None else plus(y, low_rank, x, *lora.scaled())


@jax.jit(static_argnums=0, inline=True)
def multiply_groups(
    quantize_x: bool | str,
    x: jax.Array,
    group_sizes: jax.Array,
    weight: NVFP4Array,
    input_scale: jax.Array | None,
    pre_quant_scale: jax.Array | None,
    lora: LoRA | None,
) -> jax.Array:
    def per_row(values: Any) -> Any:
        return None if values is None else jnp.repeat(values, group_sizes, 0, total_repeat_length=len(x))

    rows = x if pre_quant_scale is None else _scaled(x, per_row(pre_quant_scale))
    if input_scale is not None:  # Each expert has its own, and `ragged_dot` takes one for all.
        rows, quantize_x = fake_quantize(rows, axis=-1, method="absmax", scale=per_row(input_scale)), False
    y = ragged_dot(rows, weight.T, group_sizes, quantize_x=quantize_x)
    return y if lora is None else plus(y, low_rank, x, *lora.scaled(), group_sizes)


@jax.jit(static_argnums=0, inline=True)
def add_low_rank(start: int, lora: LoRA, y: jax.Array, x: jax.Array, *group_sizes: jax.Array) -> jax.Array:
    """Adds an adapter's product to the columns of `y` from `start` on."""
    padding = [(0, 0)] * (y.ndim - 1) + [(start, y.shape[-1] - start - lora.b.shape[-1])]
    return plus(
        y, lambda *args: jnp.pad(low_rank(*args), padding), x.astype(y.dtype), *lora.scaled(), *group_sizes
    )


def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    """Multiplies in float32, with no implicit promotion of rank or dtype."""
    return (x.astype(jnp.float32) * lax.broadcast_to_rank(scale, x.ndim)).astype(x.dtype)
