"""`implementation="cpu"`: vector kernels on XLA's own threads."""

from collections.abc import Set as AbstractSet

import jax

from jax_nvfp4._backends import xla
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.fused import FusedBackend
from jax_nvfp4._backends.common.gradient import Gradient
from jax_nvfp4._backends.common.interface import Gpu, Implementation, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array


class _OnCpu(Implementation):
    name = "cpu"
    priority = 90

    def suits(self, capability: int) -> bool:
        return False

    def device_obstacle(self, gpu: Gpu | None) -> str | None:
        return extension.cpu_obstacle() if gpu is None else f"it is for the CPU, and this is {gpu.name}"

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return Plan(self.name, f"the device is a CPU, whose fastest path is {extension.cpu.PATHS[0]}")


class CpuBackend(_OnCpu, FusedBackend):
    handler = "cpu"
    codec = xla.CODEC

    def fuses(self, problem: Problem, gpu: Gpu | None) -> AbstractSet[str]:
        # Threads would have to meet before they summed experts' rows.
        return frozenset() if problem.quantized_x else problem.forms - {"combine"}


class CpuGradient(_OnCpu, Gradient):
    handler = "cpu_transposed"

    def compute(
        self, plan: Plan, problem: Problem, dy: jax.Array, w: NVFP4Array, group_sizes: jax.Array | None
    ) -> jax.Array:
        result = jax.ShapeDtypeStruct((problem.m, problem.k), problem.out_dtype)
        operands = dy, w.codes, w.block_scales, w.scale_bits
        return extension.custom_call(self.handler, result, operands, {"group_sizes": group_sizes})


BACKEND = CpuBackend()
GRADIENT = CpuGradient()
