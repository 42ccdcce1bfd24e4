"""Random FP8 weights, and their values in float64."""

import ml_dtypes
import numpy as np
from oracle import f64

from jax_nvfp4._ops.w8a16 import FP8Array

E4M3 = ml_dtypes.float8_e4m3fn


def random_fp8(*shape, tile_k=0):
    """Returns a weight `[..., N, K]` with every finite byte, and the dense `[..., K, N]`."""
    rng, k = np.random.default_rng(shape), shape[-1]
    values = rng.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8), shape)
    scales = rng.uniform(1e-4, 3e-4, (*shape[:-1], -(-k // (tile_k or k)))).astype(np.float32)
    dense = f64(values.view(E4M3)) * scales.repeat(tile_k or k, -1)[..., :k]
    return FP8Array(values, scales.view(np.uint32), tile_k), dense.swapaxes(-1, -2)
