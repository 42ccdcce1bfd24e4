"""`implementation="scaled_matmul"`: NVFP4 x NVFP4 through `jax.nn.scaled_matmul`.

On a B200, XLA hands it to cuDNN's kernel for the block-scaled tensor cores. Elsewhere XLA expands both sides.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._backends import cuda
from jax_nvfp4._backends.common.interface import Backend, Gpu, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.epilogue import Epilogue, apply_epilogue

# XLA pads M to 128, and lays out the block scales anew on every call. So below about this many rows, `mma`
# should be the faster. That is from the data sheet: no card has timed it.
_FEWEST_ROWS = 64


class ScaledMatmulBackend(Backend):
    name = "scaled_matmul"
    priority = 1
    handler = "quantize"
    needed_gpu = "SM90 or later"
    codec = cuda.CODEC
    kinds = ("dense",)
    quantize_x = (True,)

    def suits(self, capability: int) -> bool:
        return capability >= 90

    def is_default_on(self, gpu: Gpu | None) -> bool:
        return gpu is not None and gpu.capability // 10 == 10

    def shape_obstacle(self, problem: Problem) -> str | None:
        if problem.is_symbolic:
            return "its shapes are symbolic"
        return f"K = {problem.k} is not a multiple of 64" if problem.k % 64 else None

    def drawback(self, problem: Problem) -> str | None:
        if problem.m < _FEWEST_ROWS:
            return f"M is below {_FEWEST_ROWS}"
        return None

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return Plan(self.name, "the GPU multiplies 4-bit x and weights in hardware")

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
        x = self.packed_rows(x, input_scale)
        x_values, w_values = (
            lax.bitcast_convert_type(a.codes, jnp.float4_e2m1fn).reshape(1, -1, problem.k) for a in (x, w)
        )
        x_scales, w_scales = (
            lax.bitcast_convert_type(a.block_scales, jnp.float8_e4m3fn)[None] for a in (x, w)
        )
        # It takes no second-level scales, so the sums come back in float32.
        (sums,) = jax.nn.scaled_matmul(
            x_values, w_values, x_scales, w_scales, preferred_element_type=jnp.float32
        )
        sums = sums * w.to_packed()[2][None] * x.to_packed()[2][:, None]
        return apply_epilogue(epilogue, sums, problem.out_dtype)


BACKEND = ScaledMatmulBackend()
