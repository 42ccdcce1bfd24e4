"""The numerics contract for every tile and split of the tensor-core kernels, each forced."""

import jax
import numpy as np
import oracle
import pytest
from forcing import each_dtype, require
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits
from tilings import NO_TAIL, SHAPES, planned, run_all, with_every_tail, with_few_clusters

from jax_nvfp4._backends.common import extension

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("kernel", ["mma", "wgmma"])


def assert_all_close(tilings, results, expected, dtype):
    """Each is one rounding from float64, element by element, so that no stray element hides in an average."""
    slack = (1e-4 if dtype == F32 else 1e-5) * np.abs(expected).max()
    allowed = float(jax.numpy.finfo(results[0].dtype).eps) / 2 * np.abs(expected) + slack
    for tiling, y in zip(tilings, results, strict=True):
        assert (np.abs(f64(y) - expected) <= allowed).all(), tiling
        assert error(y, expected) <= TOLERANCE[dtype], tiling


@each_dtype
@pytest.mark.parametrize(
    ("kernel", "shape"), [(kernel, shape) for kernel in SHAPES for shape in SHAPES[kernel]], ids=str
)
def test_dense(kernel, shape, dtype):
    m, k, n = shape
    x, w, bias = normal(m, k, dtype=dtype), random_weight(k, n), normal(n, dtype=dtype)
    tilings = planned(kernel, x, w)
    tilings += with_few_clusters(kernel, tilings)
    results = run_all(kernel, tilings, x, w, dtype, bias)
    assert_all_close(tilings, results, f64(x) @ dense(w) + f64(bias), dtype)


@pytest.mark.parametrize(("m", "k", "n", "dtype"), [(45, 2304, 2900, BF16), (90, 2112, 731, F32)], ids=str)
def test_tails(m, k, n, dtype):
    """With so few blocks, whole tiles come before the tail."""
    x, w, bias = normal(m, k, dtype=dtype), random_weight(k, n), normal(n, dtype=dtype)
    tilings = with_every_tail(planned("wgmma", x, w), clusters=17)
    results = run_all("wgmma", tilings, x, w, dtype, bias)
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
    tilings = planned(kernel, x, w, sizes)
    tilings += with_few_clusters(kernel, tilings)
    results = run_all(kernel, tilings, x, w, dtype, sizes=sizes)
    assert_all_close(tilings, results, oracle.ragged_dot(x, dense(w), sizes), dtype)


@each_kernel
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("groups", "m", "k", "n"), [(700, 1, 64, 24), (5, 37, 576, 137)])
def test_stacked(kernel, dtype, groups, m, k, n):
    x, w, bias = (
        normal(groups * m, k, dtype=dtype),
        random_weight(groups, k, n),
        normal(groups, n, dtype=dtype),
    )
    tilings = planned(kernel, x, w)
    tilings += with_few_clusters(kernel, tilings)
    expected = f64(x).reshape(groups, m, k) @ dense(w) + f64(bias)[:, None]
    assert_all_close(tilings, run_all(kernel, tilings, x, w, dtype, bias), expected.reshape(-1, n), dtype)


def test_a_tail_reuses_its_scratch_memory():
    xs, w = normal(20, 100, 4096, dtype=BF16), random_weight(4096, 2000)
    tiling = next(tiling for tiling in planned("wgmma", xs[0], w) if tiling["tail_shared"])
    ys = jax.lax.map(lambda x: run_all("wgmma", [tiling], x, w, F32)[0], xs)
    assert_all_close([tiling], [ys], f64(xs) @ dense(w), BF16)


@each_kernel
def test_every_tiling_repeats_bit_for_bit(kernel):
    x, w = normal(30, 4096, dtype=BF16), random_weight(4096, 1024)
    tilings = planned(kernel, x, w)
    results = run_all(kernel, tilings * 3, x, w, F32)
    for i, y in enumerate(results):
        assert same_bits(y, results[i % len(tilings)]), tilings[i % len(tilings)]


