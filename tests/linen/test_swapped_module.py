"""A swapped Linen module works wherever the dense one did."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import traverse_util
from zoo import D, assert_close, assert_same_bits, distance, filled, normal, rounded

from jax_nvfp4 import linen as linen4

pytestmark = pytest.mark.filterwarnings("error:The (model reads|packed weight)")
X = normal(4, D)


class Coder(nn.Module):
    rate: float = 0.0

    def setup(self):
        self.encoder, self.decoder = nn.Dense(D), nn.Dense(D)
        self.norm, self.dropout = nn.BatchNorm(), nn.Dropout(self.rate, deterministic=False)

    def encode(self, x, train=False):
        return self.norm(self.encoder(x), use_running_average=not train)

    def __call__(self, x, train=False):
        return self.decoder(self.dropout(self.encode(x, train)))


class Parent(nn.Module):
    child: nn.Module

    @nn.compact
    def __call__(self, x, **options):
        return self.child(self.child(x, **options), **options)


def swap(module):
    """The swapped module, its variables, and dense variables with the same values."""
    variables = filled(jax.eval_shape(module.init, jax.random.key(0), X))
    variables |= {name: jax.tree.map(jnp.abs, tree) for name, tree in variables.items() if name != "params"}
    twin = traverse_util.path_aware_map(lambda path, a: rounded(a) if path[-1] == "kernel" else a, variables)
    return *linen4.quantize_model(module, variables, X), twin


def nested(variables):
    return {collection: {"child": tree} for collection, tree in variables.items()}


@pytest.mark.parametrize(
    "module", [Coder(), nn.Sequential([nn.Dense(D), jnp.tanh, nn.Dense(D)])], ids=["setup", "fields"]
)
def test_as_a_submodule(module):
    swapped, packed, twin = swap(module)
    assert_close(jax.jit(Parent(swapped).apply)(nested(packed), X), Parent(module).apply(nested(twin), X))
    fresh = jax.eval_shape(Parent(swapped).init, jax.random.key(0), X)
    assert jax.tree.structure(fresh) == jax.tree.structure(nested(packed))


def test_a_submodule_updates_its_state():
    swapped, packed, twin = swap(Coder())
    options = {"train": True, "mutable": "batch_stats"}
    ours = Parent(swapped).apply(nested(packed), X, **options)
    theirs = Parent(Coder()).apply(nested(twin), X, **options)
    jax.tree.map(lambda a, b: assert_close(a, b, 2e-3), ours, theirs)


def test_bound_and_cloned():
    swapped, packed, twin = swap(Coder())
    expected = Coder().apply(twin, X, method="encode")
    assert_close(swapped.bind(packed).encode(X), expected)
    assert_close(swapped.apply(packed, X, method=swapped.encode), expected)
    dropping = swapped.clone(rate=0.5).bind(packed, rngs={"dropout": jax.random.key(0)})
    assert distance(dropping(X), dropping(X)) > 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_pickled(duplicate):
    swapped, packed, _ = swap(Coder())
    other = duplicate(swapped)
    assert isinstance(other, Coder) and other.nvfp4_report == swapped.nvfp4_report
    assert_same_bits(other.apply(packed, X), swapped.apply(packed, X))


def test_eager_calls_share_one_trace():
    traces = []
    swapped, packed, _ = swap(nn.Sequential([nn.Dense(D), lambda x: traces.append(x) or x]))
    traces.clear()
    assert_same_bits(swapped.apply(packed, X), swapped.apply(packed, X))
    assert len(traces) == 1


def test_new_dense_params_are_used_or_refused():
    swapped, packed, twin = swap(nn.Dense(D))
    new = {"params": jax.tree.map(jnp.negative, twin["params"])}
    assert_close(swapped.apply(new, X), nn.Dense(D).apply(new, X))
    for module in swapped, linen4.Dense(D):
        with pytest.raises(ValueError, match="'params'"):
            module.apply(packed | new, X)
    again, repacked = linen4.quantize_model(swapped, new, X)
    assert_close(again.apply(repacked, X), -swapped.apply(packed, X))


def test_an_unknown_quantize_x_is_refused():
    with pytest.raises(ValueError, match="quantize_x must be"):
        jax.eval_shape(linen4.Dense(D, quantize_x="no").init, jax.random.key(0), X)
