"""The FP8 kernel under every tiling, with every way of storing, and at any address."""

import functools

import fused_forms
import jax
import numpy as np
import oracle
import pytest
from forcing import each_dtype, require
from offsets import run_at_offsets
from oracle import (
    BF16,
    F32,
    FP8_TOLERANCE,
    TOLERANCE,
    error,
    f64,
    fp8_rows,
    fp8_weight,
    normal,
    random_weight,
    same_bits,
)
from tilings import planned, run_all, with_few_clusters

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends.common.interface import Plan, Problem
from jax_nvfp4._backends.table import BACKENDS
from jax_nvfp4._format import fp8
from jax_nvfp4._format.fusion import Fusion
from jax_nvfp4._primitive.devices import default_gpu

pytestmark = pytest.mark.gpu

# (M, K, N) with tails in each. At K = 2112 and 64, TMA cannot load the scales, and K = 16,640 is more than
# the quantizer keeps in registers. N = 333 is stored element by element.
SHAPES = [(13, 2304, 200), (150, 2112, 333), (270, 2304, 136), (700, 64, 520), (3, 16640, 24)]


def every_tiling(x, w, sizes=None):
    tilings = planned("wgmma_fp8", x, w, sizes)
    return tilings + with_few_clusters("wgmma_fp8", tilings)


def assert_all_close(tilings, results, expected):
    """Element by element, so that no stray one hides in an average."""
    rounding = float(jax.numpy.finfo(results[0].dtype).eps) / 2
    allowed = rounding * np.abs(expected) + FP8_TOLERANCE * np.abs(expected).max()
    for tiling, y in zip(tilings, results, strict=True):
        assert (np.abs(f64(y) - expected) <= allowed).all(), tiling


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dense(shape, dtype):
    m, k, n = shape
    x, w, bias = normal(m, k, dtype=dtype), random_weight(k, n), normal(n, dtype=dtype)
    tilings = every_tiling(x, w)
    results = run_all("wgmma_fp8", tilings * 2, x, w, dtype, bias)
    assert_all_close(tilings * 2, results, fp8_rows(x) @ fp8_weight(w) + f64(bias))
    assert all(map(same_bits, results, results[len(tilings) :]))


@pytest.mark.parametrize(
    ("m", "groups", "k", "n"), [(40, 1024, 64, 24), (400, 70, 576, 137), (900, 3, 512, 328)]
)
def test_grouped(m, groups, k, n):
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m - 5, rng.dirichlet(np.full(groups, 0.5))).astype(np.int32)
    x, w = normal(m, k, dtype=BF16), random_weight(groups, k, n)
    tilings = every_tiling(x, w, sizes)
    expected = oracle.ragged_dot(fp8_rows(x), fp8_weight(w), sizes)
    assert_all_close(tilings, run_all("wgmma_fp8", tilings, x, w, BF16, sizes=sizes), expected)


@pytest.mark.parametrize(("dtype", "n"), [(BF16, 328), (BF16, 139), (F32, 328)], ids=str)
@pytest.mark.parametrize("forms", ["residual", "gated", "gated residual", "weights"])
def test_fused_forms(forms, dtype, n):
    x, residual = normal(300, 768, dtype=dtype), normal(300, n, dtype=dtype, seed=3)
    widths = {"residual": [n], "weights": [n, 72, n]}.get(forms, [n, n])
    weights = [random_weight(768, width, seed=seed) for seed, width in enumerate(widths)]
    operands = {"x": x, **dict(zip(("w", "w_1", "w_2"), weights, strict=False))}
    expected = [fp8_rows(x) @ fp8_weight(w) for w in weights]
    if "gated" in forms:
        expected = [expected[0] / (1 + np.exp(-expected[0])) * expected[1]]
    if "residual" in forms:
        operands["residual"], expected = residual, [expected[0] + f64(residual)]
    fusion = Fusion(activation="silu" if "gated" in forms else None)
    problem = Problem(
        300,
        sum(widths),
        768,
        dtype,
        dtype,
        forms=frozenset(forms.split()),
        fusion=fusion,
        widths=tuple(widths),
    )

    require("wgmma_fp8")
    tilings = [tiling for tiling, _ in BACKENDS["wgmma_fp8"].candidates(problem, default_gpu())]
    tilings += with_few_clusters("wgmma_fp8", tilings)
    run = jax.jit(
        lambda operands: [
            BACKENDS["wgmma_fp8"].call(Plan("wgmma_fp8", "", tiling), problem, operands) for tiling in tilings
        ]
    )
    for results, one in zip(zip(*run(operands), strict=True), expected, strict=True):
        assert_all_close(tilings, results, one)


@pytest.mark.parametrize("forms", fused_forms.DENSE + fused_forms.RAGGED)
def test_every_form_follows_the_specification(forms):
    require("wgmma_fp8")
    call = fused_forms.arguments(forms, 70, 576, 200, BF16, 4 if forms in fused_forms.RAGGED else None)
    call |= {"quantize_x": "fp8", "preferred_element_type": F32}
    # A normalized value that lies at a tie may round either way, which moves it by a whole step of E4M3.
    errors = map(error, fused_forms.run(call), fused_forms.run(call | {"implementation": "xla"}))
    assert max(errors) < 2 * FP8_TOLERANCE


def test_given_scales_replace_the_rows_own():
    """As on a device that has only part of each row."""
    x, w = normal(40, 1024, dtype=BF16), random_weight(512, 72)
    operands = {"x": x[:, :512], "w": w, "input_scale": fp8.row_scales(x)}
    tiling = planned("wgmma_fp8", operands["x"], w)[0]
    results = BACKENDS["wgmma_fp8"].call(
        Plan("wgmma_fp8", "", tiling), Problem(40, 72, 512, BF16, F32), operands
    )
    assert_all_close([tiling], results, fp8_rows(x)[:, :512] @ fp8_weight(w))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_any_address(dtype):
    require("wgmma_fp8")
    x, w, residual = normal(40, 1280, dtype=dtype), random_weight(1280, 128), normal(40, 128, dtype=dtype)
    bias, gain = normal(128, dtype=dtype), normal(1280, dtype=dtype, seed=2)

    def product(x, w, bias, gain, residual, implementation="wgmma_fp8"):
        options = {"quantize_x": "fp8", "implementation": implementation}
        return nvfp4.matmul(x, w, bias, norm=nvfp4.RMSNorm(gain), residual=residual, **options)

    results = run_at_offsets(product, (x, w, bias, gain, residual))
    aligned, *_ = results.values()
    assert error(aligned, product(x, w, bias, gain, residual, "xla")) < 2 * FP8_TOLERANCE + TOLERANCE[dtype]
    for offsets, y in results.items():
        assert same_bits(y, aligned), offsets


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tile_m": 24}, "no kernel"),
        ({"clusters": 0}, "clusters"),
        ({"split_k": 3}, "a chunk for each"),
        ({"split_k": 2, "clusters": 5}, "a cluster for each tile"),
    ],
)
def test_a_tiling_that_cannot_run_is_refused(change, cause):
    x, w = normal(4, 512, dtype=BF16), random_weight(512, 64)
    run = functools.partial(run_all, "wgmma_fp8", [planned("wgmma_fp8", x, w)[0] | change], x, w, BF16)
    with pytest.raises(Exception, match=f"fp8 cannot run this call: .*{cause}"):
        jax.block_until_ready(run())
