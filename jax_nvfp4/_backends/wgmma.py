"""`implementation="wgmma"`: Hopper's warpgroup MMA, for many rows."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_nvfp4._backends.common.fused import TensorCoreBackend, split_in_two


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
        return split_in_two(x) if x.dtype == jnp.float32 else x


BACKEND = WgmmaBackend()
