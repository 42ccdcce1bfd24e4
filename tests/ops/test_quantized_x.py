"""A 4-bit `x` means the same on every implementation and at every M."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import each_4_bit_matmul, each_dtype, require
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4

K, N = 192, 136


def uneven_rows(m, dtype):
    """Rows whose sizes differ so much that a shared scale would lose the small ones."""
    return (normal(m, K) * 10.0 ** (np.arange(m) % 5 - 3)[:, None]).astype(dtype)


@each_4_bit_matmul
@each_dtype
def test_each_row_gets_its_own_scale(matmul, dtype):
    for m, _, _ in matmul.must_take([(5, K, N), (130, K, N)]):
        x, w = uneven_rows(m, dtype), random_weight(K, N)
        y, expected = matmul(x, w, preferred_element_type=F32), matmul.expected(x, w)
        assert max(map(error, np.asarray(y), expected)) < 1e-5
        assert error(y, f64(x) @ dense(w)) > 0.03


@each_4_bit_matmul
def test_a_given_scale_and_a_bias(matmul):
    x, w, bias = normal(2, 3, K, dtype=BF16), random_weight(K, N), normal(N, dtype=BF16)
    run = jax.jit(matmul)
    for scale in 1e-3, 3e-4, 0.05:  # The second saturates.
        assert error(run(x, w, bias, scale), matmul.expected(x, w, bias, scale)) <= TOLERANCE[BF16]
    for unusable in 0.0, -1.0, np.inf, np.nan:
        assert np.isnan(f64(run(x, w, bias, unusable))).all()


@each_4_bit_matmul
@pytest.mark.parametrize("input_scale", [None, 2e-3])
def test_zero_and_non_finite_rows_stay_to_themselves(matmul, input_scale):
    x, w = normal(6, K, dtype=BF16), random_weight(K, N)
    clean = np.asarray(matmul(x, w, input_scale=input_scale))
    x = x.copy()
    x[0], x[1, 3], x[2, K - 1] = 0, np.nan, -np.inf
    y = np.asarray(matmul(x, w, input_scale=input_scale))
    assert not f64(y[0]).any()
    assert np.isnan(f64(y[1:3])).all()
    assert same_bits(y[3:], clean[3:])


@each_4_bit_matmul
def test_two_packed_arrays(matmul):
    require(matmul.implementation)
    x, w, bias = random_weight(2, K, 3, seed=3).T, random_weight(K, N), normal(N)
    y = nvfp4.matmul(x, w, bias, implementation=matmul.implementation)
    assert y.dtype == x.dtype
    assert error(y, dense(x) @ dense(w) + bias) <= TOLERANCE[BF16]


@each_4_bit_matmul
def test_prepacking_changes_no_bit_under_stacking_scan_and_joining(matmul):
    x, layers = normal(40, K, dtype=BF16), [random_weight(K, N, seed=seed) for seed in range(2)]

    @jax.jit
    def run(layers):
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        scanned = jax.lax.scan(lambda _, w: (None, matmul(x, w)), None, stack)[1]
        return scanned, matmul(x, stack[1]), matmul(x, nvfp4.concatenate(layers))

    assert all(map(same_bits, run([nvfp4.prepack(w) for w in layers]), run(layers)))


def test_prepacking_a_stack_is_stacking_the_prepacked():
    stack = random_weight(2, 80, 130)
    whole, mapped = nvfp4.prepack(stack), jax.vmap(nvfp4.prepack)(stack)
    assert jax.tree.structure(whole) == jax.tree.structure(mapped)
    assert same_bits(whole.swizzled_scales, mapped.swizzled_scales)
    assert same_bits(whole[1].swizzled_scales, nvfp4.prepack(stack[1]).swizzled_scales)
    assert whole.nbytes == stack.nbytes + 2 * 256 * 8
    assert whole.T[1, :64].swizzled_scales is None, "a part of the rows has another swizzle"


def test_gradients_are_straight_through():
    x, w, bias, weights = normal(5, K), random_weight(K, N), normal(N), normal(5, N, seed=2)

    def loss(x, bias, scale):
        return (nvfp4.matmul(x, w, bias, quantize_x=True, input_scale=scale) * weights).sum()

    dx, dbias, dscale = jax.jit(jax.grad(loss, (0, 1, 2)))(x, bias, 1e-3)
    assert error(dx, weights @ dense(w).T) <= TOLERANCE[F32]
    assert error(dbias, weights.sum(0)) < 1e-6
    assert dscale == 0
