"""`implementation="cpu"`: vector kernels on XLA's own threads."""

from jax_nvfp4._backends import xla
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.fused import FusedBackend
from jax_nvfp4._backends.common.interface import Gpu, Plan, Problem


class CpuBackend(FusedBackend):
    name = handler = "cpu"
    priority = 90
    codec = xla.CODEC

    def suits(self, capability: int) -> bool:
        return False

    def device_obstacle(self, gpu: Gpu | None) -> str | None:
        return extension.cpu_obstacle() if gpu is None else f"it is for the CPU, and this is {gpu.name}"

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return Plan(self.name, f"the device is a CPU, whose fastest path is {extension.cpu.PATHS[0]}")


BACKEND = CpuBackend()
