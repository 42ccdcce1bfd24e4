"""The scale layout and the choice of tiles. None of this needs a GPU."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from sm120_support import needs_build, offsets, swizzled

from jax_nvfp4 import _sm120
from jax_nvfp4._backends.extension import native

VECTORS = load_file(Path(__file__).parents[1] / "data" / "swizzle_vectors.safetensors")
swizzle_scales = jax.jit(_sm120.swizzle_scales)


def random_scales(*shape):
    return np.random.default_rng(0).integers(1, 0x7F, shape, np.uint8)


@pytest.mark.parametrize("case", ["130x5", "33x3", "256x8"])
def test_swizzle_equals_torchaos(case):
    linear, blocked = VECTORS[f"{case}/linear"], VECTORS[f"{case}/blocked"]
    np.testing.assert_array_equal(np.ravel(swizzle_scales(linear)), blocked)
    np.testing.assert_array_equal(swizzled(linear).ravel(), blocked)


@needs_build
@pytest.mark.parametrize(("rows", "blocks"), [(1, 2), (33, 4), (130, 6), (256, 8), (300, 66)])
def test_swizzle_equals_cutlass_and_the_kernels(rows, blocks):
    entries = list(itertools.product(range(rows), range(blocks)))
    in_cutlass = [native.sm120_cutlass_offset(rows, 16 * blocks, r, c) for r, c in entries]
    assert [native.sm120_swizzled_offset(r, c, blocks) for r, c in entries] == in_cutlass
    assert offsets(rows, blocks).ravel().tolist() == in_cutlass

    scales = random_scales(rows, blocks)
    ours = np.ravel(swizzle_scales(scales))
    np.testing.assert_array_equal(ours[in_cutlass], scales.ravel())
    assert np.count_nonzero(ours) == scales.size


def test_a_stack_is_swizzled_matrix_by_matrix():
    scales = random_scales(2, 3, 130, 6)
    expected = [[swizzled(matrix) for matrix in stack] for stack in scales]
    np.testing.assert_array_equal(swizzle_scales(scales), expected)


@pytest.mark.parametrize("shape", [(0, 4), (8, 0), (0, 8, 4)])
def test_empty_scales_swizzle_to_nothing(shape):
    assert swizzle_scales(np.zeros(shape, np.uint8)).size == 0


@pytest.mark.parametrize("shape", [(64, 8), (192, 6), (256, 8), (512, 16), (768, 12)])
@pytest.mark.parametrize("split", [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2)])
def test_a_shard_fits_exactly_when_it_is_the_shards_swizzle(shape, split):
    def shards(a):
        return [part for rows in np.split(a, split[0], 0) for part in np.split(rows, split[1], 1)]

    scales = random_scales(*shape)
    pairs = list(zip(shards(scales), shards(swizzled(scales)), strict=True))
    right = all(np.array_equal(swizzled(plain), cached) for plain, cached in pairs)
    assert _sm120.swizzle_fits(shape, pairs[0][0].shape) == right


def test_obstacles_name_the_cause():
    assert _sm120.obstacle(8, 32, jnp.float16) is None
    assert "K = 48" in _sm120.obstacle(8, 48, jnp.bfloat16)
    assert "N = 100" in _sm120.obstacle(100, 64, jnp.bfloat16)
    assert "int32" in _sm120.obstacle(8, 32, jnp.int32)


@needs_build
@pytest.mark.parametrize(
    ("m", "n", "result_bytes", "sm_count", "tile_m"),
    [
        (128, 28672, 2, 188, 128),  # The large tile would be half empty.
        (512, 4096, 2, 188, 128),  # It would leave two SMs in three idle.
        (8192, 8192, 2, 188, 256),
        (2048, 6144, 2, 48, 256),
        (8192, 8192, 4, 188, 128),  # It has no float32 form.
    ],
)
def test_the_large_tile_is_for_large_problems(m, n, result_bytes, sm_count, tile_m):
    assert native.sm120_plan(m, n, result_bytes, sm_count)[0] == tile_m


@needs_build
def test_bands_add_few_empty_tiles():
    assert native.sm120_plan(16384, 16384, 2, 188)[1] == 8
    for m, n in itertools.product([1, 129, 1100, 4097, 8000, 2**29], [8, 1152, 4096, 11008]):
        tile_m, band = native.sm120_plan(m, n, 2, 170)
        down, across = -(-m // tile_m), -(-n // 128)
        assert band in (1, 2, 4, 8)
        assert (down + -down % band) * (across + -across % band) <= 1.04 * down * across
