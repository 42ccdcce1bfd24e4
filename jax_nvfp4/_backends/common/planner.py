"""Describes a problem and a GPU to the planner in ffi/plan, which chooses every kernel's tiles."""

from typing import Any

import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu, Problem

# What one of XLA's small kernels costs on an H200, and how fast it moves bytes.
_LAUNCH_MICROSECONDS = 1.5
_BYTES_PER_MICROSECOND = 3.5e6


def pass_microseconds(moved_bytes: int) -> float:
    """The time of a kernel of XLA's that reads and writes this much."""
    return _LAUNCH_MICROSECONDS + moved_bytes / _BYTES_PER_MICROSECOND


def shape_of(problem: Problem) -> Any:
    """The planner's `ProblemShape`. A quantized x reaches the 16-bit kernels as bfloat16."""
    return extension.native.ProblemShape(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        groups=0 if problem.kind == "dense" else problem.groups,
        ragged=problem.kind == "ragged",
        float32=problem.x_dtype == np.float32 and not problem.quantized_x,
        float16=problem.x_dtype == np.float16 and not problem.quantized_x,
        **{form: form in problem.forms for form in ("norm", "gated", "residual", "gather")},
        result_n=list(problem.widths) if "weights" in problem.forms else [],
        combined_tokens=problem.combined[0] if problem.combined else 0,
        combined_terms=problem.combined[1] if problem.combined else 0,
    )


def device_of(gpu: Gpu) -> Any:
    """The planner's `Device`. A GPU that runs code from before SM90 has none of SM90's features."""
    capability = gpu.architecture if gpu.architecture < 90 else gpu.capability
    return extension.native.Device(
        capability=capability, sm_count=gpu.sm_count, shared_memory=gpu.shared_memory
    )
