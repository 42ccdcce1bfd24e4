"""The transposed product: the choice of its implementation, and Hopper's kernel under every tiling."""

import dataclasses

import jax
import numpy as np
import oracle
import pytest
from described_gpus import GPUS
from forcing import each_dtype, require
from offsets import run_at_offsets
from oracle import BF16, F16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits
from tilings import run_transposed, transposed_tilings

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends import table
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Problem


@pytest.mark.skipif(extension.native is None, reason="needs the compiled module")
@pytest.mark.parametrize(
    ("capability", "changes", "expected"),
    [
        (90, {}, "transposed"),
        (90, {"m": 2048}, "transposed"),
        (90, {"m": 2048, "x_dtype": F16}, "dequantize"),
        (90, {"m": 8192, "x_dtype": F16, "kind": "ragged", "groups": 1024}, "transposed"),
        (90, {"x_dtype": F32, "precision": "highest"}, "dequantize"),
        (90, {"k": 4112}, "dequantize"),
        (90, {"n": 4095}, "dequantize"),
        (80, {}, "dequantize"),
    ],
)
def test_the_choice(capability, changes, expected):
    problem = dataclasses.replace(Problem(16, 4096, 4096, BF16, BF16), **changes)
    assert table.plan_gradient(problem, GPUS[capability]).implementation == expected
    assert table.plan_gradient(problem, GPUS[capability], "xla").implementation == "xla"


def assert_rows_close(dx, expected, tolerance, tiling=None):
    """Row by row and column by column, so that no stray tile hides in an average."""
    for axis in (0, 1):
        wrong, size = (np.linalg.norm(a, axis=axis) for a in (f64(dx) - expected, expected))
        assert (wrong <= 3 * tolerance * size).all(), tiling
    assert error(dx, expected) <= tolerance, tiling


def gradient(product, dy, w, *sizes):
    x = np.zeros((*dy.shape[:-1], w.shape[-2]), dy.dtype)
    return jax.vjp(lambda x: product(x, w, *sizes), x)[1](dy)[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k", "n"), [(13, 448, 1096), (300, 320, 1032), (900, 64, 8)])
def test_every_dense_tiling(m, k, n):
    dy, w = normal(m, n, dtype=BF16), random_weight(k, n)
    tilings, expected = transposed_tilings(dy, w), f64(dy) @ dense(w).T
    for tiling, dx in zip(tilings, run_transposed(tilings, dy, w, BF16), strict=True):
        assert_rows_close(dx, expected, TOLERANCE[BF16], tiling)

    # Under one row scale the weights are exact, and only float32's sums remain.
    w = oracle.weight(w.codes, w.block_scales, 3e-4)
    expected = f64(dy) @ dense(w).T
    for tiling, dx in zip(tilings, run_transposed(tilings, dy, w, F32), strict=True):
        assert_rows_close(dx, expected, 1e-5, tiling)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "groups", "k", "n"), [(40, 1024, 64, 24), (500, 5, 320, 648)])
def test_every_grouped_tiling(m, groups, k, n):
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m - 5, rng.dirichlet(np.full(groups, 0.5))).astype(np.int32)
    dy, w = normal(m, n, dtype=BF16), random_weight(groups, k, n)
    w.scale_bits.view(np.float32)[...] *= np.float32(2.0) ** rng.integers(-3, 3, (groups, 1), np.int8)
    dy[-5:] = np.nan
    tilings, expected = transposed_tilings(dy, w, sizes), oracle.ragged_dot(dy, dense(w).mT, sizes)
    for tiling, dx in zip(tilings, run_transposed(tilings, dy, w, BF16, sizes), strict=True):
        assert_rows_close(dx, expected, TOLERANCE[BF16], tiling)


@pytest.mark.gpu
@each_dtype
def test_the_gradients_of_groups_and_of_a_stack(dtype):
    require("wgmma")
    dy, w, sizes = normal(60, 72, dtype=dtype), random_weight(4, 128, 72), np.int32([9, -2, 30, 2**31 - 1])

    def both(dy, w, sizes):
        return gradient(nvfp4.ragged_dot, dy, w, sizes), gradient(
            jax.vmap(nvfp4.matmul), dy.reshape(4, 15, 72), w
        )

    program = jax.jit(both).lower(dy, w, sizes)
    assert program.as_text().count("@nvfp4_transposed") == 2
    ragged, stacked = program.compile()(dy, w, sizes)
    assert error(ragged, oracle.ragged_dot(dy, dense(w).mT, sizes)) <= TOLERANCE[dtype]
    assert error(stacked, f64(dy).reshape(4, 15, 72) @ dense(w).mT) <= TOLERANCE[dtype]


@pytest.mark.gpu
def test_row_scales_of_any_size():
    dy, w = normal(8, 256, dtype=BF16), random_weight(64, 256)
    dy[4:, :128] = 0
    tilings = transposed_tilings(dy, w)[:1]
    for first, second in ((1e30, 1e30), (1e-33, 1e-33), (1e6, 1e-12), (0, 1e-3), (0, 0), (-1e-3, 1e-4)):
        w = oracle.weight(w.codes, w.block_scales, np.repeat([first, second], 128))
        assert_rows_close(run_transposed(tilings, dy, w, F32)[0], f64(dy) @ dense(w).T, TOLERANCE[BF16])
    w.scale_bits.view(np.float32)[3] = np.nan
    assert np.isnan(run_transposed(tilings, dy, w, F32)[0]).all()


@pytest.mark.gpu
def test_operands_at_any_offset_and_equal_bits():
    dy, w = normal(16, 1024, dtype=BF16), random_weight(128, 1024)
    tilings = [next(tiling for tiling in transposed_tilings(dy, w) if tiling["split_n"] > 1)]
    assert same_bits(*run_transposed(tilings * 2, dy, w, F32))

    def offsets(count):
        return [tuple(4 * (i == j) for j in range(count)) for i in range(count)] + [(1,) * count]

    for dx in run_at_offsets(
        lambda dy, w: run_transposed(tilings, dy, w, BF16)[0], (dy, w), offsets
    ).values():
        assert error(dx, f64(dy) @ dense(w).T) <= TOLERANCE[BF16]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tile_m": 24}, "no kernel"),
        ({"split_n": 3}, "a stage for each"),
        ({"split_n": 2}, "a cluster for each"),
    ],
)
def test_the_handler_refuses_a_tiling_that_cannot_run(change, cause):
    require("wgmma")
    tiling = {"tile_m": 16, "tile_k": 128, "split_n": 1, "clusters": 3} | change
    with pytest.raises(Exception, match=f"transposed cannot run this call: .*{cause}"):
        jax.block_until_ready(
            run_transposed([tiling], normal(4, 256, dtype=BF16), random_weight(64, 256), BF16)
        )
