"""`implementation="mma"`: tensor cores from SM80 on, for few rows."""

from collections.abc import Mapping
from collections.abc import Set as AbstractSet

from jax_nvfp4._backends.common.fused import TensorCoreBackend
from jax_nvfp4._backends.common.interface import Gpu, Problem


class MmaBackend(TensorCoreBackend):
    name = handler = "mma"
    priority = 10
    needed_gpu = "SM80 or later"
    step_k = 32

    def suits(self, capability: int) -> bool:
        return capability >= 80

    def fuses(self, problem: Problem, gpu: Gpu | None) -> AbstractSet[str]:
        return frozenset() if problem.quantized_x else problem.forms

    def describe(self, tiling: Mapping[str, int]) -> str:
        k_warps = tiling["k_warps"] * tiling["split_k"]
        rows = "one row" if tiling["terms"] else f"{tiling['tile_m']} rows"
        return f"{rows} of x at a time, K split over {k_warps} warps"


BACKEND = MmaBackend()
