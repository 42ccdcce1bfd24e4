"""Packs a function's weights, and compares it with the same function on their dequantized values."""

import warnings

import jax
import numpy as np

import jax_nvfp4 as nvfp4
from jax_nvfp4._swap.walker import inner_jaxprs, unclosed


def normal(*shape, seed=0, dtype=np.float32):
    """Values that differ from one shape to the next, and keep a product's result near 1."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / 6
    return jax.numpy.asarray(values.astype(dtype))


def assert_close(got, expected, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(np.abs(b), initial=1e-30))


def equations(jaxpr):
    """Every equation, those of inner jaxprs included."""
    for eqn in unclosed(jaxpr).eqns:
        yield eqn
        if not eqn.primitive.name.startswith("nvfp4"):
            for inner in inner_jaxprs(eqn):
                yield from equations(inner)


def primitives(fn, *args):
    return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(*args))]


def assert_matches(fn, packed, *args, tolerance=1e-4):
    """Runs `fn` on packed weights, which must give no warning, and returns its result."""
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("error", RuntimeWarning)
        got = nvfp4.accept_packed(fn)(packed, *args)
        assert_close(got, jax.jit(fn)(nvfp4.dequantize_params(packed), *args), tolerance)
    return got


def check(fn, params, *args, dense=(), tolerance=1e-4, **options):
    """Packs `params`, of which only the matrices named in `dense` may stay, and checks the result."""
    packed, report = nvfp4.quantize_params(fn, params, *args, **options)
    assert {line.path for line in report.skipped} == set(dense), report
    assert_close(nvfp4.dequantize_params(packed), params, 0.3)
    assert_matches(fn, packed, *args, tolerance=tolerance)
    return packed
