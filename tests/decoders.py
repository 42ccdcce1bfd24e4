"""Helpers for the tests of decoders."""

import json

import folders
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4 import models

LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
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
