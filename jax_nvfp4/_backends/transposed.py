"""Hopper's kernel for the gradient of `x`, which reads the packed weight itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common import extension, planner
from jax_nvfp4._backends.common.fused import precision_drawback, split_in_two
from jax_nvfp4._backends.common.gradient import Gradient
from jax_nvfp4._backends.common.groups import group_ends
from jax_nvfp4._backends.common.interface import Gpu, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array

_BF16 = np.dtype(jnp.bfloat16)


class TransposedKernel(Gradient):
    """It takes a bfloat16 `dy`. Any other is multiplied by the row scales, and split into two such terms."""

    name = handler = "transposed"
    priority = 20
    needed_gpu = "SM90"

    def suits(self, capability: int) -> bool:
        return capability == 90

    def shape_obstacle(self, problem: Problem) -> str | None:
        if problem.is_symbolic:
            return "its shapes are symbolic"
        cause = extension.native.transposed_obstacle(planner.shape_of(_in_bfloat16(problem)))
        return cause or precision_drawback(problem)

    def candidates(self, problem: Problem, gpu: Gpu) -> list[tuple[dict[str, int], float]]:
        """Its tilings and their estimated times, fastest first."""
        shape = planner.shape_of(_in_bfloat16(problem))
        return extension.native.transposed_candidates(shape, planner.device_of(gpu))

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        assert gpu is not None
        tiling, microseconds = self.candidates(problem, gpu)[0]
        if problem.x_dtype != _BF16:
            split, summed = (problem.x_dtype.itemsize + 4) * problem.n, 20 * problem.k
            microseconds += sum(planner.pass_microseconds(problem.m * row) for row in (split, summed))
        return Plan(self.name, f"should be the fastest at M = {problem.m}", tiling, microseconds)

    def compute(
        self, plan: Plan, problem: Problem, dy: jax.Array, w: NVFP4Array, group_sizes: jax.Array | None
    ) -> jax.Array:
        m, k = problem.m, problem.k
        if dy.dtype == _BF16:
            result = jax.ShapeDtypeStruct((m, k), _BF16 if problem.out_dtype == _BF16 else np.float32)
            operands, optional = (dy, w.codes, w.block_scales, w.scale_bits), {"group_sizes": group_sizes}
            dx = extension.custom_call(self.handler, result, operands, optional, plan.tiling)
            return dx.astype(problem.out_dtype)

        scales = w.to_packed()[2].reshape(-1, 1, problem.n)
        if group_sizes is not None:
            ends = group_ends(group_sizes, m)
            scales = scales[(ends[None, :-1] <= jnp.arange(m, dtype=np.int32)[:, None]).sum(1, np.int32)]
            group_sizes = 2 * jnp.clip(group_sizes, 0, m)
        scaled = dy.astype(np.float32).reshape(len(scales), -1, problem.n) * scales
        terms = split_in_two(scaled.reshape(dy.shape)).reshape(2 * m, problem.n)
        unscaled = dataclasses.replace(w, scale_bits=jnp.ones(w.scale_bits.shape, np.float32).view(np.uint32))
        dx = self.compute(plan, _in_bfloat16(problem), terms, unscaled, group_sizes)
        return dx.reshape(m, 2, k).sum(1).astype(problem.out_dtype)


def _in_bfloat16(problem: Problem) -> Problem:
    """The problem that the kernel gets."""
    if problem.x_dtype == _BF16:
        return problem
    return dataclasses.replace(problem, m=2 * problem.m, x_dtype=_BF16, out_dtype=np.dtype(np.float32))


GRADIENT = TransposedKernel()
