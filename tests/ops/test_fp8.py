"""`quantize_x="fp8"` means the same on every implementation and at every M."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from forcing import each_dtype, params, require
from oracle import (
    BF16,
    F32,
    FP8_TOLERANCE,
    TOLERANCE,
    dense,
    error,
    f64,
    fp8_rows,
    fp8_weight,
    normal,
    random_weight,
    same_bits,
)

import jax_nvfp4 as nvfp4
from jax_nvfp4._format import fp8

K, N = 320, 136


@pytest.fixture(params=params(["xla", "dequantize", "wgmma_fp8"]))
def options(request):
    require(request.param)
    return {"quantize_x": "fp8", "implementation": request.param, "preferred_element_type": F32}


def tolerance(options):
    """Only the FP8 tensor cores sum in less than float32."""
    return FP8_TOLERANCE if options["implementation"] == "wgmma_fp8" else 1e-5


def test_the_rounding_is_that_of_e4m3():
    values = np.arange(2**15, dtype=np.uint16).view(BF16).astype(F32)
    values = values[(values > 1e-30) & (values < 1e30)]
    values = np.concatenate([values, np.nextafter(values, 0), -np.nextafter(values, F32.type(np.inf))])
    expected = np.clip(values, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(jax.jit(fp8.round_to_e4m3)(values), expected.astype(F32))


@each_dtype
def test_each_row_gets_its_own_scale(options, dtype):
    w, bias = random_weight(K, N), 1e-3 * normal(N)
    x = (normal(130, K) * 10.0 ** (np.arange(130) % 5 - 3)[:, None]).astype(dtype)
    for rows in x[:1], x:
        y = nvfp4.matmul(rows, w, bias, **options)
        assert max(map(error, np.asarray(y), fp8_rows(rows) @ fp8_weight(w) + bias)) < tolerance(options)


def test_every_code_under_every_block_scale_is_exact(options):
    codes, scales = 0x10 + 0x22 * np.arange(8), (np.arange(127)[:, None] + np.arange(8)) % 127
    w = oracle.weight(np.tile(codes, (127, 8)), scales, 1)
    y = nvfp4.matmul(448 * np.eye(128, dtype=F32), w, **options)
    np.testing.assert_array_equal(y, 448 * fp8_weight(w))


def test_it_is_close_to_the_weight_only_product(options):
    x, w = normal(64, 1024, dtype=BF16), nvfp4.quantize(normal(1024, 128, seed=2))
    assert 0.02 < error(nvfp4.matmul(x, w, **options), f64(x) @ dense(w)) < 0.045


@pytest.mark.parametrize("one_sign", [False, True])
def test_long_sums_keep_their_precision(options, one_sign):
    """Where all terms have one sign, a narrow accumulator would lose most of each."""
    x, w = normal(4, 32768, dtype=BF16), random_weight(32768, 16)
    if one_sign:
        x, w = np.abs(x), oracle.weight(w.codes & 0x77, w.block_scales, 1e-4)
    allowed = tolerance(options) * (5 if one_sign else 1)
    assert error(nvfp4.matmul(x, w, **options), fp8_rows(x) @ fp8_weight(w)) < allowed


def test_extreme_rows_stay_to_themselves(options):
    x, w = normal(8, 2048, dtype=BF16), random_weight(2048, N)
    clean = np.asarray(nvfp4.matmul(x, w, **options))
    x = x.copy()
    x[0], x[2, 3], x[4, -1], x[5], x[6] = 0, np.nan, -np.inf, x[5] * 1e30, x[6] * 1e-30
    y = np.asarray(nvfp4.matmul(x, w, **options))
    assert not y[0].any() and np.isnan(y[[2, 4]]).all()
    assert max(map(error, y[5:7], fp8_rows(x[5:7]) @ fp8_weight(w))) < tolerance(options)
    assert same_bits(y[[1, 3, 7]], clean[[1, 3, 7]])


def test_groups_and_stacks(options):
    x, w, sizes = normal(120, K, dtype=BF16).copy(), random_weight(4, K, N), np.int32([70, 0, 3, 40])
    stacked = jax.vmap(functools.partial(nvfp4.matmul, **options))(x.reshape(4, 30, K), w, normal(4, N))
    assert error(stacked, fp8_rows(x).reshape(4, 30, K) @ fp8_weight(w) + normal(4, N)[:, None]) < tolerance(
        options
    )
    expected = oracle.ragged_dot(fp8_rows(x), fp8_weight(w), sizes)
    x[-1] = np.nan  # It is in no group.
    assert error(nvfp4.ragged_dot(x, w, sizes, **options), expected) < tolerance(options)


def silu(a):
    return a / (1 + np.exp(-a))


def test_the_fused_forms(options):
    x, gain, residual = (
        normal(70, K, dtype=BF16),
        normal(K, dtype=BF16, seed=2),
        normal(70, N, dtype=BF16, seed=3),
    )
    weights, bias = [random_weight(K, n, seed=seed) for seed, n in enumerate((N, N, 33))], normal(33)
    normed = f64(x) / np.sqrt(np.mean(f64(x) ** 2, -1, keepdims=True) + 1e-6) * f64(gain)
    gate, up, third = (fp8_rows(normed.astype(BF16)) @ fp8_weight(w) for w in weights)
    # A normalized value that lies at a tie may round either way, which moves it by a whole step of E4M3.
    allowed, run = 3e-3, functools.partial(nvfp4.matmul, x, norm=nvfp4.RMSNorm(gain), **options)
    assert max(map(error, run(weights, (None, None, bias)), (gate, up, third + bias))) < allowed
    for w in weights[:2], nvfp4.concatenate(weights[:2]):
        assert error(run(w, gated="silu", residual=residual), silu(gate) * up + f64(residual)) < allowed


def test_the_fused_forms_of_experts(options):
    rng, sizes = np.random.default_rng(0), np.int32([25, 0, 35])
    x, w, residual = normal(30, K, dtype=BF16), random_weight(3, K, 2 * N), normal(30, N, seed=3)
    gather, positions, shares = rng.integers(0, 30, 60), rng.permutation(60).reshape(30, 2), normal(30, 2)
    gate, up = np.split(oracle.ragged_dot(fp8_rows(x)[gather], fp8_weight(w), sizes), 2, -1)
    y = nvfp4.ragged_dot(
        x, w, sizes, gated="silu", residual=residual, gather=gather, combine=(positions, shares), **options
    )
    expected = ((silu(gate) * up)[positions] * shares[..., None]).sum(1) + residual
    assert error(y, expected) < 2 * tolerance(options)


def test_gradients_are_straight_through():
    x, w, cotangent = normal(5, K), random_weight(K, N), normal(5, N, seed=2)
    dx = jax.jit(jax.grad(lambda x: (nvfp4.matmul(x, w, quantize_x="fp8") * cotangent).sum()))(x)
    assert error(dx, cotangent @ dense(w).T) <= TOLERANCE[F32]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize_x": "FP8"}, "quantize_x must be one of"),
        ({"quantize_x": "int8"}, "quantize_x must be one of"),
        ({"quantize_x": "fp8", "input_scale": 1.0}, "quantize_x=True"),
        ({"quantize_x": "fp8", "implementation": "mma"}, "quantize_x"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.matmul(jnp.ones((2, K)), random_weight(K, N), **arguments)


def test_a_packed_x_is_refused():
    with pytest.raises(ValueError, match="dense x"):
        nvfp4.matmul(random_weight(K, 3).T, random_weight(K, N), quantize_x="fp8")
