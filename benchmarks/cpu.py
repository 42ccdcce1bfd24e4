"""The CPU's kernels beside XLA's dense float32 product, on the same threads."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_nvfp4 as nvfp4
from benchmarks import data, timing

# N x K: layers of Llama-3.1-8B, Qwen3-0.6B and SmolLM2-135M.
SHAPES = ((4096, 4096), (4096, 14336), (6144, 1024), (3072, 576))
BATCHES = (1, 4, 16, 256)


def case(m: int, n: int, k: int, peer: str) -> timing.Case:
    """Both peers get a float32 x, and the dense one its faster layout, `[K, N]`."""
    is_packed = peer == "nvfp4"
    # Where reading sets the time, the packed copies alone outgrow the cache as far as the dense ones do.
    weight_bytes = data.packed_bytes(n, k) if is_packed and m <= 4 else 4 * n * k
    copies = math.ceil(timing.COLD_BYTES / weight_bytes)

    def prepare() -> timing.Run:
        (x,) = data.on_device("float32", (m, k))
        weights = data.packed(n, k, copies) if is_packed else data.on_device("float32", (k, n), copies)
        return timing.repeated(nvfp4.matmul if is_packed else jnp.matmul, [(x, w) for w in weights])

    def error(results: list[jax.Array]) -> float:
        return data.first_row_error(np.asarray(results[-1])[0, :256], n, k, "float32")

    return timing.Case({"peer": peer, "m": m, "n": n, "k": k}, prepare, copies, error if is_packed else None)


def cpu() -> Iterator[timing.Case]:
    """Products on the CPU beside XLA's float32 ones. It runs only where that is the default device."""
    if jax.default_backend() == "cpu":
        yield from (
            case(m, *shape, peer) for shape in SHAPES for m in BATCHES for peer in ("nvfp4", "float32")
        )
