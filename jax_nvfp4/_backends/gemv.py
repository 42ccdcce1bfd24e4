"""`implementation="gemv"`: CUDA cores, for few rows and any even K."""

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.fused import FusedBackend
from jax_nvfp4._backends.common.interface import Gpu, Plan, Problem
from jax_nvfp4._format.validation import MAX_DIMENSION

# The kernel reads the weight once for every 8 rows. Past this many, expanding it costs less.
_MOST_ROWS = 16


class GemvBackend(FusedBackend):
    name = handler = "gemv"
    priority = 30
    kinds = ("dense", "stacked")

    def drawback(self, problem: Problem) -> str | None:
        return None if _group_rows(problem) <= _MOST_ROWS else f"M may be above {_MOST_ROWS}"

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return Plan(self.name, "CUDA cores suit few rows", extension.native.gemv_tiling(_group_rows(problem)))


def _group_rows(problem: Problem) -> int:
    """The most rows that one weight may meet."""
    rows = problem.m // problem.groups
    return rows if isinstance(rows, int) else MAX_DIMENSION


BACKEND = GemvBackend()
