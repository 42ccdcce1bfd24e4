"""The three SM120 kernels, called directly: on the real card, or on SM90 with the emulated build."""

import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import must_run_here
from sm120_support import ONE, Matrix, random_matrix, swizzled

from jax_nvfp4._backends import sm120
from jax_nvfp4._backends.common import extension
from jax_nvfp4._format import specification

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not must_run_here("sm120"), reason="needs an SM120 card, or SM90 and the emulated build"
    ),
]

DTYPES = ["bfloat16", "float16", "float32"]
# Each type of result in each tile that it has.
KERNELS = [*itertools.product(DTYPES[:2], (128, 256)), ("float32", 128)]
TOLERANCE = {"bfloat16": 3e-3, "float16": 4e-4, "float32": 2e-5}

every_kernel = pytest.mark.parametrize(("dtype", "tile_m"), KERNELS)
quantize_rows = jax.jit(sm120.quantize_rows)
swizzle = jax.jit(sm120.swizzle)


@jax.jit(static_argnums=(3, 4))
def gemm(x, w, bias, dtype, tile_m):
    """With the planner's tiling, but for a `tile_m` that is not 0."""
    dtype = jnp.dtype(dtype)
    tiling = extension.native.sm120_tiling(len(x[0]), len(w[0]), dtype.itemsize, jax.devices()[0].core_count)
    epilogue = {} if bias is None else {"bias": bias}
    return sm120.gemm(x, w, epilogue, dtype, tiling | {"tile_m": tile_m or tiling["tile_m"]})


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def error(y, expected):
    return np.linalg.norm(np.asarray(y, np.float64) - expected) / np.linalg.norm(expected)


def assert_equal(y, expected):
    """`y` is float64 `expected`, rounded once."""
    np.testing.assert_array_equal(np.asarray(y, np.float32), expected.astype(y.dtype).astype(np.float32))


def litter(*arrays):
    """Leaves NaN scale bytes in the free memory that results like these are about to get."""
    jax.block_until_ready([jax.device_put(np.full(a.nbytes, 0x7F, np.uint8)) for a in arrays * 4])


@every_kernel
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 8, 32),
        (33, 96, 96),
        (128, 128, 128),
        (129, 136, 160),
        (300, 264, 1056),
        (700, 904, 544),
        (2100, 2056, 96),  # More tiles than SMs.
        (8000, 1024, 64),  # Bands of 8, the last with empty tiles.
    ],
)
def test_gemm_is_exact_where_float32_is(rng, dtype, tile_m, m, n, k):
    x, w = random_matrix(rng, m, k, exact=True), random_matrix(rng, n, k, exact=True)
    bias = rng.integers(-127, 128, n).astype(np.float32) / 8
    assert_equal(gemm(x.operand(), w.operand(), bias, dtype, tile_m), x.dense() @ w.dense().T + bias)


@every_kernel
@pytest.mark.parametrize("bias_dtype", [None, *DTYPES])
def test_gemm_is_accurate_over_all_scales(rng, dtype, tile_m, bias_dtype):
    x, w = random_matrix(rng, 130, 4128), random_matrix(rng, 168, 4128)
    bias = bias_dtype and rng.normal(0, 20, 168).astype(jnp.dtype(bias_dtype))
    expected = x.dense() @ w.dense().T + (0 if bias is None else bias.astype(np.float64))
    assert error(gemm(x.operand(), w.operand(), bias, dtype, tile_m), expected) < TOLERANCE[dtype]


