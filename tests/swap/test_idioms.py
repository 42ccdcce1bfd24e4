"""The ways in which models get from a parameter to a product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from rewriting import (
    assert_matches,
    check,
    check_on_random_bytes,
    equations,
    normal,
    primitives,
)

import jax_nvfp4 as nvfp4

D = 32
X = normal(3, D, seed=1)
IDS = jnp.array([[5, 0, 47], [1, 5, 9]])


def fused_qkv(w, x):
    q, k, v = jnp.split(w, [16, 24], axis=1)
    return x @ q, x @ k, x @ v


def heads_of_a_flat_weight(w, x):
    return jnp.einsum("thd,hdo->tho", x.reshape(3, 2, 16), w.reshape(2, 16, 24))


def experts_by_token(w, x):
    return jnp.einsum("td,tkdf->tkf", x, w[jnp.array([[0, 3], [2, 2], [1, 0]])])


def summed_over_chosen_experts(w, x):
    chosen = jnp.take(w, jnp.array([[0, 3], [2, 2], [1, 0]]), axis=0)
    return jnp.einsum("tkd,tkdf->tf", jnp.stack([x, -2 * x], 1), chosen)


# For each idiom, the weight's shape and the model.
IN_PLACE = {
    "x @ w": ((D, 24), lambda w, x: x @ w),
    "x @ w.T": ((24, D), lambda w, x: x @ w.T),
    "w @ x": ((24, D), lambda w, x: jax.vmap(lambda row: w @ row)(x)),
    "one column": ((D, 1), lambda w, x: x @ w),
    "K of 18": ((18, 8), lambda w, x: x[:, :18] @ w),
    "heads": ((D, 4, 6), lambda w, x: jnp.einsum("td,dhk->htk", x, w)),
    "heads first": ((4, D, 6), lambda w, x: jnp.einsum("td,hdk->thk", x, w)),
    "two contracted axes": ((4, 8, 24), lambda w, x: jnp.einsum("tkh,hko->to", x.reshape(3, 8, 4), w)),
    "merged by a reshape": ((4, 8, 24), lambda w, x: x @ w.reshape(D, 24)),
    "split by a reshape": ((D, 24), lambda w, x: jnp.einsum("td,dhk->thk", x, w.reshape(D, 4, 6))),
    "split into a batch and K": ((D, 24), heads_of_a_flat_weight),
    "a flat vector": ((D * 24,), lambda w, x: x @ w.reshape(D, 24)),
    "unit axes": ((1, D, 1, 24), lambda w, x: x[None] @ w[:, :, 0]),
    "a new axis": ((D, 24), lambda w, x: x[None] @ w[None]),
    "a batch axis": ((3, D, 8), lambda w, x: jnp.einsum("ed,edf->ef", x, w)),
    "a batch axis inside": ((D, 3, 8), lambda w, x: jnp.einsum("def,ed->fe", w, x)),
    "vmap": ((4, D, 8), lambda w, x: jax.vmap(lambda w: x @ w)(w)),
    "by layer": ((3, D, D), lambda w, x: x @ w[0] @ w[-1]),
    "by layer, on the second axis": ((D, 3, D), lambda w, x: x @ w[:, 0] @ w[:, 2]),
    "by a traced layer": ((3, D, D), lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x)),
    "by layer and whole": ((3, D, 8), lambda w, x: (x @ w[1], jnp.einsum("td,ldf->tlf", x, w))),
    "broadcast to the batch": ((D, 8), lambda w, x: x[:, None] @ jnp.broadcast_to(w, (3, D, 8))),
    "repeated heads": (
        (2, 8, 6),
        lambda w, x: jnp.einsum("thd,hdf->thf", x.reshape(3, 4, 8), w.repeat(2, 0)),
    ),
    "repeated columns": ((D, 2, 6), lambda w, x: jnp.einsum("td,dhf->thf", x, w.repeat(2, 1))),
    "cond under vmap": (
        (D, D),
        lambda w, x: jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ w, lambda: x))(x),
    ),
    "unstacked": ((2, D, D), lambda w, x: [x @ layer for layer in w]),
    "split along N": ((D, 40), fused_qkv),
    "split along K": ((D, 8), lambda w, x: x[:, :16] @ w[:16] - x[:, 16:] @ w[16:]),
    "a traced slice of K": (
        (64, 8),
        lambda w, x: x @ lax.dynamic_index_in_dim(w.reshape(2, D, 8), x.argmax(), keepdims=False),
    ),
    "a traced slice of N": ((D, 40), lambda w, x: x @ lax.dynamic_slice_in_dim(w, x.argmax(), 8, 1)),
    "interleaved": ((D, 24), lambda w, x: (x @ w[:, ::2]) * (x @ w[:, 1::2])),
    "copied and named": ((D, 8), lambda w, x: x @ checkpoint_name(lax.stop_gradient(jnp.array(w)), "w")),
    "put on a device": ((D, 8), lambda w, x: x @ lax.optimization_barrier(jax.device_put(w))),
    "one-hot integers": ((D, 8), lambda w, x: (x > 0).astype(jnp.int32) @ w),
    "ragged_dot": ((4, D, 8), lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 0, 1, 0]))),
    "ragged_dot, transposed": ((4, 8, D), lambda w, x: lax.ragged_dot(x, w.mT, jnp.array([1, 0, 2, 0]))),
    "ragged_dot by layer": ((2, 3, D, 8), lambda w, x: lax.ragged_dot(x, w[1], jnp.array([1, 0, 2]))),
}
# These copy packed bytes, as they would the dense weight's.
GATHERED = {
    "experts by token": ((4, D, 8), experts_by_token),
    "summed over chosen experts": ((4, D, 8), summed_over_chosen_experts),
    "an expert under vmap": (
        (4, D, 8),
        lambda w, x: jax.vmap(lambda x, e: x @ w[e])(x, jnp.array([3, 0, 9])),
    ),
}


@pytest.mark.parametrize("idiom", IN_PLACE | GATHERED)
def test_the_weight_is_packed_and_never_expanded(idiom):
    shape, fn = (IN_PLACE | GATHERED)[idiom]
    packed = check_on_random_bytes(fn, normal(*shape), X)
    eqns = list(equations(jax.make_jaxpr(nvfp4.accept_packed(fn))(packed, X)))
    assert not {"dot_general", "ragged_dot_general", "nvfp4_dequantize"} & {e.primitive.name for e in eqns}
    moved = [
        e for e in eqns if e.primitive.name in ("transpose", "gather") and e.invars[0].aval.dtype == np.uint8
    ]
    assert bool(moved) == (idiom in GATHERED)


JOINS = {
    "along N": lambda ws, x: x @ jnp.concatenate(ws, 1),
    "along K": lambda ws, x: jnp.concatenate([x, -2 * x], 1) @ jnp.concatenate(ws),
    "into a stack to scan over": lambda ws, x: lax.scan(lambda x, w: (x @ w, None), x, jnp.stack(ws))[0],
}


@pytest.mark.parametrize("join", JOINS)
def test_weights_that_are_joined_are_packed_together_or_not_at_all(join):
    def fn(params, x):
        return JOINS[join](params[:2], x @ params[2])

    params = [normal(D, D, seed=seed) for seed in range(3)]
    check_on_random_bytes(fn, params, X)
    assert [
        line.path
        for line in nvfp4.quantize_params(fn, jax.eval_shape(lambda: params), X, exclude="0")[1].swapped
    ] == ["2"]


LOOKUPS = {
    "indexing": lambda table: table[IDS],
    "take": lambda table: jnp.take(table, IDS, axis=0),
    "take, out of range": lambda table: jnp.take(table, IDS + 20, axis=0),
    "take, clipped": lambda table: jnp.take(table, IDS.astype(jnp.uint8) + 20, axis=0, mode="clip"),
    "a cast first": lambda table: table.astype(jnp.bfloat16)[IDS].astype(jnp.float32),
    "one token": lambda table: table[IDS[0, 0]],
    "one token under vmap": lambda table: jax.vmap(lambda i: table[i])(IDS[0]),
    "a transposed table": lambda table: table.T[:, IDS[0]].T,
    "no token": lambda table: table[IDS[:0]],
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_tied_table_is_packed_and_only_its_rows_are_dequantized(lookup):
    def fn(table):
        return jnp.tanh(LOOKUPS[lookup](table)) @ table.T

    packed = check_on_random_bytes(fn, normal(48, D))
    eqns = equations(jax.make_jaxpr(nvfp4.accept_packed(fn))(packed))
    assert all(e.outvars[0].aval.size <= IDS.size * D for e in eqns if e.primitive.name == "nvfp4_dequantize")


def test_a_table_that_is_only_looked_up_needs_include():
    def fn(params, ids):
        return params["embed"][ids] @ params["head"] + params["per_layer"][ids].sum((-1, -2))[..., None]

    params = {"embed": normal(48, D), "head": normal(D, 48), "per_layer": normal(48, 2, 16)}
    check_on_random_bytes(fn, params, IDS, dense=["embed", "per_layer"])
    check(fn, params, IDS, include="*")


@pytest.mark.parametrize("method", ["mse", "absmax"])
def test_a_cast_to_bfloat16_before_a_float32_product_changes_no_packed_value(method):
    check(lambda w, x: x @ w.astype(jnp.bfloat16), normal(D, 8), X, method=method)


def test_a_weight_in_one_dtype_serves_products_in_another():
    def fn(w, x):
        narrow = x.astype(jnp.bfloat16)
        wide = jnp.dot(narrow, w.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
        return (
            narrow @ w.astype(jnp.bfloat16),
            wide,
            narrow @ w,
            x.astype(jnp.float16) @ w.astype(jnp.float16),
        )

    check(fn, normal(D, 8), X, tolerance=2e-2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("highest", "highest"),
        ("default", "default"),
        (None, None),
        (("default", "high"), "high"),
        (lax.DotAlgorithmPreset.F32_F32_F32, "highest"),
    ],
)
def test_a_product_keeps_its_precision(given, expected):
    w = nvfp4.quantize(normal(D, 8))

    def matmul_in(fn):
        (eqn,) = (e for e in equations(jax.make_jaxpr(fn)(w, X)) if e.primitive.name == "nvfp4_matmul")
        return eqn.params

    with jax.default_matmul_precision(expected):
        by_hand = matmul_in(lambda w, x: nvfp4.matmul(x, w))
    assert (by_hand == matmul_in(lambda w, x: nvfp4.matmul(x, w))) == (expected is None)
    assert matmul_in(nvfp4.accept_packed(lambda w, x: jnp.dot(x, w, precision=given))) == by_hand


BIASES = {
    "after": ((D, 8), (8,), lambda w, b, x: x @ w + b),
    "before": ((D, 8), (8,), lambda w, b, x: b + x @ w),
    "broadcast in full": ((D, 8), (8,), lambda w, b, x: x @ w + jnp.broadcast_to(b, (3, 8))),
    "under vmap": ((8, D), (8,), lambda w, b, x: jax.vmap(lambda x: w @ x + b)(x)),
    "after a reshape": ((D, 8), (2, 4), lambda w, b, x: (x @ w).reshape(3, 1, 2, 4) + b),
    "after a transpose": ((2, D, 4), (4, 1, 2), lambda w, b, x: jnp.einsum("td,hdk->kth", x, w) + b),
    "one for each expert": ((3, D, 8), (3, 8), lambda w, b, x: jnp.einsum("ed,edf->ef", x, w) + b),
    "by layer": ((2, D, D), (2, D), lambda w, b, x: (x @ w[0] + b[0]) @ w[1] + b[1]),
}


@pytest.mark.parametrize("idiom", BIASES)
def test_a_bias_is_fused(idiom):
    w_shape, b_shape, model = BIASES[idiom]

    def fn(params, x):
        return model(*params, x)

    packed = check_on_random_bytes(
        fn, (normal(*w_shape), normal(*b_shape)), X, dense=["1"] if b_shape[1:] else []
    )
    assert "add" not in primitives(nvfp4.accept_packed(fn), packed, X)


NOT_BIASES = {
    "one for each row": lambda w, b, x: x @ w + b[:3, None],
    "a product that is also returned": lambda w, b, x: (y := x @ w, y + b),
    "a sum that is larger": lambda w, b, x: x[:1] @ w + jnp.broadcast_to(b, (3, D)),
    "along part of a row": lambda w, b, x: (x @ w).reshape(6, 16) + b[:16],
}


@pytest.mark.parametrize("idiom", NOT_BIASES)
def test_other_sums_stay_outside_the_product(idiom):
    def fn(params, x):
        return NOT_BIASES[idiom](*params, x)

    packed = check_on_random_bytes(fn, (normal(D, D), normal(D)), X)
    assert "add" in primitives(nvfp4.accept_packed(fn), packed, X)


@pytest.mark.parametrize("seed", range(24))
def test_random_einsums(seed):
    rng = np.random.default_rng(seed)
    letters = iter(rng.permutation(list("abcdefghij")))
    batch, rows, columns, summed = (
        [next(letters) for _ in range(rng.integers(low, 3))] for low in (0, 0, 1, 1)
    )
    sizes = {letter: int(rng.integers(1, 5)) for letter in batch + rows + columns + summed}
    sizes[summed[0]] *= 8
    w, x, y = (
        "".join(rng.permutation(part))
        for part in (batch + columns + summed, batch + rows + summed, batch + rows + columns)
    )
    # The weight is stored with its axes in another order, and with two of them merged.
    stored = "".join(rng.permutation(list(w)))
    shape, joint = [sizes[letter] for letter in stored], rng.integers(len(stored))
    bias = normal(*(1 if letter in rows else sizes[letter] for letter in y), seed=2)

    def fn(weight, inputs, bias):
        weight = jnp.einsum(f"{stored}->{w}", weight.reshape(shape))
        left = seed % 2
        return bias + (
            jnp.einsum(f"{w},{x}->{y}", weight, inputs)
            if left
            else jnp.einsum(f"{x},{w}->{y}", inputs, weight)
        )

    weight = normal(*shape)
    if len(shape) > 2:
        weight = lax.collapse(weight, joint, min(joint + 2, len(shape)))
    (check_on_random_bytes if seed % 3 else check)(
        fn, weight, normal(*(sizes[letter] for letter in x), seed=1), bias
    )


PLAIN = {
    "[K, N]": ((D, 8), -2, lambda w, x: x @ w),
    "[N, K]": ((8, D), -1, lambda w, x: x @ w.T),
    "a stack as columns": ((4, D, 8), -2, lambda w, x: jnp.einsum("td,hdk->tkh", x, w)),
    "a stack that is summed": ((2, 16, 8), -2, lambda w, x: x @ w.reshape(D, 8)),
    "rows as a batch": ((8, 3, D), -1, lambda w, x: jnp.einsum("td,ftd->tf", x, w)),
    "a traced slice of K": (
        (64, 8),
        -2,
        lambda w, x: x @ lax.dynamic_index_in_dim(w.reshape(2, D, 8), x.argmax(), keepdims=False),
    ),
    "no columns": ((D, 0), -2, lambda w, x: x @ w),
}


@pytest.mark.parametrize("idiom", PLAIN)
def test_plain_arrays_are_accepted(idiom):
    shape, axis, fn = PLAIN[idiom]
    assert_matches(fn, nvfp4.prepack(nvfp4.quantize(normal(*shape), axis=axis)), X)
