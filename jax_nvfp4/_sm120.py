"""NVFP4 x NVFP4 on SM120's block-scaled tensor cores: its scale layout, its limits and its custom calls.

The calls are traceable, for use inside CUDA lowering rules. Arrays are local to one device and not empty.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._backends import extension
from jax_nvfp4._format.array import block_count
from jax_nvfp4._kernels import Weight

# Below about this many rows an RTX 5090's bf16 tensor cores keep up with its memory, so the 16-bit kernels
# lose nothing, and they spread a weight over more SMs. This is from the data sheet: no card has timed it.
MIN_ROWS = 32

# Swizzled scales come in tiles of 128 rows by 4 blocks.
_TILE_ROWS, _TILE_BLOCKS = 128, 4

# Codes `[R, K/2]`, swizzled block scales, and row scales as bits `[R]`.
Operand = tuple[jax.Array, jax.Array, jax.Array]


def is_emulated() -> bool:
    """Whether the module is the test build, whose GEMM runs on SM90 with its MMA instruction emulated."""
    return getattr(extension.native, "SM120_EMULATED", False)


def runs_on(capability: int) -> bool:
    """Whether the module holds the GEMM for GPUs of this compute capability, such as 120."""
    if not hasattr(extension.native, "SM120_EMULATED"):
        return False
    return capability == 90 if is_emulated() else capability // 10 == 12


def obstacle(n: int, k: int, out_dtype: DTypeLike) -> str | None:
    """Why the GEMM cannot take a `[K, N]` weight or give this result, if so. Any M will do."""
    if k % 32:
        return f"K = {k} is not a multiple of 32"
    if n % 8:
        return f"N = {n} is not a multiple of 8"
    if jnp.dtype(out_dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the result is {jnp.dtype(out_dtype).name}, not bfloat16, float16 or float32"
    return None


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    """The shape of swizzled `[rows, blocks]` scales: both are padded to whole tiles."""
    return rows + -rows % _TILE_ROWS, blocks + -blocks % _TILE_BLOCKS


def swizzle_scales(block_scales: jax.Array) -> jax.Array:
    """`[..., N, C]` block scales in the layout that the GEMM reads, padded with zeros. Runs on any backend.

    The result keeps the rank and leading axes, so it stacks and takes the same `PartitionSpec`. Its last two
    axes only hold the tiles' bytes in order: see `swizzle_fits` before using a part of it.
    """
    *leading, n, c = block_scales.shape
    rows, blocks = swizzled_shape(n, c)
    padded = jnp.pad(block_scales, [(0, 0)] * len(leading) + [(0, rows - n), (0, blocks - c)])
    tiles = padded.reshape(*leading, rows // _TILE_ROWS, 4, 32, blocks // _TILE_BLOCKS, _TILE_BLOCKS)
    return tiles.swapaxes(-4, -2).reshape(padded.shape)


def swizzle_fits(made_for: tuple[int, int], local: tuple[int, int]) -> bool:
    """Whether a shard of swizzled `made_for` scales is the swizzle of the `local` shard of plain ones."""
    (all_rows, all_blocks), (rows, blocks) = made_for, local
    return blocks == all_blocks and (rows == all_rows or rows % _TILE_ROWS == all_rows % _TILE_ROWS == 0)


def is_prepacked(
    block_scales: jax.Array, swizzled: jax.Array | None, made_for: tuple[int, int] | None
) -> bool:
    """Whether what `prepack` cached, or this part of it, is the swizzle of `block_scales`."""
    if swizzled is None or made_for is None:
        return False
    rows, blocks = block_scales.shape
    return swizzled.shape == swizzled_shape(rows, blocks) and swizzle_fits(made_for, (rows, blocks))


def swizzle(block_scales: jax.Array) -> jax.Array:
    """`swizzle_scales` of one matrix, by the kernel."""
    result = jax.ShapeDtypeStruct(swizzled_shape(*block_scales.shape), jnp.uint8)
    return jax.ffi.ffi_call("nvfp4_sm120_swizzle", result)(block_scales)


def quantize_rows(x: jax.Array, input_scale: jax.Array | None) -> Operand:
    """`x` `[M, K]` by absmax, under float32 `input_scale` (`[]` or `[M]`) or else each row's own scale."""
    m, k = x.shape
    results = (
        jax.ShapeDtypeStruct((m, k // 2), jnp.uint8),
        jax.ShapeDtypeStruct(swizzled_shape(m, block_count(k)), jnp.uint8),
        jax.ShapeDtypeStruct((m,), jnp.uint32),
    )
    given = [] if input_scale is None else [input_scale.reshape(-1)]
    codes, swizzled, scale_bits = jax.ffi.ffi_call("nvfp4_sm120_quantize", results)(x, *given)
    return codes, swizzled, scale_bits


def gemm(x: Operand, w: Operand, bias: jax.Array | None, out_dtype: DTypeLike, tile_m: int = 0) -> jax.Array:
    """`x @ w.T + bias`. `tile_m` forces tiles of 128 rows, or of 256 for a 16-bit result."""
    call = jax.ffi.ffi_call("nvfp4_sm120_gemm", jax.ShapeDtypeStruct((len(x[0]), len(w[0])), out_dtype))
    return call(*x, *w, *([] if bias is None else [bias]), tile_m=np.int32(tile_m))


def operand(w: Weight, swizzled: jax.Array | None = None) -> Operand:
    """A packed matrix as the GEMM reads it. Unless `swizzled` is given, the call derives it."""
    return w.codes, swizzle(w.block_scales) if swizzled is None else swizzled, w.scale_bits
