"""The CUDA kernels as traceable functions, for use inside CUDA lowering rules.

Arrays are local to one device and not empty.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_nvfp4._format.array import block_count

# How many rows of `x` one block of the CUDA-core kernel can take. Each gives the same bits.
GEMV_ROW_TILES = (1, 2, 4, 8)


class Weight(NamedTuple):
    """The leaves of `[N, K]`, or of a stack of such."""

    codes: jax.Array
    block_scales: jax.Array
    scale_bits: jax.Array

    @property
    def scale(self) -> jax.Array:
        return lax.bitcast_convert_type(self.scale_bits, jnp.float32)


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


def dequantize(w: Weight, dtype: DTypeLike, *, axis: int = -1) -> jax.Array:
    """The dense `[..., N, K]` (`axis=-1`) or `[..., K, N]` (`axis=-2`)."""
    *stack, n, half_k = w.codes.shape
    matrix = (n, 2 * half_k) if axis == -1 else (2 * half_k, n)
    batch = math.prod(stack)
    call = jax.ffi.ffi_call("nvfp4_dequantize", jax.ShapeDtypeStruct((batch, *matrix), dtype))
    leaves = (
        w.codes.reshape(batch, n, -1),
        w.block_scales.reshape(batch, n, -1),
        w.scale_bits.reshape(batch, n),
    )
    return call(*leaves, transposed=axis == -2).reshape(*stack, *matrix)


def gemv(
    x: jax.Array, w: Weight, bias: jax.Array | None, out_dtype: DTypeLike, row_tile: int | None = None
) -> jax.Array:
    """`x @ w.T + bias` on CUDA cores, for `x` `[M, K]`. The default `row_tile` reads `w` the fewest times."""
    m = x.shape[0]
    if row_tile is None:
        row_tile = next(
            (tile for tile in GEMV_ROW_TILES if isinstance(m, int) and tile >= m), GEMV_ROW_TILES[-1]
        )
    call = jax.ffi.ffi_call("nvfp4_gemv", jax.ShapeDtypeStruct((m, w.codes.shape[0]), out_dtype))
    return call(x, *w, *([] if bias is None else [bias]), row_tile=np.int32(row_tile))


def _operand(kernel: str, x: jax.Array) -> jax.Array:
    """For wgmma, float32 `[M, K]` becomes bfloat16 `[M, 2, K]`: each row's high bits, and the remainder."""
    if kernel != "wgmma" or x.dtype != jnp.float32:
        return x
    # Cutting, unlike rounding, cannot overflow, and XLA does not optimize it away.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -0x10000, jnp.float32)
    return jnp.stack([high, x - high], 1).astype(jnp.bfloat16)


def tensor_core_matmul(
    kernel: str,
    tiling: tuple[int, ...],
    x: jax.Array,
    w: Weight,
    bias: jax.Array | None,
    out_dtype: DTypeLike,
) -> jax.Array:
    """`x @ w.T + bias` on `kernel`, "mma" or "wgmma", with a tiling from the planner."""
    call = jax.ffi.ffi_call(
        f"nvfp4_{kernel}", jax.ShapeDtypeStruct((x.shape[0], w.codes.shape[0]), out_dtype)
    )
    operands = _operand(kernel, x), *w, *([] if bias is None else [bias])
    return call(*operands, tiling=np.array(tiling, np.int32))


def tensor_core_ragged_dot(
    kernel: str,
    tiling: tuple[int, ...],
    x: jax.Array,
    w: Weight,
    group_sizes: jax.Array,
    out_dtype: DTypeLike,
) -> jax.Array:
    """The same for a stack of weights and int32 `group_sizes`."""
    result = jax.ShapeDtypeStruct((x.shape[0], w.codes.shape[1]), out_dtype)
    operands = _operand(kernel, x), *w, group_sizes
    return jax.ffi.ffi_call(f"nvfp4_ragged_{kernel}", result)(*operands, tiling=np.array(tiling, np.int32))
