"""`implementation="dequantize"`: our dequantizer's kernel, then XLA's dot."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_nvfp4._backends import cuda
from jax_nvfp4._backends.common import extension, planner
from jax_nvfp4._backends.common.expanded import ExpandingBackend
from jax_nvfp4._backends.common.gradient import ExpandingGradient
from jax_nvfp4._backends.common.interface import FORCED, Gpu, Plan, Problem
from jax_nvfp4._format.fusion import Operands

# From this many rows on, a float32 copy of the result is worth avoiding. Rounding the scaled weight to
# bfloat16 instead adds as much error as rounding the result does.
_ROUNDED_WEIGHT_ROWS = 256


class DequantizeBackend(ExpandingBackend):
    name = "dequantize"
    priority = 40
    handler = "dequantize"
    codec = cuda.CODEC

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        assert gpu is not None
        # The cost model covers neither the loop over groups nor the rounding to FP8.
        if problem.kind != "dense" or problem.is_symbolic or problem.quantized_x == "fp8":
            return Plan(self.name, "no fused kernel fits")
        time = extension.native.dequantize_microseconds(planner.shape_of(problem), planner.device_of(gpu))
        return Plan(
            self.name, f"expanding the weight for cuBLAS should be the fastest at M = {problem.m}", {}, time
        )

    def compute(self, plan: Plan, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        if problem.quantized_x == "fp8" and plan.reason != FORCED:
            warnings.warn(
                'quantize_x="fp8" has a kernel for Hopper GPUs and a K that is a multiple of 64. Here a '
                f"product with K = {problem.k} expands its weight on every call, and is faster without it.",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().compute(plan, problem, operands)

    def rounds_scaled_weight(self, problem: Problem) -> bool:
        many_rows = isinstance(problem.m, int) and problem.m >= _ROUNDED_WEIGHT_ROWS
        return many_rows and problem.x_dtype == problem.out_dtype == jnp.bfloat16


class DequantizeGradient(ExpandingGradient):
    name = handler = "dequantize"
    priority = 40
    codec = cuda.CODEC

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return BACKEND.plan(problem, gpu)


BACKEND = DequantizeBackend()
GRADIENT = DequantizeGradient()
