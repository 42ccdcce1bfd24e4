"""Helpers for the tests of decoders."""

import contextlib
import json
from pathlib import Path

import folders
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

from jax_nvfp4 import models

FAMILIES = Path(__file__).parent / "data" / "families"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Changes to LLAMA that give each other kind of cache.
SLIDING = {"model_type": "mistral", "sliding_window": 7}
DELTA_NET = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
LONGROPE = {
    "model_type": "phi3",
    "original_max_position_embeddings": 30,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [5] * 8},
}


def random_decoder(dtype=jnp.float32, **changes):
    """Makes a small decoder from NumPy's random numbers, which need no compilation."""
    config, rng = models.Config.from_dict(LLAMA | changes), np.random.default_rng(0)

    def draw(leaf):
        values = rng.normal(size=leaf.shape) * 0.3 + (leaf.ndim == 1)
        return jax.device_put(values.astype(leaf.dtype))

    return jax.tree.map(draw, nnx.eval_shape(lambda: models.Decoder(config, dtype=dtype, rngs=nnx.Rngs(0))))


@jax.jit
def logits(model, *inputs):
    with jax.default_matmul_precision("highest"):
        return model(*inputs)


def damaged_copy(parent):
    """Copies the dense checkpoint, with a tokenizer, and with a NaN in its final norm."""
    folder = folders.add_tokenizer(folders.copy("llama_source_bf16", parent))
    tensors = folders.read_raw(folder)
    tensors["model.norm.weight"][3] = np.nan
    folders.write_raw(folder, tensors)
    return folder


def write_byte_fallback_tokenizer(folder):
    """Writes a tokenizer like Llama 2's, which spells what its vocabulary lacks as one token a byte."""
    vocab = {f"<0x{i:02X}>": i for i in range(256)} | {"▁": 256, "a": 257, "▁b": 258}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    definition = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor"]) | {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def expected(family):
    return load_file(FAMILIES / family / "expected.safetensors")


def greedy(model, prompts, count, **options):
    with jax.default_matmul_precision("highest"):
        return models.generate(model, prompts, count, stop_tokens=(), **options)


def assert_greedy(model, prompts, tokens):
    """Checks each new token against a pass with no cache over the sequence before it."""
    sequences = [
        [*prompt, *new[:i]] for prompt, new in zip(prompts, tokens, strict=True) for i in range(len(new))
    ]
    lengths = np.array([len(sequence) for sequence in sequences])
    ids = np.array([np.pad(sequence, (0, lengths.max() - len(sequence))) for sequence in sequences])
    scores = np.asarray(logits(model, ids, np.arange(ids.shape[1]) < lengths[:, None]))
    np.testing.assert_array_equal(np.ravel(tokens), scores[np.arange(len(ids)), lengths - 1].argmax(-1))


@contextlib.contextmanager
def strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        yield
