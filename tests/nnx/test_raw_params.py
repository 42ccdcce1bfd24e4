"""With example arguments, `quantize_model` also packs the raw parameters that a model multiplies by."""

import pickle

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from meshes import mesh_of, place
from zoo import D, Scanned, assert_close, assert_same_bits, build, call, distance, normal, rounded, twin

import jax_nvfp4 as nvfp4
from jax_nvfp4 import nnx as nnx4

pytestmark = pytest.mark.filterwarnings("error:The (model reads|packed weight)")
X, IDS = normal(4, D), jnp.arange(4)


def param(*shape, **metadata):
    return nnx.Param(jnp.zeros(shape), **metadata)


class Heads(nnx.Module):
    def __init__(self):
        self.w = param(2, D, 16)

    def __call__(self, x):
        return jnp.einsum("td,hdn->thn", x, self.w[...]).reshape(x.shape)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.heads, self.linear = Heads(), nnx.Linear(D, D, rngs=rngs)
        self.named = nnx.data({"out": param(D, D)})
        self.offset = param(1, D)

    def __call__(self, x, *, negate=False):
        y = self.named["out"] @ self.linear(jnp.tanh(self.heads(x + self.offset))).T
        return -y if negate else y

    def project(self, x):
        return self.named["out"] @ x.T


def swapped_and_twin():
    model, dense = build(Model), twin(build(Model))
    dense.heads.w[...] = rounded(dense.heads.w[...], (1,))
    dense.named["out"][...] = rounded(dense.named["out"][...], (1,))
    return model, dense, nnx4.quantize_model(model, X)


def test_raw_parameters_are_packed_beside_stock_layers():
    model, dense, report = swapped_and_twin()
    assert [line.path for line in report.swapped] == ["heads.w", "linear", "named.out"]
    assert [(line.path, line.note) for line in report.skipped] == [
        ("offset", "it goes into add, and into no product")
    ]
    assert isinstance(model, Model) and type(model.linear) is nnx4.Linear
    assert [a.shape for a in jax.tree.leaves(nnx.state(model, nnx.Param))] == [(D,), (1, D)]
    expected = call(dense, X)
    with jax.default_matmul_precision("highest"):
        assert_close(model(X, negate=True), -expected)
        assert_close(jax.jit(lambda x: model(x))(X), expected)
        assert_close(jax.jit(lambda model: model(X))(model), expected)
        assert_close(model.heads(X), dense.heads(X))
    assert_close(call(nnx.merge(*nnx.split(model)), X), expected)
    assert "nvfp4_dequantize" not in str(jax.make_jaxpr(lambda x: model(x))(X))


def test_gradients_reach_what_stayed_dense():
    model, dense, _ = swapped_and_twin()
    ours, theirs = (nnx.jit(nnx.grad(lambda m: call(m, X).var()))(m) for m in (model, dense))
    assert_close(ours["offset"][...], theirs["offset"][...])
    assert_close(ours["linear"]["bias"][...], theirs["linear"]["bias"][...])


def test_stored_swapped_again_and_pickled(tmp_path):
    model, _, _ = swapped_and_twin()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(model))
    restored = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    nnx4.quantize_model(restored, jax.ShapeDtypeStruct(X.shape, X.dtype))
    nnx.update(restored, ocp.StandardCheckpointer().restore(tmp_path / "saved", nnx.state(restored)))
    assert not nnx4.quantize_model(restored, X).swapped
    assert_same_bits(restored, model)
    assert_same_bits(pickle.loads(pickle.dumps(model.heads))(X), model.heads(X))


def test_another_method_is_right_and_warned():
    model, dense, _ = swapped_and_twin()
    with pytest.warns(UserWarning, match="dequantized on every call"):
        assert_close(model.project(X), dense.project(X))
    with pytest.warns(UserWarning, match="dequantized on every call"):
        assert_close(model(X, negate=jnp.array(True)), -dense(X), 2e-3)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.w, self.drifting, self.calls = param(D, D), param(D, D), 0
        self.norm, self.dropout = nnx.BatchNorm(D, rngs=rngs), nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        self.calls += 1
        self.drifting[...] = x.T @ x / D
        self.inputs = nnx.Intermediate(x)
        return self.dropout(self.norm(x @ self.w @ self.drifting), rngs=rngs)


