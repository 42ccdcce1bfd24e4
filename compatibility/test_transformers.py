"""transformers' Flax GPT-2 and T5, through their own `generate`."""

import jax
import jax.numpy as jnp
import pytest
import transformers

TOKENS = 2 + 15 * jnp.arange(16).reshape(2, 8)
SHARED = {"vocab_size": 256, "pad_token_id": 0, "eos_token_id": 1}
SEARCHES = {"greedy": {}, "top-k sampling": {"do_sample": True, "top_k": 5}, "beams": {"num_beams": 2}}


@pytest.fixture(autouse=True)
def clip_with_its_old_keywords(monkeypatch):
    """transformers 4.57 calls `jnp.clip` with keywords that JAX has since renamed."""
    clip = jnp.clip
    monkeypatch.setattr(
        jnp, "clip", lambda x, a_min=None, a_max=None, **new: clip(x, **{"min": a_min, "max": a_max} | new)
    )


def generating(model, search, **inputs):
    def forward(params, tokens):
        sequences = model.generate(
            tokens, params=params, max_new_tokens=4, prng_key=jax.random.key(0), **SEARCHES[search]
        ).sequences
        return sequences, model(tokens, params=params, **inputs).logits

    return forward


@pytest.mark.parametrize("search", SEARCHES)
def test_gpt2(search, check):
    config = transformers.GPT2Config(n_embd=64, n_head=4, n_layer=2, n_positions=32, bos_token_id=1, **SHARED)
    model = transformers.FlaxGPT2LMHeadModel(config)
    check(generating(model, search), model.params, TOKENS, not_multiplied=["wpe"])


@pytest.mark.parametrize("search", SEARCHES)
def test_t5(search, check):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    tied = search == "greedy"
    config = transformers.T5Config(decoder_start_token_id=0, tie_word_embeddings=tied, **sizes, **SHARED)
    model = transformers.FlaxT5ForConditionalGeneration(config)
    tables = ["relative_attention_bias", *([] if tied else ["shared"])]
    check(generating(model, search, decoder_input_ids=TOKENS), model.params, TOKENS, not_multiplied=tables)
