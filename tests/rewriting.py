"""Packs a function's weights, and compares it with the same function on their dequantized values."""

import warnings

import jax
import numpy as np

import jax_nvfp4 as nvfp4
from jax_nvfp4._swap.packed import is_packed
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


def check_on_random_bytes(fn, params, *args, dense=()):
    """Like `check`, but compiles no quantizer and optimizes nothing, to be quick."""
    target, report = nvfp4.quantize_params(fn, jax.eval_shape(lambda: params), *args)
    assert {line.path for line in report.skipped} == set(dense), report
    packed = jax.tree.map(lambda a, t: random_bytes(t) if is_packed(t) else a, params, target)

    def both(packed, *args):
        return nvfp4.accept_packed(fn)(packed, *args), fn(nvfp4.dequantize_params(packed), *args)

    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("error", RuntimeWarning)
        assert_close(*run_unoptimized(both, packed, *args))
    return packed


def run_unoptimized(fn, *args):
    # With excess precision, XLA on a GPU drops a cast to bfloat16 and back.
    options = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    return jax.jit(fn, compiler_options=options)(*args)


def random_bytes(target):
    """Every block and every row gets a scale of its own, so that none can be mixed up unnoticed."""
    random, (codes, block_scales, scale_bits) = np.random.default_rng(0), jax.tree.leaves(target)
    leaves = (
        random.integers(0, 256, codes.shape, np.uint8),
        random.integers(0x30, 0x40, block_scales.shape, np.uint8),
        random.uniform(0.03, 0.06, scale_bits.shape).astype(np.float32).view(np.uint32),
    )
    return jax.tree.unflatten(jax.tree.structure(target), leaves)
