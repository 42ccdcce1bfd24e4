"""Tunix's Qwen3, dense and with experts."""

import jax.numpy as jnp
import pytest
from flax import nnx
from tunix.models.qwen3 import model as qwen3

SIZES = {
    "vocab_size": 256,
    "embed_dim": 64,
    "hidden_dim": 96,
    "num_heads": 4,
    "head_dim": 16,
    "num_kv_heads": 2,
}
OPTIONS = {
    "qwen3": {},
    "qwen3, tied": {"use_tied_embedding": True},
    "qwen3-moe": {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_tunix(name, check):
    config = qwen3.ModelConfig(num_layers=2, rope_theta=10_000, norm_eps=1e-6, **SIZES, **OPTIONS[name])
    model, positions = qwen3.Qwen3(config, rngs=nnx.Rngs(0)), jnp.arange(8)[None]
    args = 31 * positions, positions, model.init_cache(1, 16, jnp.float32), jnp.tri(8, 16, dtype=bool)[None]
    untied = [] if config.use_tied_embedding else ["input_embedding"]
    check(lambda model, *args: model(*args), model, *args, not_multiplied=untied)
