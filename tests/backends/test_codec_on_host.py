"""The kernels' own codec, built for the host, against the specification."""

import jax
import numpy as np
import oracle
import pytest

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends.common.extension import native

pytestmark = pytest.mark.skipif(native is None, reason="the module was not built")


@pytest.mark.parametrize("method", ["absmax", "mse"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_quantizing_gives_the_specifications_bytes(method, size):
    rng = np.random.default_rng(0)
    blocks = rng.standard_t(2, (2000, 16)) * 10 ** rng.uniform(-5, 0, (2000, 1))
    blocks[:500] = rng.integers(-24, 25, (500, 16)) / 4  # Many of these lie halfway between two codes.
    blocks = (blocks * size).astype(np.float32)
    with jax.default_device("cpu"):
        expected = jax.device_get(nvfp4.quantize(blocks, axis=-1, method=method))
    codes, block_scales = np.empty(2000, np.uint64), np.empty(2000, np.uint8)
    scales = expected.scale_bits.view(np.float32).copy()
    native.quantize_blocks(
        blocks, scales, method == "mse", float(np.finfo(np.float32).max), codes, block_scales
    )
    np.testing.assert_array_equal(block_scales, expected.block_scales[:, 0])
    np.testing.assert_array_equal(codes.view(np.uint8).reshape(-1, 8), expected.codes)


def test_dequantizing_every_code_under_every_scale():
    codes, block_scales = np.full(127, 0xFEDCBA9876543210, np.uint64), np.arange(127, dtype=np.uint8)
    scales, values = np.full(127, 0.5, np.float32), np.empty((127, 16), np.float32)
    native.dequantize_blocks(codes, block_scales, scales, values)
    np.testing.assert_array_equal(
        values, oracle.decode(codes.view(np.uint8).reshape(-1, 8), block_scales[:, None], scales)
    )
