"""`implementation="sm120"`: NVFP4 x NVFP4 on SM120's block-scaled tensor cores."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends import cuda
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Backend, Gpu, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array, block_count
from jax_nvfp4._format.epilogue import Epilogue
from jax_nvfp4._format.swizzle import is_prepacked, swizzled_shape

# Below about this many rows an RTX 5090's bf16 tensor cores keep up with its memory, so the 16-bit kernels
# lose nothing, and they spread a weight over more SMs. This is from the data sheet: no card has timed it.
_FEWEST_ROWS = 32

# A matrix among the GEMM's operands: codes `[R, K/2]`, swizzled block scales, and row scales as bits `[R]`.
GemmOperands = tuple[jax.Array, jax.Array, jax.Array]


def is_emulated() -> bool:
    """Whether the module is the test build, whose GEMM runs on SM90 with its MMA instruction emulated."""
    return getattr(extension.native, "SM120_EMULATED", False)


class Sm120Backend(Backend):
    name = "sm120"
    priority = 0
    handler = "sm120_gemm"
    needed_gpu = "SM120"
    codec = cuda.CODEC
    kinds = ("dense",)
    quantize_x = (True,)

    def suits(self, capability: int) -> bool:
        return capability == 90 if is_emulated() else capability // 10 == 12

    def shape_obstacle(self, problem: Problem) -> str | None:
        if problem.is_symbolic:
            return "its shapes are symbolic"
        if problem.k % 32:
            return f"K = {problem.k} is not a multiple of 32"
        if problem.n % 8:
            return f"N = {problem.n} is not a multiple of 8"
        scales = math.prod(swizzled_shape(max(problem.m, problem.n), block_count(problem.k)))
        return "CUTLASS counts an operand's block scales in 32 bits" if scales >= 2**31 else None

    def drawback(self, problem: Problem) -> str | None:
        if is_emulated():
            return "it is emulated"
        return f"M is below {_FEWEST_ROWS}" if problem.m < _FEWEST_ROWS else None

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        assert gpu is not None
        tiling = extension.native.sm120_tiling(problem.m, problem.n, problem.out_dtype.itemsize, gpu.sm_count)
        return Plan(self.name, "the GPU multiplies 4-bit x and weights in hardware", tiling)

    def matmul_4_bit(
        self,
        plan: Plan,
        problem: Problem,
        x: jax.Array | NVFP4Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        input_scale: jax.Array | None,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        rows = gemm_operands(x) if isinstance(x, NVFP4Array) else quantize_rows(x, input_scale)
        return gemm(rows, gemm_operands(w), epilogue, problem.out_dtype, plan.tiling)


def swizzle(block_scales: jax.Array) -> jax.Array:
    """Swizzles one matrix's block scales, with the kernel."""
    result = jax.ShapeDtypeStruct(swizzled_shape(*block_scales.shape), jnp.uint8)
    return extension.custom_call("sm120_swizzle", result, [block_scales])


def gemm_operands(matrix: NVFP4Array) -> GemmOperands:
    cached = matrix.swizzled_scales if is_prepacked(matrix) else None
    return matrix.codes, swizzle(matrix.block_scales) if cached is None else cached, matrix.scale_bits


def quantize_rows(x: jax.Array, input_scale: jax.Array | None) -> GemmOperands:
    """Quantizes `x` `[M, K]` by absmax, under float32 `input_scale` (`[]` or `[M]`) or each row's own."""
    m, k = x.shape
    results = (
        jax.ShapeDtypeStruct((m, k // 2), jnp.uint8),
        jax.ShapeDtypeStruct(swizzled_shape(m, block_count(k)), jnp.uint8),
        jax.ShapeDtypeStruct((m,), jnp.uint32),
    )
    optional = {"input_scale": None if input_scale is None else input_scale.reshape(-1)}
    return tuple(extension.custom_call("sm120_quantize", results, [x], optional))


def gemm(
    x: GemmOperands, w: GemmOperands, epilogue: Epilogue, out_dtype: np.dtype, tiling: Mapping[str, int]
) -> jax.Array:
    """`epilogue(x @ w.T)`."""
    result = jax.ShapeDtypeStruct((len(x[0]), len(w[0])), out_dtype)
    return extension.custom_call("sm120_gemm", result, [*x, *w], epilogue, tiling)


BACKEND = Sm120Backend()
