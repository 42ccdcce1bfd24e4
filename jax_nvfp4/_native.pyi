"""The compiled module. ffi/module.cc and the files that register a `Binding` define it."""

import numpy as np

ARCHITECTURES: list[int]
PTX_ARCHITECTURE: int
CUDA_VERSION: int

def driver_version() -> int: ...
def handlers() -> dict[str, dict[str, object]]: ...  # By target, then by FFI stage.
def loaded_sources() -> int: ...  # How many times a source file's kernels were loaded onto a device.

# The kernels' codec on the host, a block to a row. The last arguments receive the results.
def quantize_blocks(
    values: np.ndarray,
    row_scales: np.ndarray,
    mse: bool,
    limit: float,
    codes: np.ndarray,
    block_scales: np.ndarray,
) -> None: ...
def dequantize_blocks(
    codes: np.ndarray, block_scales: np.ndarray, row_scales: np.ndarray, values: np.ndarray
) -> None: ...

# The planner. A tiling is a dict of its fields, and `groups` is 0 for a dense product.
class ProblemShape:
    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        groups: int,
        ragged: bool,
        float32: bool,
        float16: bool = False,
        norm: bool = False,
        gated: bool = False,
        residual: bool = False,
        gather: bool = False,
        result_n: list[int] = ...,
        combined_tokens: int = 0,
        combined_terms: int = 0,
    ) -> None: ...

class Device:
    def __init__(self, capability: int, sm_count: int, shared_memory: int) -> None: ...

def fp8_obstacle(shape: ProblemShape, /) -> str: ...
def fp8_candidates(shape: ProblemShape, device: Device, /) -> list[tuple[dict[str, int], float]]: ...
def mma_obstacle(shape: ProblemShape, /) -> str: ...
def wgmma_obstacle(shape: ProblemShape, /) -> str: ...
def mma_candidates(shape: ProblemShape, device: Device, /) -> list[tuple[dict[str, int], float]]: ...
def wgmma_candidates(shape: ProblemShape, device: Device, /) -> list[tuple[dict[str, int], float]]: ...
def wgmma_scratch_bytes(tiling: dict[str, int], /) -> int: ...
def transposed_obstacle(shape: ProblemShape, /) -> str: ...
def transposed_candidates(shape: ProblemShape, device: Device, /) -> list[tuple[dict[str, int], float]]: ...
def gemv_tiling(group_m: int, /) -> dict[str, int]: ...
def sm120_tiling(m: int, n: int, result_bytes: int, sm_count: int, /) -> dict[str, int]: ...
def dequantize_microseconds(shape: ProblemShape, device: Device, /) -> float: ...

# Only in builds with the SM120 path.
SM120_EMULATED: bool
SM120_SHARED_MEMORY: list[int]

def sm120_swizzled_offset(row: int, block: int, blocks: int, /) -> int: ...
def sm120_cutlass_offset(rows: int, k: int, row: int, block: int, /) -> int: ...