def test_a_call_changes_what_it_changed_before():
    model, dense = build(Stateful), build(Stateful)
    dense.w[...] = rounded(dense.w[...])
    rngs, dense_rngs = nnx.Rngs(1), nnx.Rngs(1)
    report = nnx4.quantize_model(model, X, rngs=rngs)
    assert (report.skipped[0].path, model.calls) == ("drifting", 0)
    for run in lambda model, rngs: model(X, rngs), nnx.jit(lambda model, rngs: model(X, rngs=rngs)):
        assert_close(run(model, rngs), run(dense, dense_rngs), 5e-3)
    assert model.calls == 2 and (model.inputs[...] == X).all()
    assert_close(model.norm.mean[...], dense.norm.mean[...], 5e-3)
    assert_close(model.drifting[...], dense.drifting[...], 5e-3)
    assert rngs.default.count[...] == dense_rngs.default.count[...] == 2


class Language(nnx.Module):
    def __init__(self, rngs, stock=False):
        self.embed = nnx.Embed(64, D, rngs=rngs) if stock else nnx.Dict(embedding=param(64, D))
        self.router, self.experts = param(D, 4), param(4, D, D)

    def __call__(self, ids):
        x = self.embed.embedding[...][ids]
        gates = jax.nn.one_hot(jax.lax.top_k(x @ self.router, 1)[1][:, 0], 4)
        x = (gates[..., None] * jnp.einsum("td,edn->ten", x, self.experts[...])).sum(1)
        return x @ self.embed.embedding[...].T


@pytest.mark.parametrize("stock", [False, True])
def test_tied_heads_and_routers_are_packed_only_on_request(stock):
    model, dense = (build(lambda rngs: Language(rngs, stock)) for _ in range(2))
    notes = {line.path: line.note for line in nnx4.quantize_model(model, IDS).skipped}
    assert (
        "only if included" in notes["embed.embedding" if not stock else "embed"]
        and "router" in notes["router"]
    )
    assert len(nnx4.quantize_model(model, IDS, include="*").swapped) == 1
    dense.embed.embedding[...] = rounded(dense.embed.embedding[...], (1,))
    dense.experts[...] = rounded(dense.experts[...], (1,))
    assert_close(call(model, IDS), call(dense, IDS))
    assert len(nnx4.quantize_model(model, IDS, include="router").swapped) == 1


def test_a_scan_over_params_alone_keeps_working():
    model = build(lambda rngs: Scanned(rngs, axes=nnx.StateAxes({nnx.Param: 0, ...: None})))
    dense = twin(model, contracting=(1,), batch=(0,))
    assert len(nnx4.quantize_model(model, X).swapped) == 2
    assert_close(call(model, X), call(dense, X))


