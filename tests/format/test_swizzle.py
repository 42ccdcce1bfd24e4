"""SM120's scale layout. None of this needs a GPU."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from sm120_support import needs_build, offsets, swizzled

from jax_nvfp4._backends.common.extension import native
from jax_nvfp4._format import swizzle

VECTORS = load_file(Path(__file__).parents[1] / "data" / "swizzle_vectors.safetensors")
swizzle_scales = jax.jit(swizzle.swizzle_scales)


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
    assert swizzle.swizzle_fits(shape, pairs[0][0].shape) == right