@every_kernel
def test_every_code_under_every_scale_in_either_operand(dtype, tile_m):
    k = 256
    nibbles = (np.arange(128)[:, None] + np.arange(k)).astype(np.uint8) % 16
    scales = ((np.arange(128)[:, None] + np.arange(k // 16)) % 127).astype(np.uint8)
    table = Matrix(nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales, np.ones(128, np.float32))
    ones = 2 * np.eye(k, dtype=np.uint8)
    eye = Matrix(ones[:, ::2] | ones[:, 1::2] << 4, np.full((k, k // 16), ONE, np.uint8), np.ones(k, "f4"))
    assert_equal(gemm(table.operand(), eye.operand(), None, dtype, tile_m), table.dense())
    assert_equal(gemm(eye.operand(), table.operand(), None, dtype, tile_m), table.dense().T)


def test_float16_results_are_scaled_before_they_are_narrowed():
    codes, block_scales = np.full((8, 32), 0x77, np.uint8), np.full((8, 4), 0x7E, np.uint8)
    ones = Matrix(codes, block_scales, np.full(8, 1 / 2688, np.float32)).operand()
    assert_equal(gemm(ones, ones, np.ones(8, np.float16), "float16", 0), np.full((8, 8), 65.0))


def _unswizzled(matrix):
    codes, scales, scale_bits = matrix.operand()
    return codes, np.resize(matrix.block_scales, scales.shape), scale_bits


def _nibbles_swapped(matrix):
    return dataclasses.replace(matrix, codes=matrix.codes << 4 | matrix.codes >> 4).operand()


def _last_scale_doubled(matrix):
    block_scales = matrix.block_scales.copy()
    block_scales[-1, -1] += 8
    return dataclasses.replace(matrix, block_scales=block_scales).operand()


def _padded_with_nan(matrix):
    return matrix.operand(padding=0x7F)


@pytest.mark.parametrize("side", [0, 1], ids=["x", "w"])
@pytest.mark.parametrize("spoil", [_unswizzled, _nibbles_swapped, _last_scale_doubled, _padded_with_nan])
def test_negative_controls_fail_the_comparison(rng, side, spoil):
    matrices = random_matrix(rng, 130, 96, exact=True), random_matrix(rng, 160, 96, exact=True)
    operands = [matrix.operand() for matrix in matrices]
    expected = matrices[0].dense() @ matrices[1].dense().T
    assert_equal(gemm(*operands, None, "bfloat16", 0), expected)
    operands[side] = spoil(matrices[side])
    y = gemm(*operands, None, "bfloat16", 0)
    with pytest.raises(AssertionError):
        assert_equal(y, expected)


@pytest.mark.parametrize("shape", [(1, 2), (33, 3), (130, 5), (256, 8), (300, 66), (1000, 260)])
def test_swizzle_kernel(rng, shape):
    scales = rng.integers(1, 0x7F, shape, np.uint8)
    expected, scales = swizzled(scales), jax.device_put(scales)
    swizzle(scales)
    litter(expected)
    np.testing.assert_array_equal(swizzle(scales), expected)


@jax.jit
def reference_rows(x, given):
    return specification.quantize(x, specification.activation_scales(x, given), "absmax")


def assert_quantizes_as_specified(x, given):
    with jax.default_device(jax.devices("cpu")[0]):
        codes, block_scales, row_scales = jax.device_get(reference_rows(x, given))
    x, given = jax.device_put((x, given))
    quantize_rows(x, given)
    litter(codes, swizzled(block_scales), row_scales)
    our_codes, our_swizzled, our_bits = jax.device_get(quantize_rows(x, given))

    np.testing.assert_array_equal(our_bits.view(np.float32), row_scales)
    specified = np.isfinite(row_scales)  # Other rows may hold any valid bytes.
    np.testing.assert_array_equal(our_codes[specified], codes[specified])
    free = swizzled(np.broadcast_to(~specified[:, None], block_scales.shape)).astype(bool)
    np.testing.assert_array_equal(our_swizzled[~free], swizzled(block_scales)[~free])
    assert our_swizzled.max() <= 0x7E
    return row_scales


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "k"), [(1, 32), (33, 96), (129, 1056), (256, 8800)])
def test_quantizer_gives_the_specifications_bytes(rng, dtype, m, k):
    x = (rng.standard_t(3, (m, k)) * 10 ** rng.uniform(-3, 1, (m, 1))).astype(jnp.dtype(dtype))
    for given in (None, np.float32(3e-3)):
        assert np.isfinite(assert_quantizes_as_specified(x, given)).all()


def test_quantizer_at_the_edges(rng):
    x = rng.normal(size=(10, 4224)).astype(np.float32)
    x[0] = 0
    x[1] *= 1e37
    x[2] *= 1e-30
    x[3] *= 1e-37
    x[4] = np.resize([6, 0.25, -0.75, 1.25, -1.75, 2.5, -3.5, 5, -0.0, -0.1, 0, 0, 0, 0, 0, 0], 4224) * 448
    x[5, 0], x[6, 4223], x[7, 2000] = np.nan, np.inf, -np.inf
    for given in (None, np.float32(1), np.float32(1e-4)):
        assert np.flatnonzero(np.isnan(assert_quantizes_as_specified(x, given))).tolist() == [5, 6, 7]

    given = np.float32([1e-3, 0, -1, np.inf, np.nan, 1e-40, 1e-3, 2e-3, 1e30, 1e-30])
    row_scales = assert_quantizes_as_specified(rng.normal(size=x.shape).astype(np.float32), given)
    assert np.flatnonzero(np.isnan(row_scales)).tolist() == [1, 2, 3, 4, 5]


def linear(x, w):
    weight = w.codes, sm120.swizzle(w.block_scales), w.row_scales.view(np.uint32)
    return gemm(sm120.quantize_rows(x, None), weight, None, x.dtype, 0)


def test_a_non_finite_row_spoils_itself_alone(rng):
    call = jax.jit(functools.partial(linear, w=random_matrix(rng, 136, 96)))
    x = rng.normal(size=(140, 96)).astype(jnp.bfloat16)
    expected = np.array(call(x), np.float32)
    assert np.isfinite(expected).all()
    x[3, 95], x[139, 0] = np.nan, np.inf
    expected[[3, 139]] = np.nan
    np.testing.assert_array_equal(np.asarray(call(x), np.float32), expected)


def test_a_chain_gives_equal_bits_with_and_without_cuda_graphs(rng):
    w = random_matrix(rng, 160, 160)
    w = dataclasses.replace(w, row_scales=(w.row_scales / np.linalg.norm(w.dense(), axis=1)).astype("f4"))
    inputs = [jax.device_put(rng.normal(size=(130, 160)).astype(jnp.bfloat16)) for _ in range(2)]
    chain = jax.jit(lambda x: functools.reduce(linear, [w] * 100, x)).lower(inputs[0])
    plain = chain.compile({"xla_gpu_enable_command_buffer": ""})
    expected = [np.asarray(plain(x), np.float32) for x in inputs]
    assert all(np.isfinite(y).all() and y.any() for y in expected)
    with ThreadPoolExecutor(2) as pool:
        for program in (plain, chain.compile()):
            results = [np.asarray(y, np.float32) for y in pool.map(program, inputs * 4)]
            np.testing.assert_array_equal(results, expected * 4)


@pytest.mark.parametrize(("m", "n"), [(128 * 66_000, 8), (66_000, 32_768)], ids=["rows", "elements"])
def test_past_65535_tiles_and_2_to_the_31_results(rng, m, n):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 8e9:
        pytest.skip("needs 8 GB of GPU memory")
    rows, w = rng.normal(size=(100, 32)).astype(jnp.bfloat16), random_matrix(rng, n, 32)
    call = jax.jit(functools.partial(linear, w=w))
    last_rows = jax.jit(lambda rows: call(jnp.tile(rows, (m // 100, 1)))[-100:])
    assert_equal(last_rows(rows), np.asarray(call(rows), np.float64))


@pytest.mark.parametrize(
    ("n", "k", "change", "message"),
    [
        (8, 48, {}, "K to be a multiple of 32"),
        (12, 32, {}, "N to be a multiple of 8"),
        (8, 32, {"out_dtype": "int32"}, "the result is"),
        (8, 32, {"bias": np.zeros(9, np.float32)}, "bias is"),
        (8, 32, {"tile_m": 64}, "no tile of 64 rows"),
        (8, 32, {"tile_m": 256, "out_dtype": "float32"}, "no tile of 256 rows"),
        (
            8,
            32,
            {"x": (np.zeros((4, 16), "u1"), np.zeros((4, 2), "u1"), np.zeros(4, "u4"))},
            "swizzled_scales",
        ),
    ],
)
def test_the_gemm_handler_refuses_bad_buffers(rng, n, k, change, message):
    x, w = random_matrix(rng, 4, k).operand(), random_matrix(rng, n, k).operand()
    arguments = {"x": x, "w": w, "bias": None, "out_dtype": "bfloat16", "tile_m": 0} | change
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        gemm(*arguments.values()).block_until_ready()


def test_the_quantizer_handler_refuses_bad_buffers():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="input_scale is"):
        jax.block_until_ready(quantize_rows(np.ones((4, 32), np.float32), np.ones(3, np.float32)))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="x is"):
        jax.block_until_ready(quantize_rows(np.ones((4, 32), np.int32), None))
