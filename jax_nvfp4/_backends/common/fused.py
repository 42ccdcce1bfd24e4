"""Backends whose kernel reads the packed weight itself, in one custom call."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._backends import cuda
from jax_nvfp4._backends.common import extension, planner
from jax_nvfp4._backends.common.interface import Backend, Codec, Gpu, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.epilogue import Epilogue
from jax_nvfp4._format.fusion import ACTIVATIONS, SUFFIXES, Operands

# XLA's precisions for float32 that two bfloat16 terms, with 16 significant bits, live up to.
_FAST_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32")


def precision_drawback(problem: Problem) -> str | None:
    """Why tensor cores should not take the problem."""
    return None if problem.precision in _FAST_PRECISIONS else f"the matmul precision is {problem.precision!r}"


def split_in_two(x: jax.Array) -> jax.Array:
    """Splits float32 `[M, K]` into bfloat16 `[M, 2, K]`: each row's high bits, and the remainder."""
    # Truncating, unlike rounding, cannot overflow, and XLA does not optimize it away.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -0x10000, jnp.float32)
    return jnp.stack([high, x - high], 1).astype(jnp.bfloat16)


class FusedBackend(Backend):
    """One with a handler of the kind that ffi/handlers/matmul.h describes."""

    handler: ClassVar[str]
    codec: ClassVar[Codec] = cuda.CODEC

    def x_operand(self, x: jax.Array) -> jax.Array:
        """`x` as the kernel reads it."""
        return x

    def scratch(self, plan: Plan, problem: Problem) -> list[jax.ShapeDtypeStruct]:
        """Memory that its handler works in, as results that come before all others."""
        return []

    def matmul(
        self,
        plan: Plan,
        problem: Problem,
        x: jax.Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        return self.call(plan, problem, {"x": x, "w": w, **epilogue, "group_sizes": group_sizes})[0]

    def compute(self, plan: Plan, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        return (
            self.call(plan, problem, operands) if problem.forms else super().compute(plan, problem, operands)
        )

    def call(self, plan: Plan, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        """Calls the handler. All operands but `x` and the first weight are optional ones, by their names."""
        optional = dict(operands)
        x, w = self.x_operand(optional.pop("x")), optional.pop("w")
        for suffix in SUFFIXES[1:]:
            if (other := optional.pop("w" + suffix, None)) is not None:
                leaves = {
                    "codes": other.codes,
                    "block_scales": other.block_scales,
                    "row_scales": other.scale_bits,
                }
                optional |= {name + suffix: leaf for name, leaf in leaves.items()}

        fusion, attributes = problem.fusion, dict[str, Any]()
        if fusion.norm_epsilon is not None:
            attributes["norm_epsilon"] = np.float32(fusion.norm_epsilon)
        if fusion.norm_offset:
            attributes["norm_offset"] = np.float32(fusion.norm_offset)
        if fusion.activation is not None:
            attributes["activation"] = np.int32(1 + list(ACTIVATIONS).index(fusion.activation))
        # The products that a combination sums go through scratch memory, which is one more result.
        products = [jax.ShapeDtypeStruct((problem.m, problem.results[0].shape[1]), np.float32)]
        scratch = self.scratch(plan, problem)
        results = scratch + problem.results + (products if problem.combined else [])
        required = x, w.codes, w.block_scales, w.scale_bits
        outputs = extension.custom_call(self.handler, results, required, optional, plan.tiling, **attributes)
        return outputs[len(scratch) :][: len(problem.results)]


class TensorCoreBackend(FusedBackend):
    """One that multiplies on tensor cores, and whose tilings the planner ranks."""

    step_k: ClassVar[int]  # K must be a multiple of this.

    def describe(self, tiling: Mapping[str, int]) -> str:
        """A tiling, in words."""
        raise NotImplementedError

    def candidates(self, problem: Problem, gpu: Gpu) -> list[tuple[dict[str, int], float]]:
        """Its tilings and their estimated times, fastest first."""
        rank = getattr(extension.native, f"{self.handler}_candidates")
        return rank(planner.shape_of(problem), planner.device_of(gpu))

    def shape_obstacle(self, problem: Problem) -> str | None:
        if problem.is_symbolic:
            return "its shapes are symbolic"
        if problem.k % self.step_k:
            return f"K = {problem.k} is not a multiple of {self.step_k}"
        if extension.native is None or problem.is_empty:
            return None
        return getattr(extension.native, f"{self.handler}_obstacle")(planner.shape_of(problem)) or None

    def drawback(self, problem: Problem) -> str | None:
        return precision_drawback(problem)

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        assert gpu is not None
        tiling, microseconds = self.candidates(problem, gpu)[0]
        reason = f"should be the fastest at M = {problem.m}, with {self.describe(tiling)}"
        return Plan(self.name, reason, tiling, microseconds)
