"""Every implementation of ragged_dot against float64 and against `jax.lax.ragged_dot`."""

import functools

import jax
import numpy as np
import oracle
import pytest
from forcing import each_dtype, each_ragged_dot, require
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4

LARGEST = 2**31 - 1


def forced(implementation):
    require(implementation)
    return functools.partial(nvfp4.ragged_dot, implementation=implementation)


def group_sizes(m, groups):
    """The special cases, then seeded random ones: even, skewed, and short of M."""
    first, last, rng = np.eye(groups, dtype=int)[0], np.eye(groups, dtype=int)[-1], np.random.default_rng(m)
    yield from (0 * first, m * first, m * last, first + (m - 1) * last)
    yield from (np.full(groups, LARGEST), np.full(groups, m // 2 + 1), last - LARGEST * first)
    yield rng.integers(-m // 2, m // 2 + 1, groups)
    for rows, evenness in (m, 10), (m, 0.2), (m, 1), (m // 2, 1):
        yield rng.multinomial(rows, rng.dirichlet(np.full(groups, evenness)))


@each_ragged_dot
@each_dtype
@pytest.mark.parametrize(("m", "groups", "k", "n"), [(8, 40, 192, 33), (300, 5, 576, 136)])
def test_any_group_sizes(implementation, dtype, m, groups, k, n):
    x, w = normal(m, k, dtype=dtype), random_weight(groups, k, n)
    ragged_dot, experts = forced(implementation), dense(w)
    for sizes in group_sizes(m, groups):
        y, expected = ragged_dot(x, w, sizes.astype(np.int32)), oracle.ragged_dot(x, experts, sizes)
        assert y.dtype == dtype
        assert error(y, expected) <= TOLERANCE[dtype], sizes
        assert not f64(y)[~expected.any(1)].any(), sizes


@each_ragged_dot
@each_dtype
def test_values_and_gradients_are_those_of_lax(implementation, dtype):
    x, w, cotangent = (
        normal(50, 128, dtype=dtype),
        random_weight(4, 128, 40),
        normal(50, 40, dtype=dtype, seed=2),
    )
    ragged_dot = forced(implementation)

    @jax.jit(static_argnums=0)
    def run(function, x, w, sizes, cotangent):
        y, pullback = jax.vjp(lambda x: function(x, w, sizes), x)
        return y, *pullback(cotangent)

    for sizes in np.array([[3, 0, 40, 7], [0, 20, 1, 9], [0, 0, 0, 50]], np.int32):
        in_float32 = x.astype(F32), dense(w).astype(F32), sizes, cotangent.astype(F32)
        expected = run(jax.lax.ragged_dot, *jax.device_put(in_float32, jax.devices("cpu")[0]))
        assert max(map(error, run(ragged_dot, x, w, sizes, cotangent), expected)) <= TOLERANCE[dtype]


@each_ragged_dot
def test_nothing_leaks_from_other_rows_or_from_idle_experts(implementation):
    x, w, sizes = normal(20, 128, dtype=BF16), random_weight(3, 128, 40), np.array([5, 0, 12], np.int32)
    ragged_dot = forced(implementation)
    clean = np.asarray(ragged_dot(x, w, sizes))
    x, w = x.copy(), jax.tree.map(np.copy, w)
    x[4, 0], x[18], w.scale_bits[1] = np.nan, np.nan, np.float32(np.nan).view(np.uint32)
    y = np.asarray(ragged_dot(x, w, sizes))
    assert np.isnan(f64(y[4])).all()
    assert same_bits(np.delete(y, 4, 0), np.delete(clean, 4, 0))


@each_ragged_dot
def test_mapping_and_a_wider_result(implementation):
    x, w, sizes = normal(2, 9, 64, dtype=BF16), random_weight(2, 3, 64, 8), np.array([[2, 3, 4], [8, 0, 0]])
    ragged_dot = functools.partial(forced(implementation), preferred_element_type=F32)
    for axes in (0, None, None), (0, 0, 0), (None, None, 0):
        arguments = [a if axis == 0 else a[0] for a, axis in zip((x, w, sizes), axes, strict=True)]
        y = jax.vmap(ragged_dot, axes)(*arguments)
        i, j, k = (int(axis == 0) for axis in axes)
        assert error(y[1], oracle.ragged_dot(x[i], dense(w[j]), sizes[k])) < 1e-5


@pytest.mark.parametrize(
    ("m", "groups", "k", "n"), [(0, 2, 32, 8), (3, 0, 32, 8), (3, 2, 0, 8), (3, 2, 32, 0)]
)
def test_empty_shapes(m, groups, k, n):
    y = nvfp4.ragged_dot(normal(m, k), random_weight(groups, k, n), np.ones(groups, np.int32))
    assert same_bits(y, np.zeros((m, n), F32))


@pytest.mark.parametrize(
    "sizes", [np.array([1, 2**32 + 1]), np.array([1, 2**31], np.uint32), np.array([1, 200], np.uint8)]
)
def test_sizes_of_any_integer_type_never_wrap(sizes):
    x, w = normal(4, 22), random_weight(2, 22, 3)
    assert error(nvfp4.ragged_dot(x, w, sizes), oracle.ragged_dot(x, dense(w), [1, 3])) <= TOLERANCE[F32]
