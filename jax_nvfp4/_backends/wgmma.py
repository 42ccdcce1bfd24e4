"""`implementation="wgmma"`: Hopper's warpgroup MMA, for many rows."""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.fused import TensorCoreBackend, split_in_two
from jax_nvfp4._backends.common.interface import Gpu, Plan, Problem

_MOST_GATHERED_ROWS = 64  # For each group, on average.
_MOST_ROWS_IN_PLACE = 64


class WgmmaBackend(TensorCoreBackend):
    name = handler = "wgmma"
    priority = 20
    needed_gpu = "SM90"
    step_k = 64

    def suits(self, capability: int) -> bool:
        return capability == 90

    def fuses(self, problem: Problem, gpu: Gpu | None) -> AbstractSet[str]:
        if problem.quantized_x:
            return frozenset()
        forms = {"weights", "gated", "combine", "residual"}
        # Large tiles cannot gather.
        return forms | {"gather"} if problem.m <= _MOST_GATHERED_ROWS * problem.groups else forms

    def scratch(self, plan: Plan, problem: Problem) -> list[jax.ShapeDtypeStruct]:
        """For the partial sums of the last wave."""
        return [jax.ShapeDtypeStruct((extension.native.wgmma_scratch_bytes(dict(plan.tiling)),), jnp.uint8)]

    def describe(self, tiling: Mapping[str, int]) -> str:
        words = [f"tiles of {tiling['tile_m']} x {tiling['tile_n']}"]
        if tiling["tail_own"] or tiling["tail_shared"]:
            words.append("cut smaller in the last wave")
        if (blocks := tiling["split_k"] * tiling["tail_split"]) > 1:
            words.append(f"K split over {blocks} blocks")
        return ", ".join(words)

    def x_operand(self, x: jax.Array) -> jax.Array:
        if x.dtype == jnp.float32:
            return split_in_two(x)
        # XLA passes a slice in place, at any address, and the handler leaves an unaligned x to mma. With
        # many rows a copy is far quicker than that. The barrier copies a slice, and nothing else.
        return lax.optimization_barrier(x) if len(x) > _MOST_ROWS_IN_PLACE else x


BACKEND = WgmmaBackend()
