"""Any function's packed weights on a mesh."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from meshes import KINDS, collectives, mesh_of, place
from rewriting import assert_matches, check, normal, primitives

import jax_nvfp4 as nvfp4

D = 64


def moves_packed_bytes(fn, *args):
    program = jax.jit(nvfp4.accept_packed(fn)).lower(*args).compile()
    return any("u8" in types for _, types in collectives(program))


@pytest.mark.parametrize("kind", KINDS)
def test_tensor_parallel_weights_stay_where_they_are(kind):
    mesh = mesh_of(kind)
    summed = P("data") if mesh.explicit_axes else None
    constrain = jax.sharding.reshard if kind == "explicit" else lax.with_sharding_constraint

    def fn(params, x):
        def layer(x, p):
            gate, up = jnp.einsum("td,gdf->gtf", x, p["gating"])
            heads = jnp.einsum("td,dhk->thk", x, constrain(p["q"], P(None, "model"))) + p["bias"]
            x = jnp.einsum("thk,hkd->td", heads, p["o"], out_sharding=summed)
            return x + jnp.dot(gate * up, p["down"], out_sharding=summed), None

        return lax.scan(layer, x, params)[0]

    params = {
        "q": place(normal(2, D, 4, 16), mesh, None, None, "model"),
        "bias": place(normal(2, 4, 16), mesh, None, "model"),
        "o": place(normal(2, 4, 16, D), mesh, None, "model"),
        "gating": place(normal(2, 2, D, 64), mesh, None, None, None, "model"),
        "down": place(normal(2, 64, D), mesh, None, "model"),
    }
    x = place(normal(4, D), mesh, "data")
    with jax.set_mesh(mesh):
        packed = check(fn, params, x, dense=["bias"])
        assert not moves_packed_bytes(fn, packed, x)
        abstract = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), params)
        target = nvfp4.quantize_params(fn, abstract, x)[0]
    assert packed["o"].matrices.codes.addressable_shards[0].data.shape == (2, D, 8)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.sharding.is_equivalent_to(b.sharding, a.ndim), packed, target)
    )


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_tied_table_is_split_by_vocabulary(kind):
    mesh = mesh_of(kind)

    def fn(table, ids):
        return table.at[ids].get(out_sharding=P("data") if kind == "explicit" else None) @ table.T

    with jax.set_mesh(mesh):
        check(fn, place(normal(48, D), mesh, "model"), place(jnp.array([3, 47, 0, 20]), mesh, "data"))


def megatron(params, x):
    heads = jnp.tanh(jnp.einsum("td,dhk->thk", x, params["q"]) + params["bias"].reshape(-1, 16))
    return lax.psum(jnp.einsum("thk,hkd->td", heads, params["o"]), "model")


def fsdp(params, x):
    q, o = (
        lax.all_gather(params["q"], "model", tiled=True),
        lax.all_gather(params["o"], "model", axis=2, tiled=True),
    )
    return lax.pmean(jnp.einsum("thk,hkd->td", jnp.einsum("td,dhk->thk", x, q), o), "model")


MANUAL = {
    megatron: {"q": P(None, "model"), "bias": P("model"), "o": P("model")},
    fsdp: {"q": P("model"), "bias": P(), "o": P(None, None, "model")},
}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("body", MANUAL)
def test_shard_map_gets_shards_of_packed_bytes(kind, body):
    mesh, specs = mesh_of(kind), MANUAL[body]
    fn = jax.shard_map(body, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    params = {"q": normal(D, 4, 16), "bias": normal(64), "o": normal(4, 16, D)}
    params, x = (
        {name: place(a, mesh, *specs[name]) for name, a in params.items()},
        place(normal(4, D), mesh, "data"),
    )
    with jax.set_mesh(mesh):
        packed = check(fn, params, x)
        assert packed["o"].matrices.shape == (D, 64)
        assert "shard_map" in primitives(nvfp4.accept_packed(fn), packed, x)
        assert moves_packed_bytes(fn, packed, x) == (body is fsdp)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_mesh_axis_may_have_one_device(check_vma):
    mesh, specs = mesh_of("auto", shape=(8, 1)), MANUAL[fsdp]
    fn = jax.shard_map(fsdp, mesh=mesh, in_specs=(specs, P()), out_specs=P(), check_vma=check_vma)
    check(fn, {"q": normal(D, 4, 16), "bias": normal(64), "o": normal(4, 16, D)}, place(normal(4, D), mesh))


def test_shards_of_different_matrices_keep_their_own_scales_when_gathered_along_k():
    def body(w, x):
        return lax.pmean(x @ lax.all_gather(w[0], "model", tiled=True), "model")

    mesh, w = mesh_of("auto"), nvfp4.quantize(normal(4, 16, 8) * jnp.array([1, 3, 9, 27])[:, None, None])
    fn = jax.shard_map(body, mesh=mesh, in_specs=(P("model"), P()), out_specs=P())
    assert_matches(fn, place(w, mesh, "model"), place(normal(4, D), mesh))


def test_a_shard_map_that_cuts_blocks_leaves_the_weight_dense():
    def body(params, x):
        return lax.psum(x @ params["a"] @ params["b"], "model")

    specs = {"a": P(None, "model"), "b": P("model")}
    fn = jax.shard_map(body, mesh=mesh_of("auto"), in_specs=(specs, P()), out_specs=P())
    check(fn, {"a": normal(D, 32), "b": normal(32, D)}, place(normal(4, D), mesh_of("auto")), dense=["b"])


def test_accept_packed_works_inside_shard_map():
    mesh, w, x = mesh_of("auto"), nvfp4.quantize(normal(D, 32)), normal(4, D)
    specs = nvfp4.partition_spec(w, P(None, "model")), P("data")
    fn = jax.shard_map(
        nvfp4.accept_packed(lambda w, x: x @ w), mesh=mesh, in_specs=specs, out_specs=P("data", "model")
    )
    expected = assert_matches(lambda w, x: x @ w, w, x)
    assert jnp.allclose(jax.device_get(jax.jit(fn)(w, x)), expected, atol=1e-4)
