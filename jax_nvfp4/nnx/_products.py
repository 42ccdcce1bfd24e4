"""A swapped layer's products, with its input's scales and its adapter.

They are jitted so that an eager call moves no constant to the device, which a transfer guard forbids.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.fake_quantize import fake_quantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.ragged_dot import ragged_dot


@jax.jit(static_argnums=(0, 1, 2), inline=True)
def multiply(
    quantize_x: bool,
    lora_scale: float,
    out_dtype: Any,
    x: jax.Array,
    bias: jax.Array | None,
    weight: NVFP4Array,
    input_scale: jax.Array | None,
    pre_quant_scale: jax.Array | None,
    lora_a: Any,
    lora_b: Any,
) -> jax.Array:
    y = matmul(
        x if pre_quant_scale is None else _scaled(x, pre_quant_scale),
        weight.T,
        bias,
        quantize_x=quantize_x,
        input_scale=input_scale,
        preferred_element_type=out_dtype,
    )
    return y if lora_a is None else y + _low_rank(x, lora_a, lora_b * lora_scale).astype(y.dtype)


@jax.jit(static_argnums=0, inline=True)
def multiply_groups(
    quantize_x: bool,
    x: jax.Array,
    group_sizes: jax.Array,
    weight: NVFP4Array,
    input_scale: jax.Array | None,
    pre_quant_scale: jax.Array | None,
) -> jax.Array:
    def per_row(values: Any) -> Any:
        return None if values is None else jnp.repeat(values, group_sizes, 0, total_repeat_length=len(x))

    if pre_quant_scale is not None:
        x = _scaled(x, per_row(pre_quant_scale))
    if quantize_x:
        x = fake_quantize(
            x, axis=-1, method="absmax", scale=per_row(input_scale), per_row=input_scale is None
        )
    return ragged_dot(x, weight.T, group_sizes)


@jax.jit(static_argnums=(0, 1), inline=True)
def add_low_rank(
    scale: float, start: int, y: jax.Array, x: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    """Adds `scale * x @ a @ b` to the columns of `y` from `start` on."""
    update = _low_rank(x.astype(y.dtype), a, b * scale)
    if rest := y.shape[-1] - update.shape[-1]:
        update = jnp.pad(update, [(0, 0)] * (y.ndim - 1) + [(start, rest - start)])
    return y + update


def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    """Multiplies in float32, with no implicit promotion of rank or dtype."""
    return (x.astype(jnp.float32) * lax.broadcast_to_rank(scale, x.ndim)).astype(x.dtype)


def _low_rank(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    # An Explicit mesh must be told where a sum over a sharded K goes.
    sharding = jax.typeof(x).sharding
    summed = sharding.update(spec=PartitionSpec(*sharding.spec[:-1])) if sharding.spec[-1] else None
    return jnp.dot(x, a.astype(x.dtype), out_sharding=summed) @ b.astype(x.dtype)
