"""`implementation="wgmma"`: Hopper's warpgroup MMA, for many rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._backends.common.fused import TensorCoreBackend


class WgmmaBackend(TensorCoreBackend):
    name = handler = "wgmma"
    priority = 20
    needed_gpu = "SM90"
    step_k = 64

    def suits(self, capability: int) -> bool:
        return capability == 90

    def describe(self, tiling: Mapping[str, int]) -> str:
        split = f", K split over {tiling['split_k']} blocks" if tiling["split_k"] > 1 else ""
        return f"tiles of {tiling['tile_m']} x {tiling['tile_n']}{split}"

    def x_operand(self, x: jax.Array) -> jax.Array:
        """Splits float32 `[M, K]` into bfloat16 `[M, 2, K]`: each row's high bits, and the remainder."""
        if x.dtype != jnp.float32:
            return x
        # Truncating, unlike rounding, cannot overflow, and XLA does not optimize it away.
        high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -0x10000, jnp.float32)
        return jnp.stack([high, x - high], 1).astype(jnp.bfloat16)


BACKEND = WgmmaBackend()
