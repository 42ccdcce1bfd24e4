"""The numerics contract for every tile and split of the tensor-core kernels, each forced."""

import jax
import numpy as np
import oracle
import pytest
from forcing import each_dtype, leaves
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits

from jax_nvfp4 import _dispatch, _kernels

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("kernel", ["mma", "wgmma"])


def planned(kernel, x, w):
    """Every tiling that the planner would consider."""
    gpu = _dispatch.default_gpu()
    if kernel not in gpu.kernels:
        pytest.skip(f"{gpu.name} has no {kernel}")
    groups = w.shape[0] if w.ndim == 3 else None
    product = _dispatch.Product(len(x), w.shape[-1], w.shape[-2], x.dtype, x.dtype, groups)
    return [tiling for tiling, _ in _dispatch.tilings(kernel, product, gpu)]


def with_few_clusters(kernel, tilings):
    """Tilings that give each cluster many tiles, as large problems do: several passes, or a full ring."""
    if kernel == "mma":
        return sorted({(*t[:3], min(t[3], 3), 1, 2) for t in tilings})
    return sorted({(*t[:2], 1, 2) for t in tilings if t[1] > 1})


def run_all(call, kernel, tilings, x, w, last, dtype):
    @jax.jit
    def run(x, w, last):
        return [call(kernel, tiling, x, leaves(w), last, dtype) for tiling in tilings]

    return run(x, w, last)


def assert_all_close(tilings, results, expected, dtype):
    """Each is one rounding from float64, element by element, so that no stray element hides in an average."""
    slack = (1e-4 if dtype == F32 else 1e-5) * np.abs(expected).max()
    allowed = float(jax.numpy.finfo(results[0].dtype).eps) / 2 * np.abs(expected) + slack
    for tiling, y in zip(tilings, results, strict=True):
        assert (np.abs(f64(y) - expected) <= allowed).all(), tiling
        assert error(y, expected) <= TOLERANCE[dtype], tiling


# Tails in M, N and K. K = 2304 has nine chunks, so every split is uneven.
# At 2112 and 6464, TMA cannot fetch the scales. The latter has chunks enough for every split with turns.
SHAPES = {
    "mma": [(1, 8480, 1000), (2, 4128, 211), (3, 2304, 211), (7, 96, 4500), (13, 4128, 333), (50, 1056, 520)],
    "wgmma": [(13, 2304, 200), (37, 6464, 72), (150, 2112, 333), (270, 2304, 136), (700, 64, 520)],
}


@each_dtype
@pytest.mark.parametrize(
    ("kernel", "shape"), [(kernel, shape) for kernel in SHAPES for shape in SHAPES[kernel]], ids=str
)
def test_dense(kernel, shape, dtype):
    m, k, n = shape
    x, w, bias = normal(m, k, dtype=dtype), random_weight(k, n), normal(n, dtype=dtype)
    tilings = planned(kernel, x, w)
    tilings += with_few_clusters(kernel, tilings)
    results = run_all(_kernels.tensor_core_matmul, kernel, tilings, x, w, bias, dtype)
    assert_all_close(tilings, results, f64(x) @ dense(w) + f64(bias), dtype)


@each_kernel
@each_dtype
@pytest.mark.parametrize(
    ("m", "groups", "k", "n"), [(40, 1024, 64, 24), (400, 70, 576, 137), (900, 3, 512, 200)]
)
def test_grouped(kernel, dtype, m, groups, k, n):
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m - 5, rng.dirichlet(np.full(groups, 0.5))).astype(np.int32)
    x, w = normal(m, k, dtype=dtype), random_weight(groups, k, n)
    tilings = planned(kernel, x, w)
    tilings += with_few_clusters(kernel, tilings)
    results = run_all(_kernels.tensor_core_ragged_dot, kernel, tilings, x, w, sizes, dtype)
    assert_all_close(tilings, results, oracle.ragged_dot(x, dense(w), sizes), dtype)


@each_kernel
def test_every_tiling_repeats_bit_for_bit(kernel):
    x, w = normal(30, 4096, dtype=BF16), random_weight(4096, 1024)
    tilings = planned(kernel, x, w)
    results = run_all(_kernels.tensor_core_matmul, kernel, tilings * 3, x, w, None, F32)
    for i, y in enumerate(results):
        assert same_bits(y, results[i % len(tilings)]), tilings[i % len(tilings)]


@pytest.mark.parametrize(
    ("kernel", "tiling", "cause"),
    [
        ("mma", (8, 16, 16), "number of fields"),
        ("mma", (3, 8, 8, 1, 1, 1), "tokens"),
        ("mma", (32, 16, 16, 1, 1, 1), "warps"),
        ("mma", (8, 8, 8, 1, 1, 99), "every cluster"),
        ("mma", (8, 8, 8, 1, 2, 1), "one pass"),
        ("mma", (32, 8, 8, 16, 1, 1), "shared memory"),
        ("wgmma", (24, 2, 1, 1), "no kernel"),
        ("wgmma", (16, 2, 3, 1), "a chunk for each turn"),
        ("wgmma", (16, 1, 2, 1), "a chunk for each turn"),
        ("wgmma", (16, 1, 1, 1), "needs split K"),
        ("wgmma", (16, 2, 2, 5), "a cluster for each tile"),
    ],
)
def test_a_handler_refuses_a_tiling_that_cannot_run(kernel, tiling, cause):
    x, w = normal(4, 512, dtype=BF16), random_weight(512, 64)
    planned(kernel, x, w)
    with pytest.raises(Exception, match=f"{kernel} cannot run this call: .*{cause}"):
        jax.block_until_ready(run_all(_kernels.tensor_core_matmul, kernel, [tiling], x, w, None, BF16))


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("outlier", [2.0**-100, 2.0**20, 2.0**33, 2.0**100])
def test_values_far_below_an_outlier_count_in_full(m, outlier):
    x, w = normal(m, 1024, dtype=BF16), random_weight(1024, 64)
    x[0, 300], x[-1, 700] = outlier, -outlier
    w.codes[:, [150, 350]] = 0
    tilings = planned("mma", x, w)
    results = run_all(_kernels.tensor_core_matmul, "mma", tilings, x, w, None, F32)
    assert_all_close(tilings, results, f64(x) @ dense(w), BF16)


@each_dtype
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_of_two_tokens_is_not_finite(dtype, value):
    x, w = normal(2, 1024, dtype=dtype), random_weight(1024, 64)
    x[0, 300] = value
    tilings = planned("mma", x, w)
    results = run_all(_kernels.tensor_core_matmul, "mma", tilings, x, w, None, dtype)
    assert not any(np.isfinite(f64(y[0])).any() for y in results)
    assert_all_close(tilings, [y[1] for y in results], f64(x[1]) @ dense(w), dtype)


@each_dtype
def test_the_cuda_core_kernel_gives_the_same_bits_in_every_tiling(dtype):
    x, w = normal(11, 1042, dtype=dtype), random_weight(1042, 211)
    run = jax.jit(_kernels.gemv, static_argnums=(3, 4))
    results = [run(x, leaves(w), None, F32, t) for t in _kernels.GEMV_ROW_TILES]
    assert error(results[0], f64(x) @ dense(w)) <= TOLERANCE[F32]
    assert all(same_bits(y, results[0]) for y in results[1:])
