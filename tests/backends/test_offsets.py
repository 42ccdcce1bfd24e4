"""Every handler takes every operand and result at any byte offset."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from forcing import each_dtype, require
from jax import lax
from offsets import run_at_offsets
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits
from sm120_support import random_matrix
from tilings import planned, run_all

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends import cuda, sm120

pytestmark = pytest.mark.gpu


def assert_all_equal(results):
    """Every case gives the bits of the first, which is aligned."""
    aligned, *_ = results.values()
    for offsets, result in results.items():
        assert jax.tree.all(jax.tree.map(same_bits, result, aligned)), offsets
    return aligned


@each_dtype
@pytest.mark.parametrize(("kernel", "m"), [("gemv", 3), ("mma", 1), ("mma", 13), ("mma", 40), ("wgmma", 40)])
def test_matmul(kernel, m, dtype):
    require(kernel)
    x, w, bias = normal(m, 1280, dtype=dtype), random_weight(1280, 128), normal(128, dtype=dtype)
    results = run_at_offsets(functools.partial(nvfp4.matmul, implementation=kernel), (x, w, bias))
    for offsets, y in results.items():
        assert error(y, f64(x) @ dense(w) + f64(bias)) <= TOLERANCE[dtype], offsets
    if kernel != "wgmma":  # Which hands what it cannot address to mma.
        assert_all_equal(results)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_ragged_dot(kernel, dtype):
    require(kernel)
    x, w = normal(96, 256, dtype=dtype), random_weight(64, 256, 32)
    sizes = np.random.default_rng(0).multinomial(90, np.full(64, 1 / 64)).astype(np.int32)
    results = run_at_offsets(functools.partial(nvfp4.ragged_dot, implementation=kernel), (x, w, sizes))
    for offsets, y in results.items():
        assert error(y, oracle.ragged_dot(x, dense(w), sizes)) <= TOLERANCE[dtype], offsets
        assert not f64(y[90:]).any(), offsets


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_the_codec(axis, dtype):
    a, scale = normal(1, 64, 64, dtype=dtype), np.full((1, 64), 2e-3, F32)
    a.swapaxes(axis, -1)[0, 5, 7] = np.inf
    codes, block_scales, row_scales = assert_all_equal(
        run_at_offsets(lambda a, scale: cuda.CODEC.quantize(a, scale, axis, "absmax"), (a, scale))
    )
    assert np.flatnonzero(np.isnan(row_scales)).tolist() == [5]
    finite = np.delete(a.swapaxes(axis, -1), 5, 1)
    for ours, expected in zip((codes, block_scales), oracle.absmax(finite, scale[:, 1:]), strict=True):
        np.testing.assert_array_equal(np.delete(ours, 5, 1), expected)

    w = random_weight(1, 64, 64) if axis == -2 else random_weight(1, 64, 64).T
    back = assert_all_equal(run_at_offsets(lambda w: cuda.CODEC.dequantize(w, dtype), (w,)))
    assert error(back, dense(w)) <= TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_sm120(dtype):
    require("sm120")
    rng = np.random.default_rng(0)
    x, w = random_matrix(rng, 64, 96, exact=True), random_matrix(rng, 128, 96, exact=True)
    bias = (rng.integers(-127, 128, 128) / 8).astype(dtype)
    tiling = {"tile_m": 128, "band": 1, "blocks": 8}
    results = run_at_offsets(
        lambda x, w, bias: sm120.gemm(x, w, {"bias": bias}, dtype, tiling), (x.operand(), w.operand(), bias)
    )
    assert same_bits(assert_all_equal(results), (x.dense() @ w.dense().T + f64(bias)).astype(dtype))
    assert_all_equal(
        run_at_offsets(sm120.quantize_rows, (normal(64, 96, dtype=dtype), np.full(64, 2e-3, F32)))
    )
    assert_all_equal(run_at_offsets(sm120.swizzle, (rng.integers(0, 0x7F, (64, 8), np.uint8),)))


@pytest.mark.parametrize("m", [1, 200])
def test_slices_as_users_write_them(m):
    x, w, b = normal(m, 769, dtype=BF16), random_weight(768, 256), normal(138, dtype=BF16)
    experts, sizes = random_weight(64, 768, 32), np.int32([9, m, *[0] * 63])
    a, out = normal(1, 257, dtype=BF16), np.zeros(m * 256 + 1, BF16)

    @jax.jit
    def run(x, w, b, experts, sizes, a, out):
        whole = jnp.sin(x[:, 1:])
        return (
            nvfp4.matmul(x[:, 1:], w),
            nvfp4.matmul(whole, w.T[1:129].T, jnp.split(b, [10])[1]),
            nvfp4.ragged_dot(whole, experts, sizes[1:]),
            lax.dynamic_update_slice(out, nvfp4.matmul(whole, w).ravel(), [1]),
            nvfp4.quantize(a[:, 1:], axis=-1, scale=2e-3),
            whole,
        )

    *products, quantized, whole = jax.device_get(run(x, w, b, experts, sizes, a, out))
    expected = [
        f64(x[:, 1:]) @ dense(w),
        f64(whole) @ dense(w)[:, 1:129] + f64(b[10:]),
        f64(whole) @ dense(experts)[0],
        np.append(0, f64(whole) @ dense(w)),
    ]
    assert max(map(error, products, expected)) <= TOLERANCE[BF16]
    assert same_bits(quantized.codes, nvfp4.quantize(a[:, 1:].copy(), axis=-1, scale=2e-3).codes)


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
@pytest.mark.parametrize("split_k", [1, 2, 3, 8])
@pytest.mark.parametrize("first", [0, 4], ids=["aligned-first", "unaligned-first"])
def test_a_loop_whose_offsets_are_aligned_only_now_and_then(kernel, split_k, first):
    """The handler then launches another kernel from one step to the next, as an update of one CUDA graph."""
    (m, k), steps = (24, 2048), 4
    flat, w = normal(m * k + 32, dtype=BF16), random_weight(k, 128)
    rows = [flat[first + 4 * i :][: m * k].reshape(m, k) for i in range(steps)]
    fitting = [tiling for tiling in planned(kernel, rows[0], w) if tiling["split_k"] <= split_k]
    tiling = max(fitting, key=lambda tiling: tiling["split_k"])

    def loop(flat, w):
        def step(i, _):
            x = lax.dynamic_slice(flat, [first + 4 * i], [m * k]).reshape(m, k)
            return i + 1, 2 * run_all(kernel, [tiling], x, w, F32)[0]

        return lax.scan(step, 0, length=steps)[1]

    program = jax.jit(loop).lower(flat, w).compile({"xla_gpu_graph_min_graph_size": 1})
    for _ in range(2):
        assert error(program(flat, w), 2 * f64(rows) @ dense(w)) < 1e-5
