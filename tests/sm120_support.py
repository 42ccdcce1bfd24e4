"""Operands for the SM120 GEMM and their float64 meaning, in NumPy alone."""

import dataclasses

import numpy as np
import oracle
import pytest

from jax_nvfp4._backends.common import extension
from jax_nvfp4._format.swizzle import swizzled_shape

ONE = 0x38  # 1.0 in E4M3

needs_build = pytest.mark.skipif(
    not extension.has_handler("sm120_gemm"), reason="the module was built without the SM120 path"
)


def offsets(rows, blocks):
    """Where each scale of a `[rows, blocks]` matrix lies once swizzled."""
    r, c = np.indices((rows, blocks))
    return (r // 128 * -(-blocks // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzled(scales, padding=0):
    result = np.full(swizzled_shape(*scales.shape), padding, np.uint8)
    result.reshape(-1)[offsets(*scales.shape)] = scales
    return result


@dataclasses.dataclass(frozen=True)
class Matrix:
    codes: np.ndarray
    block_scales: np.ndarray
    row_scales: np.ndarray

    def operand(self, padding=0):
        return self.codes, swizzled(self.block_scales, padding), self.row_scales.view(np.uint32)

    def dense(self):
        return oracle.decode(self.codes, self.block_scales, self.row_scales)


def random_matrix(rng, rows, k, exact=False):
    """If `exact`, all scales are powers of two so close that float32 holds any sum of products exactly."""
    codes = rng.integers(0, 256, (rows, k // 2), np.uint8)
    if exact:
        block_scales = rng.choice(np.uint8([ONE - 8, ONE, ONE + 8]), (rows, k // 16))
        return Matrix(codes, block_scales, rng.choice(np.float32([0.25, 0.5, 1]), rows))
    block_scales = rng.integers(0, 0x7F, (rows, k // 16), np.uint8)
    return Matrix(codes, block_scales, rng.uniform(1e-3, 3e-3, rows).astype(np.float32))
