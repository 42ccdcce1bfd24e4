"""Every implementation of matmul against float64, on the inputs that have exposed faults elsewhere."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import MATMULS, Forced, each_dtype, each_matmul, must_run_here
from oracle import BF16, F16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits, weight

import jax_nvfp4 as nvfp4

# (M, K, N). The second half suits the kernels that need K and N aligned, and still ends inside their tiles.
TAILS = [(1, 16, 1), (3, 48, 33), (8, 80, 211), (9, 528, 33), (33, 576, 211), (2, 1040, 211), (5, 22, 7)]
TAILS += [(1, 576, 1), (7, 96, 40), (17, 960, 33), (64, 576, 216), (65, 1088, 136), (257, 128, 264)]


def check_shapes(matmul, shapes, dtype, bias_dtype):
    cases = [
        (normal(m, k, dtype=dtype), random_weight(k, n), normal(n, dtype=bias_dtype) if i % 2 else None)
        for i, (m, k, n) in enumerate(shapes)
    ]
    results = jax.jit(lambda cases: [matmul(*case) for case in cases])(cases)
    for shape, case, y in zip(shapes, cases, results, strict=True):
        assert y.dtype == dtype
        # Too few elements have no average error, only the worst of one rounding.
        allowed = TOLERANCE[dtype] * (1 if y.size > 32 else 1.5)
        assert error(y, matmul.expected(*case)) <= allowed, shape


@each_matmul
@each_dtype
def test_tails(matmul, dtype):
    check_shapes(matmul, matmul.must_take(TAILS), dtype, dtype)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("quantize_x", [False, True])
def test_both_sides_of_each_dispatch_threshold(dtype, quantize_x):
    k, n = 1024, 520
    rows = [*range(1, 70), *(m + step for m in (96, 128, 192, 256, 512, 1024, 2048) for step in (0, 1))]
    x = [jax.ShapeDtypeStruct((m, k), dtype) for m in rows]
    chosen = [nvfp4.explain(one, (k, n), quantize_x=quantize_x).implementation for one in x]
    changes = [i for i in range(1, len(rows)) if chosen[i] != chosen[i - 1]]
    sides = sorted({rows[0], rows[-1], *(rows[i - side] for i in changes for side in (0, 1))})
    check_shapes(Forced(None, quantize_x), [(m, k, n) for m in sides], dtype, F32)


@each_matmul
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "result"), [(BF16, F32, F32), (F16, BF16, F32), (F32, F16, BF16)]
)
def test_mixed_dtypes(matmul, dtype, bias_dtype, result):
    x, w, bias = normal(2, 3, 256, dtype=dtype), random_weight(256, 40), normal(40, dtype=bias_dtype)
    y = matmul(x, w, bias, preferred_element_type=result)
    assert y.dtype == result
    # 16-bit products are exact, so a float32 result has only the error of float32 sums.
    assert error(y, matmul.expected(x, w, bias)) <= (1e-5 if result == F32 else TOLERANCE[result])


def columns_by_one_hot(matmul, w, dtype):
    """Multiplies by the identity, and compares bit for bit."""
    identity = np.eye(w.shape[0], dtype=dtype)
    y = matmul(identity, w, input_scale=1.0)
    np.testing.assert_array_equal(f64(y), f64(matmul.expected(identity, w, input_scale=1.0).astype(dtype)))


@each_matmul
@each_dtype
def test_every_code_under_every_scale(matmul, dtype):
    n, k = 128, 64
    codes = np.tile(np.arange(0, 16, 2) | (np.arange(1, 16, 2) << 4), (n, k // 16))
    block_scales = (np.arange(n)[:, None] + 31 * np.arange(k // 16)) % 127
    columns_by_one_hot(matmul, weight(codes, block_scales, 1), dtype)


@each_matmul
@each_dtype
def test_one_hot_rows_pick_their_columns(matmul, dtype):
    w = random_weight(576, 72)
    columns_by_one_hot(matmul, weight(w.codes, w.block_scales, 2.0 ** -(np.arange(72) % 5)), dtype)


@each_matmul
def test_the_low_nibble_comes_first(matmul):
    w = weight(np.full((8, 32), 0x21), np.full((8, 4), 0x38), 1)
    y = matmul(6 * np.eye(2, 64, dtype=BF16), w, input_scale=1.0)
    np.testing.assert_array_equal(f64(y) / 6, [[0.5] * 8, [1.0] * 8])


@each_matmul
@pytest.mark.parametrize(("k", "bias"), [(64, None), (64, 3), (8192, 8)], ids=["plain", "bias", "split-k"])
def test_float16_is_scaled_before_it_is_narrowed(matmul, k, bias):
    w = weight(np.full((8, k // 2), 0x77), np.full((8, k // 16), 0x7E), 1 / 2688)
    y = matmul(np.ones((2, k), F16), w, bias and np.full(8, bias, F16))
    np.testing.assert_array_equal(y, np.full((2, 8), k + (bias or 0), F16))


@each_matmul
@pytest.mark.parametrize(("x_size", "scale"), [(1e3, 1e-11), (1e-3, 1e2)], ids=["small", "large"])
def test_float16_takes_weights_outside_its_range(matmul, x_size, scale):
    x, w = (x_size * normal(8, 128)).astype(F16), random_weight(128, 40)
    w = weight(w.codes, w.block_scales, scale * (30 if scale < 1 else 1))
    assert error(matmul(x, w), matmul.expected(x, w)) <= TOLERANCE[F16]


@each_matmul
@each_dtype
def test_rows_do_not_leak(matmul, dtype):
    for m, k, n in matmul.must_take([(5, 576, 40), (70, 576, 40)]):
        x, w = normal(m, k, dtype=dtype), random_weight(k, n)
        clean = np.asarray(matmul(x, w))
        x = x.copy()
        x[1, 7], x[m - 1, k - 1] = np.nan, np.inf
        spoilt = np.asarray(matmul(x, w))
        assert not np.isfinite(f64(spoilt[[1, m - 1]])).any()
        assert same_bits(np.delete(spoilt, [1, m - 1], 0), np.delete(clean, [1, m - 1], 0))


@each_matmul
def test_zeros_give_zeros_and_a_weight_that_was_not_finite_gives_nan(matmul):
    x, kernel = normal(3, 64, dtype=BF16), normal(64, 8)
    assert not f64(matmul(np.zeros_like(x), nvfp4.quantize(kernel, per_row=True))).any()
    kernel[:, 0], kernel[5, 1], kernel[6, 2] = 0, np.nan, np.inf
    y = f64(matmul(x, nvfp4.quantize(kernel, per_row=True)))
    assert not y[:, 0].any()
    assert np.isnan(y[:, 1:3]).all()
    assert np.isfinite(y[:, 3:]).all()


@each_matmul
@pytest.mark.parametrize(("m", "k", "n"), [(0, 64, 8), (3, 64, 0), (3, 0, 8)])
def test_empty_shapes(matmul, m, k, n):
    bias = normal(n, dtype=BF16)
    y = matmul(normal(m, k, dtype=BF16), random_weight(k, n), bias)
    assert same_bits(y, np.broadcast_to(bias + BF16.type(0), (m, n)))


@each_matmul
def test_weights_keep_their_scales_when_joined(matmul):
    x = normal(4, 64, dtype=BF16)
    parts = [nvfp4.quantize(size * normal(64, 16, seed=size)) for size in (1, 10)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    joined = jnp.split(matmul(x, nvfp4.concatenate(parts)), 2, axis=1)
    mapped = jax.vmap(lambda w: matmul(x, w))(stacked)
    for i, part in enumerate(parts):
        for y in joined[i], mapped[i], matmul(x, stacked[i]):
            assert error(y, matmul.expected(x, part)) <= TOLERANCE[BF16]


@each_matmul
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_stack_of_weights(matmul, dtype):
    shapes = [(32, 1, 128, 40), (3, 5, 576, 136), (2, 70, 192, 8), (1100, 1, 64, 8), (3, 3, 22, 7)]
    for count, m, k, n in (shape for shape in shapes if matmul.must_take([shape[1:]])):
        if count > 1024 and matmul.implementation not in ("gemv", "mma"):
            continue
        x, w, bias = (
            normal(count, m, k, dtype=dtype),
            random_weight(count, k, n),
            normal(count, n, dtype=dtype),
        )
        y = jax.jit(jax.vmap(matmul))(x, w, bias)
        assert error(y, matmul.expected(x, w, bias[:, None])) <= TOLERANCE[dtype], (count, m, k, n)


@each_matmul
def test_stale_memory_changes_nothing(matmul):
    for m, k, n in matmul.must_take([(1, 2112, 40), (33, 2112, 40), (129, 2112, 40), (33, 96, 40)]):
        x, w = normal(m, k, dtype=BF16), random_weight(k, n)
        first = np.asarray(matmul(x, w))
        for byte in 0x7F, 0xFF:
            # Freed at once, these are the blocks that the allocator hands out next.
            jax.block_until_ready(
                [jnp.full(2**size, byte, jnp.uint8) for size in (10, 16, 22) for _ in range(8)]
            )
            assert same_bits(matmul(x, w), first)
        assert error(first, matmul.expected(x, w)) <= TOLERANCE[BF16]


@each_matmul
def test_a_chain_of_kernels_repeats_bit_for_bit(matmul):
    on_gpu = jax.default_backend() == "gpu"

    def step(state, _):
        x, kernel = state
        y = jnp.sin(matmul(x, nvfp4.quantize(kernel, method="absmax")))
        return (y, kernel + y[:1] / 64), None

    def chain(x, kernel):
        return jax.lax.scan(step, (x, kernel), length=100, unroll=10 if on_gpu else 1)[0][0]

    arguments = normal(8, 128, dtype=BF16), normal(128, 128, dtype=BF16)
    with_and_without_graphs = [{"xla_gpu_graph_min_graph_size": 1}, {"xla_gpu_enable_command_buffer": ""}]
    lowered = jax.jit(chain).lower(*arguments)
    programs = [lowered.compile(options) for options in (with_and_without_graphs if on_gpu else [None])]
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda program: np.asarray(program(*arguments)), programs * 6))
    assert np.isfinite(f64(results[0])).all()
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.gpu
def test_sizes_past_the_limits_of_grids_and_32_bit_indices():
    """One test for all, so that parallel runs hold these gigabytes once."""
    if jax.devices()[0].memory_stats()["bytes_limit"] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")

    @jax.jit(static_argnums=1)
    def ending_with(rows, count):
        return jax.tree.map(lambda a: jnp.pad(a, [(count - len(a), 0)] + [(0, 0)] * (a.ndim - 1)), rows)

    many_rows, many_columns = (2**24 + 9, 64, 8), (2, 64, 2**24 + 8)
    large_result, large_weight = (2**16 + 9, 64, 2**15), (2, 8192, 2**18 + 8)
    for m, k, n in many_rows, many_columns, large_result, large_weight:
        x_end, w_end = normal(min(m, 9), k, dtype=BF16), random_weight(k, 8)
        x, w = ending_with(x_end, m), ending_with(w_end, n)
        for matmul in MATMULS[1:]:
            if must_run_here(matmul.implementation):
                corner = matmul(x, w)[-len(x_end) :, -8:]
                assert error(corner, matmul.expected(x_end, w_end)) <= TOLERANCE[BF16], (matmul, m, k, n)

    rows = nvfp4.dequantize(w.T)
    assert error(rows[-8:], dense(w_end.T)) <= TOLERANCE[BF16]
    again, expected = (nvfp4.quantize(a, axis=-1, method="absmax", scale=1e-3) for a in (rows, rows[-8:]))
    np.testing.assert_array_equal(dense(again[-8:]), dense(expected))
