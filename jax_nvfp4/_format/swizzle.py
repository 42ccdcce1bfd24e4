"""The tiled layout in which SM120's block-scaled MMA reads scales. docs/sm120.md gives its formula."""

import jax
import jax.numpy as jnp

from jax_nvfp4._format.array import NVFP4Array

# A tile has this many rows by this many blocks.
TILE_ROWS, _TILE_BLOCKS = 128, 4


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    """The shape of swizzled `[rows, blocks]` scales: both are padded to whole tiles."""
    return rows + -rows % TILE_ROWS, blocks + -blocks % _TILE_BLOCKS


def swizzle_scales(block_scales: jax.Array) -> jax.Array:
    """Puts `[..., N, C]` block scales in the layout, padded with zeros.

    The result keeps the rank and leading axes, so it stacks and takes the same `PartitionSpec`. Its last two
    axes only hold the tiles' bytes in order: see `swizzle_fits` before using a part of it.
    """
    *leading, n, c = block_scales.shape
    rows, blocks = swizzled_shape(n, c)
    padded = jnp.pad(block_scales, [(0, 0)] * len(leading) + [(0, rows - n), (0, blocks - c)])
    tiles = padded.reshape(*leading, rows // TILE_ROWS, 4, 32, blocks // _TILE_BLOCKS, _TILE_BLOCKS)
    return tiles.swapaxes(-4, -2).reshape(padded.shape)


def swizzle_fits(made_for: tuple[int, int], local: tuple[int, int]) -> bool:
    """Whether a shard of swizzled `made_for` scales is the swizzle of the `local` shard of plain ones."""
    (all_rows, all_blocks), (rows, blocks) = made_for, local
    return blocks == all_blocks and (rows == all_rows or rows % TILE_ROWS == all_rows % TILE_ROWS == 0)


def is_prepacked(w: NVFP4Array) -> bool:
    """Whether the matrix `w`, which may be a shard, holds the swizzle of its own block scales."""
    if w.swizzled_scales is None or w.swizzled_for is None:
        return False
    rows, blocks = w.block_scales.shape
    return w.swizzled_scales.shape == swizzled_shape(rows, blocks) and swizzle_fits(
        w.swizzled_for, (rows, blocks)
    )
