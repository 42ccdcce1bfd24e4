"""The Linen swap and `Dense`, and Equinox, which needs neither."""

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import traverse_util
from zoo import D, assert_close, assert_same_bits, distance, filled, normal, rounded

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4

pytestmark = pytest.mark.filterwarnings("error:The packed weight")
X = normal(2, 3, D)


def shapes_of(module, *args):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *args))


def twin(variables, **axes):
    """`axes` gives the contracting and batch axes by layer name, where they are not `Dense`'s."""
    return traverse_util.path_aware_map(
        lambda path, a: rounded(a, *axes.get(path[-2], ())) if path[-1] == "kernel" else a, variables
    )


def apply(module, variables, **options):
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda variables: module.apply(variables, X, **options))(variables)


class Doubled(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Everything(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        shared = Doubled(D)
        x = nn.MultiHeadAttention(2)(shared(shared(x)))
        x = nn.Einsum((2, D, 16), "btd,ndh->bthn", name="heads")(x)
        x = nn.DenseGeneral(D, axis=(-1, -2), name="general")(x)
        x = nn.DenseGeneral(D, batch_dims=0, name="batched")(x)
        return nn.Dropout(0.5, deterministic=not train)(nn.jit(nn.Dense)(D, use_bias=False)(x))


def test_every_kind_of_layer():
    module = Everything()
    variables = filled(shapes_of(module, X))
    dense = twin(variables, out=[(0, 1)], heads=[(1,)], general=[(0, 1)], batched=[(1,), (0,)])
    expected = apply(module, dense)  # This fills the cache of nn.jit, which the swap must see through.
    swapped, packed = linen4.quantize_model(module, variables, X, train=True)
    assert isinstance(swapped, Everything)
    assert (len(swapped.nvfp4_report.swapped), swapped.nvfp4_report.skipped) == (9, ())
    assert {path[-1] for path in traverse_util.flatten_dict(packed["params"])} == {"bias"}
    assert_close(apply(swapped, packed), expected)
    assert jax.tree.structure(shapes_of(swapped, X)) == jax.tree.structure(packed)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(D, name="layer")(x)), None


class Scanned(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            nn.remat(Block), variable_axes={"params": self.axis}, split_rngs={"params": True}, length=2
        )
        return scan(name="blocks")(x, None)[0]


@pytest.mark.parametrize("axis", [0, 1])
def test_scan_and_remat(axis):
    module = Scanned(axis)
    variables = filled(shapes_of(module, X))
    swapped, packed = linen4.quantize_model(module, variables, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert_close(apply(swapped, packed), apply(module, twin(variables, layer=[(1 - axis,), (axis,)])))


def test_training_reaches_params_alone():
    module = Scanned()
    variables = filled(shapes_of(module, X))
    swapped, packed = linen4.quantize_model(module, variables, X)

    def gradient(module, variables):
        return jax.grad(lambda params: apply(module, {**variables, "params": params}).var())(
            variables["params"]
        )

    ours, theirs = gradient(swapped, packed), gradient(module, twin(variables, layer=[(1,), (0,)]))
    assert_close(ours["blocks"]["layer"]["bias"], theirs["blocks"]["layer"]["bias"])
    optimizer = optax.adamw(0.1)
    updates, _ = jax.eval_shape(optimizer.update, ours, optimizer.init(ours), packed["params"])
    assert [leaf.shape for leaf in jax.tree.leaves(updates)] == [(2, D)]
    with pytest.raises(ValueError, match="Pass the 'nvfp4' collection"):
        swapped.apply({"params": packed["params"]}, X)


class Coder(nn.Module):
    def setup(self):
        self.encoder, self.decoder, self.norm = nn.Dense(D), nn.Dense(D), nn.BatchNorm(False)

    def encode(self, x):
        return self.norm(self.encoder(x))

    def __call__(self, x):
        return self.decoder(self.encode(x))


def test_methods_mutable_collections_and_swapping_again():
    module = Coder()
    variables = flax.core.freeze(filled(shapes_of(module, X)))
    half, half_packed = linen4.quantize_model(module, variables, X, apply_method="encode")
    assert [(line.path, line.note) for line in half.nvfp4_report.skipped] == [
        ("decoder", "the example arguments never reach it")
    ]
    swapped, packed = linen4.quantize_model(half, half_packed, X)
    assert isinstance(packed, flax.core.FrozenDict) and len(swapped.nvfp4_report.swapped) == 2
    again, packed_again = linen4.quantize_model(swapped, packed, X, exclude="encoder")
    assert again is swapped
    assert_same_bits(packed_again, packed)

    y, state = apply(swapped, packed, method=Coder.encode, mutable=True)
    expected, expected_state = apply(module, twin(variables), method=Coder.encode, mutable=True)
    assert_close(y, expected)
    assert_close(state["batch_stats"]["norm"]["mean"], expected_state["batch_stats"]["norm"]["mean"])
    assert_same_bits(flax.core.freeze(state["nvfp4"]), packed["nvfp4"])
    assert_same_bits(flax.serialization.from_bytes(packed, flax.serialization.to_bytes(packed)), packed)


class Awkward(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(D, name="odd")(x[..., :3]) + nn.Embed(4, D, name="embed")(jnp.array(0))
        x = nn.Conv(D, 1, name="conv")(nn.WeightNorm(nn.Dense(D, name="normed"))(x))
        x = nn.Dense(D, name="hooked", dot_general=lambda *a, **k: jax.lax.dot_general(*a, **k))(x)
        x = nn.Dense(D, name="tied")(x) @ self.variables["params"]["tied"]["kernel"].T
        return nn.Dense(D, name="last")(nn.Dense(D, name="plain")(x))


def test_abstract_variables_patterns_and_reasons():
    module = Awkward()
    variables = shapes_of(module, X)
    swapped, packed = linen4.quantize_model(module, variables, X, exclude="last")
    assert packed["nvfp4"]["plain"]["kernel"]["codes"] == jax.ShapeDtypeStruct((D, D // 2), jnp.uint8)
    assert {line.path: line.note for line in swapped.nvfp4_report.skipped} == {
        "conv": "it goes into conv_general_dilated, and into no product",
        "embed": "embeddings are swapped only if included",
        "last": "excluded by 'last'",
        "normed": "it goes into mul, and into no product",
        "odd": "it has an odd number of inputs (3)",
        "tied": "its products contract different axes of it",
    }
    with pytest.raises(ValueError, match="matches no layer"):
        linen4.quantize_model(module, variables, X, include="nothing")
    with pytest.raises(ValueError, match=r"Nothing would be packed(.|\n)*odd number of inputs"):
        linen4.quantize_model(module, variables, X, include="odd")


@pytest.mark.parametrize("quantize_x", [False, True])
def test_dense_has_the_variables_of_a_swapped_one(quantize_x):
    options = {"kernel_init": lambda key, shape, dtype: normal(*shape), "bias_init": nn.initializers.ones}
    ours, stock = linen4.Dense(D, quantize_x=quantize_x, **options), nn.Dense(D, **options)
    variables = ours.init(jax.random.key(0), X)
    swapped, packed = linen4.quantize_model(stock, stock.init(jax.random.key(0), X), X, quantize_x=quantize_x)
    assert_same_bits(variables, packed)
    expected = nvfp4.matmul(X, nvfp4.quantize(normal(D, D)), jnp.ones(D), quantize_x=quantize_x)
    assert_close(apply(ours, variables), expected)
    assert_close(apply(swapped, packed), expected)


def test_equinox_through_tree_at():
    model = filled(eqx.filter_eval_shape(eqx.nn.Linear, D, D, key=jax.random.key(0)))
    swapped = eqx.tree_at(lambda m: m.weight, model, nvfp4.quantize(model.weight, axis=-1))
    dense = eqx.tree_at(lambda m: m.weight, model, rounded(model.weight, (1,)))
    step = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: jnp.square(jax.vmap(m)(X[0])).sum()))
    (loss, gradient), (dense_loss, dense_gradient) = step(swapped), step(dense)
    assert_close(loss, dense_loss)
    assert_close(gradient.bias, dense_gradient.bias)
    assert not jax.tree.leaves(gradient.weight)
    assert_same_bits(eqx.apply_updates(swapped, gradient).weight, swapped.weight)


class Raw(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.with_logical_partitioning(nn.initializers.normal(), ("heads", "embed", None))
        x = jnp.einsum("btd,hdn->bthn", x, self.param("heads", init, (2, D, 16))).reshape(x.shape)
        gate = jax.lax.top_k(x @ self.param("router", nn.initializers.normal(), (D, 4)), 1)[0]
        table = self.param("table", nn.initializers.normal(), (D, D))
        return nn.Dense(D)(gate * x + table[jnp.arange(3)]) @ table.T

    def branching(self, x):
        return self(x if x.sum() > 1e9 else -x)


def test_raw_params_are_packed_but_tables_and_routers_only_on_request():
    module = Raw()
    variables = filled(shapes_of(module, X))
    swapped, packed = linen4.quantize_model(module, variables, X)
    assert [line.path for line in swapped.nvfp4_report.swapped] == ["Dense_0", "heads"]
    assert [line.path for line in swapped.nvfp4_report.skipped] == ["router", "table"]
    assert packed["nvfp4"]["heads"]["codes"].names == ("heads", "embed")
    swapped, packed = linen4.quantize_model(swapped, packed, X, include="table")

    dense = twin(nn.unbox(variables))
    dense["params"] |= {name: rounded(dense["params"][name], (1,)) for name in ("heads", "table")}
    assert_close(apply(swapped, packed), apply(module, dense))
    assert_close(apply(swapped, nn.unbox(packed)), apply(module, dense))
    with pytest.warns(RuntimeWarning, match="cannot be traced"):
        assert_close(swapped.apply(packed, X, method="branching"), module.apply(dense, -X))


def test_calibration_beats_mse_on_unseen_inputs():
    mixing = normal(D, D, seed=9) * jnp.geomspace(1, 0.01, D)[:, None]
    x, *batches = (normal(256, D, seed=seed) @ mixing for seed in range(3))
    module = Scanned()
    variables = filled(shapes_of(module, x))
    plain, calibrated = (linen4.quantize_model(module, variables, x, calibration=c) for c in (None, batches))
    assert calibrated[0].nvfp4_report.swapped[0].method == "gptq"
    before, after = (distance(m.apply(v, x), module.apply(variables, x)) for m, v in (plain, calibrated))
    assert after < 0.8 * before


class Narrowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", nn.initializers.normal(), (D, D)).astype(jnp.bfloat16)


def test_a_cast_to_16_bits_on_the_way_changes_no_value():
    swapped, packed = linen4.quantize_model(Narrowing(), filled(shapes_of(Narrowing(), X)), X)
    dense = nvfp4.dequantize(nvfp4.NVFP4Array(**packed["nvfp4"]["w"]), jnp.float32).T
    assert_close(apply(swapped, packed), apply(Narrowing(), {"params": {"w": dense}}))