class Stacked(nnx.Module):
    def __init__(self, rngs):
        self.layers, self.first, self.last = nnx.vmap(lambda _: Heads())(jnp.arange(2)), Heads(), Heads()
        self.last.w = self.first.w

    def __call__(self, x):
        scan = nnx.scan(lambda x, layer: x + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.last(scan(self.first(x), self.layers))


def test_stacked_and_shared_raw_parameters():
    model, dense = build(Stacked), build(Stacked)
    dense.layers.w[...] = rounded(dense.layers.w[...], (2,), (0,))
    dense.first.w[...] = rounded(dense.first.w[...], (1,))
    assert len(nnx4.quantize_model(model, X).swapped) == 2
    assert model.first.w is model.last.w
    assert_close(call(model, X), call(dense, X))


class Narrowing(Heads):
    def __call__(self, x):
        return jnp.einsum("td,hdn->thn", x, self.w[...].astype(jnp.bfloat16))


def test_a_cast_to_16_bits_on_the_way_changes_no_value():
    model, dense = build(lambda _: Narrowing()), Narrowing()
    nnx4.quantize_model(model, X)
    dense.w[...] = model.w.dense()
    assert_close(call(model, X), call(dense, X))


def test_calibration_serves_both_kinds():
    mixing = normal(D, D, seed=9) * jnp.geomspace(1, 0.01, D)[:, None]
    x, *batches = (normal(256, D, seed=seed) @ mixing for seed in range(3))
    expected, plain, calibrated = call(build(Model), x), build(Model), build(Model)
    nnx4.quantize_model(plain, x)
    report = nnx4.quantize_model(calibrated, x, calibration=batches)
    assert [line.method for line in report.swapped] == ["gptq"] * 3
    assert distance(call(calibrated, x), expected) < 0.8 * distance(call(plain, x), expected)


def test_activation_options():
    model = build(lambda _: Heads())
    weight = nvfp4.quantize(model.w[...].transpose(1, 0, 2).reshape(D, D))
    with pytest.raises(ValueError, match="raw parameter"):
        nnx4.quantize_model(model, X, calibration=[X], quantize_x="static")
    nnx4.quantize_model(model, X, quantize_x=True)
    assert_close(call(model, X), nvfp4.matmul(X, weight, quantize_x=True))
    with pytest.raises(ValueError, match="raw parameter"):
        nnx4.configure(model, quantize_x="static")


def test_a_stock_layer_that_is_raw_takes_no_pre_quant_scale():
    class Reading(nnx.Module):
        def __init__(self, rngs):
            self.up = nnx.Linear(D, D, rngs=rngs)

        def __call__(self, x):
            return self.up(x) + x @ self.up.kernel[...]

    model = build(Reading)
    nnx4.quantize_model(model, X)
    before = nnx.clone(model)
    with pytest.raises(ValueError, match="raw parameter, which takes no pre_quant_scale"):
        nnx4.set_weight(model.up, nvfp4.quantize(normal(D, D)), pre_quant_scale=jnp.full(D, 2.0))
    assert_same_bits(model, before)


def test_a_raw_parameter_is_adapted_and_merged():
    model = build(lambda _: Heads())
    nnx4.quantize_model(model, X)
    base = call(model, X)
    nnx4.add_lora(model, 2, alpha=6, rngs=nnx.Rngs(0))
    model.w.lora_b[...] = normal(2, D) / 8
    hidden = 3 * X @ model.w.lora_a[...]
    expected = base + hidden @ model.w.lora_b[...]
    assert_close(call(model, X), expected)
    gradients = nnx.grad(lambda model: model(X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    assert_close(gradients["w"]["lora_b"][...], hidden.T @ jnp.ones_like(base))

    dense = nnx.clone(model)
    nnx4.merge_lora(dense, method=None)
    assert_close(call(dense, X), expected)
    nnx4.merge_lora(model)
    assert model.w.lora is None
    assert jnp.linalg.norm(call(model, X) - expected) < 0.3 * jnp.linalg.norm(base - expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_parameter_stays_sharded(kind):
    mesh, model = mesh_of(kind, shape=(4, 2)), build(lambda _: Heads())
    expected = jnp.einsum("td,hdn->thn", X, rounded(model.w[...], (1,)), precision="highest").reshape(X.shape)
    model.w.set_value(place(model.w[...], mesh, "model"))
    model.w.set_metadata(out_sharding=("model", None, None))
    with jax.set_mesh(mesh):
        x = place(X, mesh, "data")
        nnx4.quantize_model(model, x)
        assert model.w.codes[...].addressable_shards[0].data.shape == (16, 16)
        assert_close(call(model, x), expected)


def test_include_may_be_an_iterator():
    report = nnx4.quantize_model(build(Language), IDS, include=iter(["router", "experts"]))
    assert [line.path for line in report.swapped] == ["experts", "router"]
