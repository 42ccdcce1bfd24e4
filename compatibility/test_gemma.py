"""Google's `gemma`."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from gemma import gm

SIZES = {
    "num_embed": 256,
    "embed_dim": 64,
    "hidden_dim": 96,
    "num_heads": 4,
    "head_dim": 16,
    "vision_encoder": None,
}
EXPERTS = {
    "num_experts": 4,
    "top_k_experts": 2,
    "expert_dim": 32,
    "moe_dense_hidden_dim": 96,
    "global_key_size": 32,
}
MODELS = {
    "gemma2": (gm.nn.Gemma2_2B, {"num_kv_heads": 4}),
    "gemma3": (gm.nn.Gemma3_270M, {"num_kv_heads": 2}),
    "gemma4-moe": (gm.nn.Gemma4_26B_A4B, {"num_kv_heads": 2, **EXPERTS}),
}


@pytest.mark.parametrize("name", MODELS)
def test_gemma(name, check):
    family, options = MODELS[name]
    layers = family.config.attention_types[4:6]  # A local and a global one.
    config = dataclasses.replace(family.config, attention_types=layers, **SIZES, **options)
    model, tokens = family(config=config, dtype=jnp.float32), 1 + 31 * jnp.arange(8)[None]
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    check(
        lambda variables, tokens: model.apply(variables, tokens).logits, variables, tokens, not_multiplied=[]
    )
