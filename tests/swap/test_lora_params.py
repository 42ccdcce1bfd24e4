"""Adapters on a tree of packed weights, against the same function on the dense sums."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P, lax
from meshes import mesh_of, place
from rewriting import assert_close, equations, normal, random_bytes, run_unoptimized

import jax_nvfp4 as nvfp4
from jax_nvfp4._swap.lora.factors import low_rank
from jax_nvfp4._swap.packed import is_packed, with_layout

D = 32
X = normal(6, D)
SIZES = np.int32([1, 0, 4])


def adapted(fn, shapes, **options):
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    packed = jax.tree.map(random_bytes, nvfp4.quantize_params(fn, params, X)[0], is_leaf=is_packed)
    types = jax.eval_shape(lambda: nvfp4.init_lora(packed, 2, alpha=3, key=jax.random.key(0), **options))
    return packed, jax.tree.map(lambda leaf: normal(*leaf.shape), types)


def dense_sums(packed, adapters):
    dense = nvfp4.dequantize_params(packed)
    for name, lora in adapters.items():
        dense[name] += with_layout(name, packed[name]).layout.unfold(1.5 * (lora.a @ lora.b).mT)
    return dense


def results_and_gradients(fn, packed, adapters, x):
    """With the adapters beside the packed weights, and with them added to dense ones."""

    def loss(run, adapters, x):
        y = run(adapters, x)
        return jnp.sin(y).sum(), y

    runs = (
        lambda adapters, x: nvfp4.accept_packed(fn)(nvfp4.apply_lora(packed, adapters), x),
        lambda adapters, x: fn(dense_sums(packed, adapters), x),
    )
    return [jax.grad(loss, (1, 2), has_aux=True)(run, adapters, x) for run in runs]


def block(p, x):
    normed = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
    gate, up = jnp.einsum("td,gdf->gtf", normed, p["gating"])
    heads = jnp.einsum("td,dhk->thk", normed, p["q"])
    return x + (jax.nn.silu(gate) * up) @ p["down"] + heads.reshape(x.shape) + 1


def scanned(p, x):
    return lax.scan(jax.checkpoint(lambda x, p: (block(p, x), None)), x, p)[0]


def llama_mlp(p, x):
    normed = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
    return x + (jax.nn.silu(normed @ p["gate"]) * (normed @ p["up"])) @ p["down"]


def indexed(p, x):
    x = jnp.tanh(x @ p["w"][2]) @ p["w"][0, :, 8:24] @ lax.stop_gradient(p["w"][1])[:16]
    both = jnp.einsum("td,edf->tf", x, p["w"][jnp.array([2, 1])])
    return lax.scan(lambda x, w: (x @ w, None), both, p["w"][1:])[0]


def experts(p, x):
    return lax.ragged_dot(x, p["w"], SIZES) + jnp.einsum("td,edf->tef", x, p["w"]).mean(1)


def tied(p, x):
    return (x + p["w"][jnp.arange(6) * 3]) @ p["w"].T


BLOCK = {"gating": (2, D, D), "q": (D, 2, 16), "down": (D, D)}
MLP = {"gate": (D, 48), "up": (D, 48), "down": (48, D)}


@pytest.mark.parametrize(
    ("fn", "shapes", "options"),
    [
        (scanned, {name: (2, *shape) for name, shape in BLOCK.items()}, {}),
        (llama_mlp, MLP, {}),
        (llama_mlp, MLP, {"include": "up"}),
        (indexed, {"w": (3, D, D)}, {}),
        (experts, {"w": (3, D, 24)}, {}),
        (tied, {"w": (20, D)}, {}),
    ],
)
def test_results_and_gradients_are_those_of_the_dense_sums(fn, shapes, options):
    packed, adapters = adapted(fn, shapes, **options)
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("error", RuntimeWarning)
        assert_close(*run_unoptimized(lambda *args: results_and_gradients(fn, *args), packed, adapters, X))


def test_the_fused_operations_take_adapted_weights():
    def weight(*shape):
        return dataclasses.replace(oracle.random_weight(*shape), dtype=oracle.F32)

    # "up" is two layers, each [N, K] as a checkpoint has it.
    packed = {"gate": weight(D, D), "up": weight(2, D, D).T, "experts": weight(3, D, D)}
    types = jax.eval_shape(lambda: nvfp4.init_lora(packed, 2, alpha=3, key=jax.random.key(0), exclude="gate"))
    adapters = jax.tree.map(lambda leaf: normal(*leaf.shape) / 8, types)
    norm, order = nvfp4.RMSNorm(normal(D)), np.int32([4, 0, 5, 2, 2, 1])

    def fused(adapters):
        p = nvfp4.apply_lora(packed, adapters)

        def layer(x, up):
            return nvfp4.matmul(x, (p["gate"], up.T), norm=norm, gated="silu", residual=x), x @ up.T

        x, each = lax.scan(layer, X, p["up"])
        return nvfp4.ragged_dot(x, p["experts"], SIZES, gather=order, residual=each[1])

    def plain(adapters):
        p, x = dense_sums(packed, adapters), X
        for up in p["up"]:
            x, last = x + jax.nn.silu(norm(x) @ p["gate"]) * (norm(x) @ up.T), x @ up.T
        return lax.ragged_dot(x[order], p["experts"], SIZES) + last

    def both(adapters):
        return [(y, pullback(X)) for y, pullback in (jax.vjp(f, adapters) for f in (fused, plain))]

    with jax.default_matmul_precision("highest"):
        assert_close(*run_unoptimized(both, adapters))


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, dy: (dy @ saved[1].T, saved[0].T @ dy))


def test_a_use_that_needs_the_dense_weight_warns_and_still_trains():
    def fn(p, x):
        return custom(x, p["v"]) @ jnp.concatenate([p["w"], p["w"]], 1)

    packed, adapters = adapted(fn, {"v": (D, D), "w": (D, D)})
    with pytest.warns(RuntimeWarning, match="dequantized"), jax.default_matmul_precision("highest"):
        assert_close(*run_unoptimized(lambda *args: results_and_gradients(fn, *args), packed, adapters, X))


def tensor_parallel(p, x):
    return lax.psum(jnp.tanh(x @ p["up"]) @ p["down"], "model")


def fsdp(p, x):
    up, down = (
        lax.all_gather(p[name], "model", axis=1 - i, tiled=True) for i, name in enumerate(("up", "down"))
    )
    return lax.pmean(jnp.tanh(x @ up) @ down, "model")


def explicit(p, x):
    return jnp.dot(jnp.tanh(x @ p["up"]), p["down"], out_sharding=P("data"))


@pytest.mark.parametrize("body", [tensor_parallel, fsdp, explicit])
def test_on_a_mesh(body):
    def plain(p, x):
        return jnp.tanh(x @ p["up"]) @ p["down"]

    def gradient(fn, packed, adapters, x):
        return jax.grad(lambda a: jnp.sin(nvfp4.accept_packed(fn)(nvfp4.apply_lora(packed, a), x)).sum())(
            adapters
        )

    packed, adapters = adapted(plain, {"up": (D, 64), "down": (64, D)})
    mesh, specs = mesh_of("explicit"), {"up": P(None, "model"), "down": P("model")}
    with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
        warnings.simplefilter("error", RuntimeWarning)
        expected = run_unoptimized(lambda *args: gradient(plain, *args), packed, adapters, X)
        with jax.set_mesh(mesh):
            fn = (
                body
                if body is explicit
                else jax.shard_map(body, in_specs=(specs, P("data")), out_specs=P("data"))
            )
            args = {name: place(packed[name], mesh, *specs[name]) for name in specs}, place(adapters, mesh)
            got = run_unoptimized(lambda *args: gradient(fn, *args), *args, place(X, mesh, "data"))
    assert_close(got, expected)


def test_merging_keeps_the_tree_and_the_update():
    packed, adapters = adapted(block, BLOCK, exclude="gating")
    merged, report = nvfp4.merge_lora(packed, adapters)
    assert jax.tree.structure(merged) == jax.tree.structure(packed) and merged["gating"] is packed["gating"]
    assert [line.path for line in report.swapped] == ["down", "q"]
    old, new, exact = map(nvfp4.dequantize_params, (packed, merged, nvfp4.apply_lora(packed, adapters)))
    assert_close(exact, dense_sums(packed, adapters), 2e-3)
    for name in adapters:
        change, update = new[name] - old[name], exact[name] - old[name]
        assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.1)


def test_new_adapters_add_nothing_and_wrong_ones_are_refused():
    packed, _ = adapted(llama_mlp, MLP)
    adapters = nvfp4.init_lora(packed, 2, key=jax.random.key(0), include="up")
    assert list(adapters) == ["up"] and adapters["up"].a.any() and not adapters["up"].b.any()
    for wrong, cause in (
        ({"other": adapters["up"]}, "no packed weight"),
        ({"down": adapters["up"]}, "must have"),
    ):
        with pytest.raises(ValueError, match=cause):
            nvfp4.apply_lora(packed, wrong)
    with pytest.raises(ValueError, match="has an adapter already"):
        nvfp4.apply_lora(nvfp4.apply_lora(packed, adapters), adapters)
    with pytest.raises(ValueError, match="NaN"):
        nvfp4.merge_lora(packed, {"up": dataclasses.replace(adapters["up"], scale=np.nan)})


@pytest.mark.parametrize("m", [3, 70])
def test_the_grouped_low_rank_product_and_its_gradient(m):
    x, a, b, dy = normal(m, 8), normal(4, 8, 4), normal(4, 4, 5), normal(m, 5)

    @jax.jit
    def run(sizes):
        y, pullback = jax.vjp(lambda *args: low_rank(*args, sizes), x, a, b)
        return y, pullback(dy)

    with jax.default_matmul_precision("highest"):
        assert not any(
            "scatter" in eqn.primitive.name for eqn in equations(jax.make_jaxpr(run)(SIZES[[0] * 4]))
        )
        for sizes in (
            [0, 0, 0, 0],
            [0, m, 0, 0],
            [1, 1, 17, 51],
            [9, -3, 1, 30],
            [1, 2**31 - 1, 2**31 - 1, 1],
        ):
            member = oracle.ragged_dot(np.ones((m, 1)), np.eye(4)[:, None], sizes)
            expected = [
                np.einsum("mg,mk,gkr,grn->mn", member, x, a, b),
                np.einsum("mg,mn,gkr,grn->mk", member, dy, a, b),
                np.einsum("mg,mk,mn,grn->gkr", member, x, dy, b),
                np.einsum("mg,mk,mn,gkr->grn", member, x, dy, a),
            ]
            assert_close(jax.tree.leaves(run(np.int32(sizes))), list(map(np.float32, expected)))
