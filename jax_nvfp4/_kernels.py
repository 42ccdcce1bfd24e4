"""The codec and CUDA-core kernels as traceable functions, for use inside CUDA lowering rules.

Arrays are local to one device and not empty. A packed weight is passed as its three leaves.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._array import block_count

# How many rows of `x` one block of the CUDA-core kernel can take. Each gives the same bits.
GEMV_ROW_TILES = (1, 2, 4, 8)


def quantize(
    a: jax.Array, scale: jax.Array, *, axis: int, method: str
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Codes, block scales and row scales of `a`, which is `[B, N, K]` (`axis=-1`) or `[B, K, N]` (`axis=-2`).

    The row scales are float32 `scale` `[B, N]`, but NaN where a row holds a value that is not finite.
    """
    k = a.shape[axis]
    results = (
        jax.ShapeDtypeStruct((*scale.shape, k // 2), jnp.uint8),
        jax.ShapeDtypeStruct((*scale.shape, block_count(k)), jnp.uint8),
        jax.ShapeDtypeStruct(scale.shape, jnp.float32),
    )
    call = jax.ffi.ffi_call("nvfp4_quantize", results)
    codes, block_scales, scale = call(a, scale, transposed=axis == -2, mse=method == "mse")
    return codes, block_scales, scale


def dequantize(
    codes: jax.Array, block_scales: jax.Array, scale_bits: jax.Array, dtype: DTypeLike, *, axis: int = -1
) -> jax.Array:
    """`codes` `[..., N, K/2]` as the dense `[..., N, K]` (`axis=-1`) or `[..., K, N]` (`axis=-2`)."""
    *stack, n, half_k = codes.shape
    matrix = (n, 2 * half_k) if axis == -1 else (2 * half_k, n)
    batch = math.prod(stack)
    call = jax.ffi.ffi_call("nvfp4_dequantize", jax.ShapeDtypeStruct((batch, *matrix), dtype))
    leaves = codes.reshape(batch, n, -1), block_scales.reshape(batch, n, -1), scale_bits.reshape(batch, n)
    return call(*leaves, transposed=axis == -2).reshape(*stack, *matrix)


def gemv(
    x: jax.Array,
    codes: jax.Array,
    block_scales: jax.Array,
    scale_bits: jax.Array,
    bias: jax.Array | None,
    out_dtype: DTypeLike,
    row_tile: int | None = None,
) -> jax.Array:
    """`x @ w.T + bias` on CUDA cores, for `x` `[M, K]`. The default `row_tile` reads `w` the fewest times."""
    m = x.shape[0]
    if row_tile is None:
        row_tile = next((tile for tile in GEMV_ROW_TILES if tile >= m), GEMV_ROW_TILES[-1])
    call = jax.ffi.ffi_call("nvfp4_gemv", jax.ShapeDtypeStruct((m, codes.shape[0]), out_dtype))
    return call(
        x, codes, block_scales, scale_bits, *([] if bias is None else [bias]), row_tile=np.int32(row_tile)
    )