VALID = {
    "gemv": {"tile_m": 4},
    "mma": {"tile_m": 8, "warps": 8, "k_warps": 8, "pass_tiles": 1, "split_k": 1, "clusters": 1, "terms": 0},
    "wgmma": {"tile_m": 16, "tile_n": 128, "split_k": 1, "clusters": 1} | NO_TAIL,
}


@pytest.mark.parametrize(
    ("kernel", "change", "cause"),
    [
        ("gemv", {"tile_m": 3}, "that tile_m"),
        ("mma", {"tile_m": 3}, "that tile_m"),
        ("mma", {"tile_m": 32, "warps": 16, "k_warps": 16}, "warps"),
        ("mma", {"tile_m": 1, "terms": 1}, "too many rows"),
        ("mma", {"clusters": 99}, "every cluster"),
        ("mma", {"split_k": 2}, "one pass"),
        ("mma", {"tile_m": 32, "pass_tiles": 16}, "shared memory"),
        ("wgmma", {"tile_m": 24}, "no kernel"),
        ("wgmma", {"split_k": 3}, "a chunk for each warpgroup"),
        ("wgmma", {"tile_n": 64, "split_k": 2}, "a chunk for each warpgroup"),
        ("wgmma", {"tile_n": 64}, "needs split-K"),
        ("wgmma", {"split_k": 2, "clusters": 5}, "a cluster for each tile"),
        ("wgmma", {"tail_own": 2, "tail_shared": 1, "tail_split": 2}, "must fit in a tile"),
        ("wgmma", {"tail_shared": 1, "tail_split": 3}, "with a chunk for each"),
        ("wgmma", {"tail_own": 1, "split_k": 2}, "no clusters"),
        ("wgmma", {"tail_shared": 1, "tail_split": 2, "clusters": 999}, "run at once"),
    ],
)
def test_a_handler_refuses_a_tiling_that_cannot_run(kernel, change, cause):
    require(kernel)
    x, w = normal(4, 512, dtype=BF16), random_weight(512, 64)
    with pytest.raises(Exception, match=f"{kernel} cannot run this call: .*{cause}"):
        jax.block_until_ready(run_all(kernel, [VALID[kernel] | change], x, w, BF16))


@pytest.mark.parametrize(
    ("optional", "tiling", "cause"),
    [({}, {}, "the tiling lacks tile_m"), ({"gain": normal(64)}, VALID["gemv"], "does not take")],
)
def test_a_handler_ignores_nothing(optional, tiling, cause):
    x, w = normal(4, 512), random_weight(512, 64)
    result, operands = jax.ShapeDtypeStruct((4, 64), F32), [x, *jax.tree.leaves(w)]
    with pytest.raises(Exception, match=cause):
        jax.block_until_ready(extension.custom_call("gemv", result, operands, optional, tiling))


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("outlier", [2.0**-100, 2.0**20, 2.0**33, 2.0**100])
def test_values_far_below_an_outlier_count_in_full(m, outlier):
    x, w = normal(m, 1024, dtype=BF16), random_weight(1024, 64)
    x[0, 300], x[-1, 700] = outlier, -outlier
    w.codes[:, [150, 350]] = 0
    tilings = planned("mma", x, w)
    results = run_all("mma", tilings, x, w, F32)
    assert_all_close(tilings, results, f64(x) @ dense(w), BF16)


@each_dtype
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_of_two_rows_is_not_finite(dtype, value):
    x, w = normal(2, 1024, dtype=dtype), random_weight(1024, 64)
    x[0, 300] = value
    tilings = planned("mma", x, w)
    results = run_all("mma", tilings, x, w, dtype)
    assert not any(np.isfinite(f64(y[0])).any() for y in results)
    assert_all_close(tilings, [y[1] for y in results], f64(x[1]) @ dense(w), dtype)


@each_dtype
def test_the_cuda_core_kernel_gives_the_same_bits_in_every_tiling(dtype):
    x, w = normal(11, 1042, dtype=dtype), random_weight(1042, 211)
    results = run_all("gemv", [{"tile_m": tile_m} for tile_m in (1, 2, 4, 8)], x, w, F32)
    assert error(results[0], f64(x) @ dense(w)) <= TOLERANCE[F32]
    assert all(same_bits(y, results[0]) for y in results[1:])
