"""Packed weights inside calls, loops, branches and custom derivatives."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from rewriting import (
    assert_close,
    assert_matches,
    check_on_random_bytes,
    equations,
    normal,
    primitives,
    run_unoptimized,
)

import jax_nvfp4 as nvfp4

D = 32
X = normal(3, D, seed=1)


@jax.custom_vjp
def doubled_backward(x, w):
    return x @ w


doubled_backward.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (2 * g @ saved[1].T, saved[0].T @ g))


@jax.custom_vjp
def with_other_results(x, w):
    return x @ w, x.argmax(), 2 * x


with_other_results.defvjp(
    lambda x, w: (with_other_results(x, w), w.T), lambda w, g: (5 * g[0] @ w + g[2], None)
)


@jax.custom_jvp
def tripled_tangent(x, w):
    return x @ w


tripled_tangent.defjvp(lambda p, t: (p[0] @ p[1], 3 * t[0] @ p[1] + p[0] @ t[1]))


@jax.custom_vjp
def clipped_gradient(w):
    return w


clipped_gradient.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-1, 1),))


def layers(w, x, **options):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum()), x, w, **options)


def carried(w, x):
    (x, w), _ = lax.scan(jax.jit(lambda c, _: ((jnp.tanh(c[0] @ c[1]), c[1].T.T), None)), (x, w), length=2)
    return x @ w


def returned_by_each_step(w, x):
    x, w = lax.scan(jax.jit(lambda x, w: (x @ w, w)), x, w)
    return x @ w[0]


def until_small(w, x):
    return lax.while_loop(
        lambda c: jnp.abs(c[0] @ c[1]).max() > 0.01, lambda c: (c[0] @ c[1] / 4, c[1]), (x, w)
    )[0]


# The primitive that must remain, the weight's shape, and the model.
CASES = {
    "jit": ("jit", (D, D), lambda w, x: x @ jax.jit(lambda w: w.T)(w.T) + jax.jit(jnp.dot)(x, w)),
    "remat": ("remat2", (D, D), jax.checkpoint(lambda w, x: jnp.tanh(x @ w))),
    "scan": ("scan", (3, D, D), layers),
    "scan, reversed": ("scan", (3, D, D), functools.partial(layers, reverse=True, unroll=2)),
    "scan of one step": ("scan", (1, D, D), layers),
    "scan over the second axis": ("scan", (D, 3, D), lambda w, x: layers(w.swapaxes(0, 1), x)),
    "scan over experts' layers": (
        "scan",
        (3, 2, D, D),
        lambda w, x: lax.scan(lambda x, w: (jnp.einsum("ed,edf->ef", x, w), None), x, w.swapaxes(0, 1))[0],
    ),
    "nested scans": (
        "scan",
        (4, D, D),
        lambda w, x: lax.scan(lambda x, w: layers(w, x), x, w.reshape(2, 2, D, D)),
    ),
    "scan over chunks of columns": (
        "scan",
        (48, D),
        lambda w, x: lax.map(lambda v: (x + w[:3:1][0]) @ v.T, w.reshape(3, 16, D)),
    ),
    "scan, as a constant": (
        "scan",
        (D, D),
        lambda w, x: lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), x[0], x),
    ),
    "scan, in the carry": ("scan", (D, D), carried),
    "scan, in the results": ("scan", (2, D, D), returned_by_each_step),
    "cond": (
        "cond",
        (2, D, D),
        lambda w, x: lax.switch(x.argmax() % 2, [lambda: x @ w[0], lambda: -x @ w[1]]),
    ),
    "platform_dependent": (
        "platform_index",
        (D, D),
        lambda w, x: lax.platform_dependent(x, tpu=jnp.sin, default=lambda x: x @ w),
    ),
    "custom_vjp": ("custom_vjp_call", (D, 8), lambda w, x: doubled_backward(x, w)),
    "custom_vjp with unused results": ("custom_vjp_call", (D, 8), lambda w, x: with_other_results(x, w)[0]),
    "custom_jvp": ("custom_jvp_call", (D, 8), lambda w, x: tripled_tangent(x, w)),
    "custom_vjp of the weight alone": ("nvfp4_matmul", (D, 8), lambda w, x: x @ clipped_gradient(w)),
    "custom rules in a scan": (
        "scan",
        (2, D, D),
        lambda w, x: lax.scan(lambda x, w: (tripled_tangent(doubled_backward(x, w), w), None), x, w)[0],
    ),
    "while": ("while", (D, D), until_small),
    "while under vmap": (
        "while",
        (D, D),
        lambda w, x: jax.vmap(
            lambda x: lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: x @ w / 4, x)
        )(x * jnp.array([[1], [30], [0]])),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_construct_stays_and_keeps_its_gradient(case):
    primitive, shape, fn = CASES[case]
    packed = check_on_random_bytes(fn, normal(*shape), X)
    eqns = list(equations(jax.make_jaxpr(nvfp4.accept_packed(fn))(packed, X)))
    names = [eqn.primitive.name for eqn in eqns]
    assert primitive in names and "dot_general" not in names
    assert not any(e.primitive.name == "transpose" and e.invars[0].aval.dtype == jnp.uint8 for e in eqns)
    if primitive != "while":

        def gradient(fn, w):
            return jax.grad(lambda x: jnp.sin(jax.tree.leaves(fn(w, x))[0]).sum())(X)

        def both(packed):
            return gradient(nvfp4.accept_packed(fn), packed), gradient(fn, nvfp4.dequantize_params(packed))

        with jax.default_matmul_precision("highest"):
            assert_close(*run_unoptimized(both, packed))


@pytest.mark.parametrize("case", ["custom_vjp", "custom_jvp", "scan, in the carry"])
def test_the_backward_pass_keeps_one_packed_weight_and_no_dense_one(case):
    _, shape, fn = CASES[case]
    w = nvfp4.quantize(normal(*shape))
    pullback = jax.eval_shape(lambda w: jax.vjp(functools.partial(nvfp4.accept_packed(fn), w), X)[1], w)
    assert all(saved.size < w.size for saved in jax.tree.leaves(pullback))


def test_layers_that_share_a_jit_share_its_trace():
    @jax.jit
    def tanh_layer(x, w):  # A smaller one would be opened, in search of fused forms.
        return functools.reduce(lambda y, _: jax.lax.tanh(y), range(40), x @ w)

    weights = [nvfp4.quantize(normal(D, D, seed=seed)) for seed in range(3)]
    jaxpr = jax.make_jaxpr(nvfp4.accept_packed(lambda ws, x: functools.reduce(tanh_layer, ws, x)))(weights, X)
    calls = [id(e.params["jaxpr"]) for e in equations(jaxpr) if e.params.get("name") == "tanh_layer"]
    assert len(calls) == 3 and len(set(calls)) == 1


def test_a_remat_keeps_its_policy_and_named_scopes_stay():
    policy = jax.checkpoint_policies.nothing_saveable
    fn = jax.named_scope("block")(jax.checkpoint(lambda w, x: x @ w, policy=policy, prevent_cse=False))
    jaxpr = jax.make_jaxpr(nvfp4.accept_packed(fn))(nvfp4.quantize(normal(D, 8)), X)
    (eqn,) = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "remat2")
    assert (eqn.params["policy"], eqn.params["prevent_cse"]) == (policy, False)
    assert str(eqn.source_info.name_stack) == "block"


def test_effects_run_once():
    seen = []

    def fn(w, x):
        total = jax.new_ref(jnp.zeros((3, 8)))
        total[...] += x @ w
        jax.debug.callback(seen.append, x[0, 0])
        return total[...]

    w = nvfp4.quantize(normal(D, 8))
    assert "dot_general" not in primitives(nvfp4.accept_packed(fn), w, X)
    assert_matches(fn, w, X)
    jax.effects_barrier()
    assert len(seen) == 2  # One for the packed weight, and one for the dense.
