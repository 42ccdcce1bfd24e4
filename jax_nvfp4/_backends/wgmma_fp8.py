"""`implementation="wgmma_fp8"`: Hopper's warpgroup MMA at its FP8 rate, for `quantize_x="fp8"`."""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet

import jax
import jax.numpy as jnp

from jax_nvfp4._backends.common.fused import TensorCoreBackend
from jax_nvfp4._backends.common.interface import Gpu, Plan, Problem
from jax_nvfp4._format.fusion import Operands


class WgmmaFp8Backend(TensorCoreBackend):
    name = "wgmma_fp8"
    handler = "fp8"
    priority = 5
    needed_gpu = "SM90"
    step_k = 64
    quantize_x = ("fp8",)

    def suits(self, capability: int) -> bool:
        return capability == 90

    def drawback(self, problem: Problem) -> str | None:
        """Ignores the matmul precision: the caller has asked for FP8."""
        return None

    def describe(self, tiling: Mapping[str, int]) -> str:
        return f"tiles of {tiling['tile_m']} x {tiling['tile_n']}"

    def fuses(self, problem: Problem, gpu: Gpu | None) -> AbstractSet[str]:
        return {"norm", "norm_offset", "gather", "weights", "gated", "combine", "residual"}

    def scratch(self, plan: Plan, problem: Problem) -> list[jax.ShapeDtypeStruct]:
        """For the quantized x, and its scales."""
        m, k = problem.m, problem.k
        return [jax.ShapeDtypeStruct((m, k), jnp.uint8), jax.ShapeDtypeStruct((m,), jnp.float32)]

    def compute(self, plan: Plan, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        return self.call(plan, problem, operands)


BACKEND = WgmmaFp8Backend()
