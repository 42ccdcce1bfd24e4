"""Uses that need the dense weight: `accept_packed` warns of them, and `quantize_params` avoids them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from rewriting import assert_close, check, normal

import jax_nvfp4 as nvfp4

D = 32
X = normal(3, D, seed=1)

# The operation that the warning names, and the model.
USES = {
    "a mask": ("mul", lambda w, x: x @ (w * (x[0] > 0)) + x @ (w * 2)),
    "a norm": ("reduce_sum", lambda w, x: x @ w + jnp.sum(w)),
    "both axes contracted in turn": ("dot_general", lambda w, x: x @ w @ w.T),
    "a slice through a block": ("slice", lambda w, x: x[:, :8] @ w[:8] + x @ w),
    "a lookup across the blocks": ("gather", lambda w, x: x @ w + w[jnp.array([4])]),
    "a cast to integers": ("convert_element_type", lambda w, x: x @ w + (x @ w.astype(jnp.int8))),
    "a broadcast": ("add", lambda w, x: x @ w + (jnp.broadcast_to(w.T[:, None], (D, 2, D)) + 1)[:, 1, 0]),
    "a result": ("the function's result", lambda w, x: (x @ w, w.T)),
    "a loop that updates it": (
        "scan, which updates it",
        lambda w, x: x @ lax.fori_loop(0, 3, lambda _, w: w.T, w),
    ),
    "a branch's result": ("cond", lambda w, x: x @ w + x @ lax.cond(x[0, 0] > 0, lambda: w, lambda: w.T)),
    "a scan over a broadcast": (
        "scan",
        lambda w, x: lax.map(lambda w: x @ w, jnp.broadcast_to(w, (2, D, D))),
    ),
    "a scan along K": ("scan", lambda w, x: x @ w + lax.map(jnp.sum, w)),
}


@pytest.mark.parametrize("use", USES)
def test_the_result_is_right_with_one_warning_and_the_weight_would_stay_dense(use):
    operation, model = USES[use]

    def fn(params, x):
        return model(params["block"]["odd"], x @ params["plain"])

    params = {"block": {"odd": normal(D, D)}, "plain": normal(D, D, seed=2)}
    packed, accepting = jax.tree.map(nvfp4.quantize, params), nvfp4.accept_packed(fn)
    with jax.default_matmul_precision("highest"):
        with pytest.warns(RuntimeWarning, match=f"block.odd of argument 0 .*{operation}") as caught:
            got = accepting(packed, X)
            accepting(packed, X[:2])
        assert_close(got, jax.jit(fn)(nvfp4.dequantize_params(packed), X))
    assert [warning.filename for warning in caught] == [__file__]
    assert [line.path for line in nvfp4.quantize_params(fn, params, X)[1].skipped] == ["block.odd"]


def test_each_weight_is_named_where_layers_share_a_trace():
    norm, w = jax.jit(jnp.linalg.norm), nvfp4.quantize(normal(D, 8))
    with pytest.warns(RuntimeWarning) as caught:
        jax.jit(nvfp4.accept_packed(lambda a, *, b: norm(a) + norm(b["w"])))(w, b={"w": w})
    assert [str(w.message).split(" is ")[0] for w in caught] == [
        "The packed weight in argument 0",
        "The packed weight w of argument b",
    ]


def test_of_two_weights_in_one_product_the_larger_is_packed_unless_it_is_also_read():
    params = {"latents": normal(64, D), "w": normal(D, 16)}
    check(lambda p: p["latents"] @ p["w"], params, dense=["w"])
    check(lambda p: p["latents"] @ p["w"] + p["latents"][:, :16], params, dense=["latents"])
