"""The specification of `quantize_x="fp8"`: a product of two E4M3 matrices, with their scales applied after.

    x        each row is multiplied by 1 / scale and rounded, where scale = the row's largest magnitude / 448
    weight   code x block scale / 8 is rounded. The largest is then 336.

Both round to nearest even. Under a block scale of 1/4 or more, only the codes 1.5, 3 and 6 move.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._format.specification import divide, largest_magnitude

_LARGEST = 448
_WEIGHT_UNIT = 8


def round_to_e4m3(a: jax.Array) -> jax.Array:
    """Float32 to the nearest E4M3 value, saturating. XLA may drop a cast there and back."""
    a = jnp.clip(a, -_LARGEST, _LARGEST)
    return jnp.where(jnp.abs(a) < 2.0**-6, jnp.round(a * 512) / 512, lax.reduce_precision(a, 8, 3))


def _widened(x: jax.Array) -> jax.Array:
    """`x` in float32. XLA may skip the rounding that made it, which would tip some values over a tie."""
    return lax.optimization_barrier(x).astype(jnp.float32)


def row_scales(x: jax.Array, mesh_axes: tuple[str, ...] = ()) -> jax.Array:
    """Each row's scale, or NaN if the row is not finite. `mesh_axes` are those that split K."""
    largest = largest_magnitude(_widened(x), -1, mesh_axes)
    scales = jnp.maximum(divide(largest, _LARGEST), np.finfo(np.float32).tiny)
    return jnp.where(jnp.isfinite(largest), scales, jnp.nan)


def round_rows(x: jax.Array, scales: jax.Array) -> jax.Array:
    """`x` `[M, K]` in units of its `scales`, rounded. bfloat16 holds that exactly."""
    factors = divide(jnp.ones_like(scales), scales)
    return round_to_e4m3(_widened(x) * factors[:, None]).astype(jnp.bfloat16)


def round_weight(unscaled: jax.Array) -> jax.Array:
    """Code x block scale, as the product sees it."""
    return (round_to_e4m3(unscaled.astype(jnp.float32) / _WEIGHT_UNIT) * _WEIGHT_UNIT).astype(unscaled.dtype)
