"""Adapters on the parts of a joined layer."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from decoders import random_decoder, strict_modes
from flax import nnx
from zoo import assert_close, assert_same_bits, normal

from jax_nvfp4 import nnx as nnx4


def adapted(quantized="self_attn", **patterns):
    """Returns the paths, within the attention, of the adapters that an abstract decoder gets."""

    def make(model):
        nnx4.quantize_model(model, include=quantized)
        nnx4.add_lora(model, 2, rngs=nnx.Rngs(0), **patterns)
        return nnx.state(model.layers[0].self_attn, nnx.LoRAParam)

    state = nnx.eval_shape(make, random_decoder(num_hidden_layers=1))
    return {path[-2] if "adapters" in path else path[0] for path, _ in nnx.to_flat_state(state)}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({}, "qkv_proj o_proj"),
        ({"include": "qkv_proj"}, "qkv_proj"),
        ({"include": "model.layers.0.self_attn.q_proj"}, "q_proj"),
        ({"include": ["q_proj", "k_proj", "v_proj"]}, "q_proj k_proj v_proj"),
        ({"include": re.compile("q_proj|v_proj")}, "q_proj v_proj"),
        ({"exclude": "k_proj"}, "q_proj v_proj o_proj"),
        ({"quantized": "mlp", "include": ["q_proj", "o_proj", "mlp"]}, "q_proj o_proj"),
        ({"quantized": "o_proj", "include": "self_attn"}, "o_proj"),
    ],
)
def test_patterns_name_parts(patterns, expected):
    assert adapted(**patterns) == set(expected.split())


def test_a_part_is_adapted_trained_and_merged_alone():
    model, x = random_decoder(num_hidden_layers=1), normal(3, 32)
    nnx4.quantize_model(model, include="qkv_proj")
    layer = model.layers[0].self_attn.qkv_proj
    base, weight = layer(x), nnx4.get_weight(layer)
    nnx4.add_lora(model, 2, alpha=6, include="k_proj", rngs=nnx.Rngs(0))
    for include in ("k_proj", "qkv_proj"):
        with pytest.raises(ValueError, match="has an adapter already"):
            nnx4.add_lora(model, 2, include=include, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="merge_lora"):
        nnx4.get_weight(layer)

    adapter = layer.adapters["k_proj"]
    adapter.lora_b[...] = jnp.asarray(normal(2, 16))
    hidden = 3 * x @ adapter.lora_a[...]
    expected = base.at[:, 32:48].add(hidden @ adapter.lora_b[...])
    with strict_modes():
        y = layer(x)
    assert_close(y, expected)
    gradients = nnx.grad(lambda layer: layer(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(layer)
    assert_close(gradients["adapters"]["k_proj"]["lora_b"][...], hidden.T @ np.ones((3, 16), np.float32))

    other = nnx.clone(layer)
    nnx4.merge_lora(other, method=None)
    assert type(other) is nnx.Linear
    assert_close(other(x), expected)
    nnx4.merge_lora(model)
    assert type(layer) is nnx4.Linear and not nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))
    assert_same_bits(nnx4.get_weight(layer).codes[:32], weight.codes[:32])
    assert np.linalg.norm(layer(x) - expected) < 0.2 * np.linalg.norm(base - expected)
