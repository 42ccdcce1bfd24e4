"""Seeded searches over shapes, dtypes, values and compositions of transformations, on the default device."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import oracle
from forcing import Forced
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from oracle import BF16, F16, F32, dense, f64, normal, random_weight

import jax_nvfp4 as nvfp4

dtypes = st.sampled_from(oracle.DTYPES)
lengths = st.one_of(st.integers(0, 40).map(lambda half: 2 * half), st.integers(1, 9).map(lambda i: 64 * i))
seeds = st.integers(0, 2**16)


def examples(count):
    """Each new shape compiles a program, so the counts are small, and shrinking is off."""
    return hypothesis.settings(
        max_examples=count, derandomize=True, database=None, deadline=None, phases=[hypothesis.Phase.generate]
    )


def assert_close(y, expected, magnitudes, dtype):
    """Each element is within one rounding of its value, plus a little of the magnitudes that were summed."""
    assert (y.shape, y.dtype) == (expected.shape, dtype)
    limits = jnp.finfo(dtype)
    allowed = float(limits.eps) / 2 * np.abs(expected) + float(limits.smallest_subnormal)
    allowed += (1e-3 if dtype == F32 and jax.default_backend() == "gpu" else 1e-5) * magnitudes
    assert (np.abs(f64(y) - expected) <= allowed).all()


@examples(100)
@hypothesis.given(
    hnp.arrays(F32, (3, 40), elements=st.floats(-(2.0**40), 2.0**40, width=32)), st.sampled_from([BF16, F32])
)
def test_absmax_is_the_formula_for_any_values(a, dtype):
    a = np.where(np.abs(a) < 2.0**-40, 0, a).astype(dtype)  # Quotients below 2^-126 count as zero.
    codes, block_scales, scale = nvfp4.quantize(a, axis=-1, method="absmax").to_packed()
    largest = np.abs(a).max().astype(F32)
    np.testing.assert_array_equal(scale, np.full(3, largest / F32.type(2688) if largest else 1))
    jax.tree.map(np.testing.assert_array_equal, (codes, block_scales), oracle.absmax(a, scale))


@examples(10)
@hypothesis.given(hnp.array_shapes(max_dims=2, max_side=9), lengths, dtypes, st.sampled_from([-1, -2]), seeds)
def test_absmax_is_the_formula_for_any_shape(rows, k, dtype, axis, seed):
    a = normal(*rows, k, dtype=dtype, seed=seed)
    w = nvfp4.quantize(a.swapaxes(axis, -1), axis=axis, method="absmax", per_row=True)
    np.testing.assert_array_equal(dense(w).swapaxes(axis, -1), oracle.quantized_rows(a))


@examples(25)
@hypothesis.given(
    hnp.array_shapes(min_dims=0, min_side=0, max_side=7), lengths, st.integers(1, 150), dtypes, st.data()
)
def test_matmul_of_any_shape_and_size(leading, k, n, dtype, data):
    matmul, seed = Forced(None, quantize_x=data.draw(st.booleans())), data.draw(seeds)
    size = 2.0 ** data.draw(st.integers(-8, 8) if dtype == F16 else st.integers(-60, 60))
    x, w = (size * normal(*leading, k, seed=seed)).astype(dtype), random_weight(k, n, seed=seed)
    bias = data.draw(st.none() | dtypes.map(lambda dtype: normal(n, dtype=dtype)))
    magnitudes = np.abs(f64(x)) @ np.abs(dense(w)) + (0 if bias is None else np.abs(f64(bias)))
    assert_close(matmul(x, w, bias), matmul.expected(x, w, bias), magnitudes, dtype)


@examples(8)
@hypothesis.given(
    st.integers(1, 90), lengths, st.integers(1, 70), dtypes, st.lists(st.integers(-3, 40), max_size=9)
)
def test_ragged_dot_of_any_shape(m, k, n, dtype, sizes):
    x, w = normal(m, k, dtype=dtype), random_weight(len(sizes), k, n)
    y, magnitudes = (
        nvfp4.ragged_dot(x, w, np.array(sizes, int)),
        oracle.ragged_dot(abs(x), abs(dense(w)), sizes),
    )
    assert_close(y, oracle.ragged_dot(x, dense(w), sizes), magnitudes, dtype)


def both(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]]), tree)


# Each takes a function of (x, w) whose result has the shape of x, and gives another.
TRANSFORMATIONS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap x": lambda f: lambda x, w: jax.vmap(f, (0, None))(both(x), w).mean(0),
    "vmap w": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, both(w)).mean(0),
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda x, w: (f(x, w), None), x, both(w))[0],
    "cond": lambda f: lambda x, w: jax.lax.cond(x.sum() > 1e9, lambda x, w: x, f, x, w),
    "grad": lambda f: jax.grad(lambda x, w: jnp.square(f(x, w)).sum() / 2),
}


@examples(16)
@hypothesis.given(st.lists(st.sampled_from(sorted(TRANSFORMATIONS)), min_size=2, max_size=3))
def test_any_composition_of_transformations(names):
    x, w = normal(3, 32), random_weight(32, 32)
    packed, plain = (lambda x, w: x @ w), (lambda x, rows: x @ rows.T)
    for name in names:
        packed, plain = TRANSFORMATIONS[name](packed), TRANSFORMATIONS[name](plain)
    with jax.default_matmul_precision("highest"):
        assert oracle.error(jax.jit(packed)(x, w), jax.jit(plain)(x, dense(w.T).astype(F32))) < 2e-4
