"""Both quantizers against ModelOpt's bytes and against each other, and the way back."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from forcing import each_dtype, each_quantizer
from oracle import BF16, F16, F32, dense, error, f64, normal, random_weight, same_bits, weight
from safetensors.numpy import load_file

import jax_nvfp4 as nvfp4
from jax_nvfp4._format import specification

VECTORS = load_file(pathlib.Path(__file__).parents[1] / "data" / "quantizer_vectors.safetensors")
NO_TARGETS = {"all_zero_bf16", "nan_fp32", "inf_fp32"}
CASES = sorted({key.partition("/")[0] for key in VECTORS} - NO_TARGETS)


def assert_modelopt(w, case):
    np.testing.assert_array_equal(w.block_scales, VECTORS[f"{case}/modelopt/block_scales"])
    np.testing.assert_array_equal(w.codes, VECTORS[f"{case}/modelopt/codes"])
    assert (np.asarray(w.scale_bits).view(F32) == VECTORS[f"{case}/modelopt/global_scale"]).all()


@each_quantizer
@pytest.mark.parametrize("case", CASES)
def test_absmax_gives_the_bytes_of_modelopt(implementation, case):
    a, scale = VECTORS[f"{case}/input"], VECTORS.get(f"{case}/given_global_scale")
    w = nvfp4.quantize(a, axis=-1, method="absmax", scale=scale, implementation=implementation)
    assert_modelopt(w, case)
    np.testing.assert_array_equal(nvfp4.dequantize(w, F32), VECTORS[f"{case}/modelopt/dequant"])


@each_quantizer
@pytest.mark.parametrize("case", [case for case in CASES if "_ties_" in case])
def test_ties_round_alike_under_every_transformation(implementation, case):
    a = VECTORS[f"{case}/input"]
    quantize = functools.partial(nvfp4.quantize, method="absmax", implementation=implementation)
    assert_modelopt(jax.jit(lambda: quantize(a, axis=-1))(), case)  # XLA folds constants with its own code.
    assert_modelopt(jax.vmap(quantize)(np.stack([3 * a.T, a.T]))[1], case)


def test_ties_round_alike_without_jit():
    with jax.disable_jit():
        w = nvfp4.quantize(VECTORS["scale_near_ties_fp32/input"], axis=-1, method="absmax")
    assert_modelopt(w, "scale_near_ties_fp32")


def test_division_is_correctly_rounded():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0x00800000, 0x7F800000, (2, 200_000), np.int32)
    edges = np.array([0, 1, 2, 0x3FFFFF, 0x400000, 0x400001, 0x7FFFFE, 0x7FFFFF], np.int32) | 0x3F800000
    a = np.concatenate([a, edges.repeat(8), a]).view(F32)
    b = np.concatenate([b, np.tile(edges, 8), a[: len(b)].view(np.int32) ^ (b & 7)]).view(F32)
    with np.errstate(over="ignore", under="ignore"):
        expected = a / b
    normal_results = expected > np.finfo(F32).tiny
    np.testing.assert_array_equal(
        np.asarray(jax.jit(specification.divide)(a, b))[normal_results], expected[normal_results]
    )


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("method", ["absmax", "mse"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 211, 1040), -1), ((3, 528, 33), -2), ((5, 22), -1), ((70, 264), -2)]
)
def test_the_kernel_gives_the_bytes_of_the_specification(dtype, method, shape, axis):
    a = np.random.default_rng(0).standard_t(3, shape).astype(dtype)
    on_gpu = nvfp4.quantize(a, axis=axis, method=method, implementation="cuda")
    on_cpu = nvfp4.quantize(jax.device_put(a, jax.devices("cpu")[0]), axis=axis, method=method)
    jax.tree.map(np.testing.assert_array_equal, on_gpu, on_cpu)


@each_quantizer
@pytest.mark.parametrize("size", [1e-30, 1, 1e36])
def test_mse_picks_the_best_of_its_scales(implementation, size):
    a = size * normal(24, 256)
    w = nvfp4.quantize(a, axis=-1, implementation=implementation)
    g = np.float32(np.abs(a).max() / np.float32(1536))
    assert (np.asarray(w.scale_bits).view(F32) == g).all()

    blocks, start = f64(a).reshape(24, 16, 16, 1) / f64(g), oracle.absmax(a, np.full(24, g))[1]
    tried = np.clip(start[..., None].astype(int) + np.arange(-2, 7), 1, 0x7E).astype(np.uint8)
    grids = f64(tried.view(jnp.float8_e4m3fn))[:, :, None, :, None] * oracle.VALUES
    best = np.square(blocks[..., None] - grids).min(-1).sum(2).min(-1)
    actual = np.square((dense(w) - a) / f64(g)).reshape(24, 16, 16).sum(-1)
    np.testing.assert_allclose(actual, best, rtol=2e-3)
    assert error(dense(w), a) < 0.085


@each_quantizer
def test_mse_rounds_nothing_past_the_largest_float16(implementation):
    a = (np.random.default_rng(0).uniform(0.6, 1, (64, 256)) * 65504).astype(F16)
    assert np.isfinite(nvfp4.dequantize(nvfp4.quantize(a, implementation=implementation))).all()


@each_quantizer
@pytest.mark.parametrize("method", ["absmax", "mse"])
def test_degenerate_inputs(implementation, method):
    quantize = functools.partial(nvfp4.quantize, axis=-1, method=method, implementation=implementation)
    a = normal(5, 3, 40)
    a[0], a[1, 0, 39], a[2, 1, 0], a[3] = 0, np.nan, -np.inf, 1e-37 * a[3]
    with np.errstate(invalid="ignore"):
        by_matrix, by_row, given = (dense(quantize(a, **o)) for o in ({}, {"per_row": True}, {"scale": 0.01}))
    spoilt_rows = ~np.isfinite(a).all(-1, keepdims=True)
    for result, spoilt in (
        (by_matrix, spoilt_rows.any(1, keepdims=True)),
        (by_row, spoilt_rows),
        (given, spoilt_rows),
    ):
        np.testing.assert_array_equal(np.isnan(result), np.broadcast_to(spoilt, a.shape))
        assert not result[0].any()
        assert np.abs(result[3]).max() < 1e-36
        assert error(result[4], a[4]) < 0.12


@each_quantizer
def test_a_scale_that_is_too_small_saturates(implementation):
    a = normal(4, 64)
    scale = 0.3 * np.abs(a).max() / 2688
    run = jax.jit(
        lambda scale: nvfp4.quantize(a, axis=-1, method="absmax", scale=scale, implementation=implementation)
    )
    assert np.max(run(scale).block_scales) == 0x7E
    assert np.abs(dense(run(scale))).max() == pytest.approx(0.3 * np.abs(a).max())
    for unusable in 0.0, -1.0, np.inf:
        assert np.isnan(dense(run(np.float32(unusable)))).all()


def test_scales_per_matrix_per_row_and_given():
    a = normal(2, 32, 3) * np.array([1, 100], F32)[:, None, None]
    per_matrix, per_row = np.abs(a).max((1, 2)) / F32.type(2688), np.abs(a).max(1) / F32.type(2688)
    for options, expected in [
        ({}, per_matrix[:, None]),
        ({"per_row": True}, per_row),
        ({"scale": 2 * per_matrix}, 2 * per_matrix[:, None]),
        ({"scale": 2 * per_row, "axis": 1}, 2 * per_row),
    ]:
        codes, block_scales, scale = nvfp4.quantize(a, method="absmax", **options).to_packed()
        np.testing.assert_array_equal(scale, np.broadcast_to(expected, (2, 3)))
        assert all(map(same_bits, (codes, block_scales), oracle.absmax(a.swapaxes(1, 2), scale)))


@pytest.mark.parametrize("shape", [(0, 32, 4), (0, 4), (32, 0)])
def test_empty_arrays(shape):
    assert nvfp4.dequantize(nvfp4.quantize(np.zeros(shape, BF16))).shape == shape


@each_dtype
def test_dequantize_is_exact_for_every_code_and_scale(dtype):
    codes = np.tile(np.arange(256).reshape(1, -1), (127, 1))
    w = weight(codes, np.arange(127)[:, None].repeat(32, 1), 1)
    np.testing.assert_array_equal(f64(nvfp4.dequantize(w, dtype)), dense(w))
    np.testing.assert_array_equal(nvfp4.dequantize(w.T, dtype)[0x38, 0x42:0x44], [0.5, 1.0])  # Byte 0x21.


@each_dtype
@pytest.mark.parametrize("shape", [(22, 7), (2, 1040, 33), (2, 3, 64, 130)])
def test_dequantize_rounds_the_float32_product(dtype, shape):
    w = random_weight(*shape)
    steps = w.block_scales.view(jnp.float8_e4m3fn).astype(F32) * w.scale_bits.view(F32)[..., None]
    codes = oracle.decode(w.codes, np.full_like(w.block_scales, 0x38), 1).astype(F32)
    expected = (codes * steps.repeat(16, -1)[..., : shape[-2]]).astype(dtype)
    assert same_bits(nvfp4.dequantize(w.T, dtype), expected)
    assert same_bits(nvfp4.dequantize(w, dtype), expected.swapaxes(-1, -2))


def test_fake_quantize_has_the_values_of_a_round_trip_and_the_gradient_of_the_identity():
    a, cotangent = normal(32, 8, dtype=BF16), normal(32, 8, dtype=BF16, seed=2)
    values, pullback = jax.vjp(functools.partial(nvfp4.fake_quantize, method="absmax"), a)
    assert same_bits(values, nvfp4.dequantize(nvfp4.quantize(a, method="absmax")))
    assert same_bits(pullback(cotangent)[0], cotangent)
