"""Decoders of any shape with random weights: as an NVFP4 checkpoint, and in bf16 on the device."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_nvfp4 as nvfp4
from benchmarks import data
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import save_checkpoint
from jax_nvfp4.models._load import slots_of_decoder


def _abstract(config: Mapping[str, Any]) -> models.Decoder:
    return nnx.eval_shape(lambda: models.Decoder(models.Config.from_dict(config), rngs=nnx.Rngs(0)))


def _kind(name: str) -> str:
    """Embeddings are as large as what the blocks add, so that different tokens go to different experts."""
    return "bfloat16" if "embed_tokens" in name else "dense"


def _tensors(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for slot in slots_of_decoder(_abstract(config)):
        rest = slot.shape[len(slot.stack) + 1 :]
        for names in slot.rows:
            for name, width in zip(names, slot.widths, strict=True):
                if slot.layout is not None and slot.path.startswith("layers."):
                    leaves = {"codes": (width, rest[0] // 2), "block_scales": (width, rest[0] // 16)}
                    leaves["scale_bits"] = (width,)
                    yield name, nvfp4.NVFP4Array(*(data.on_host(*leaf) for leaf in leaves.items()))
                else:
                    shape = (width, *rest)
                    yield name, data.on_host(_kind(name), shape) if rest else np.ones(shape, slot.dtype)


def write_nvfp4(folder: Path, config: Mapping[str, Any]) -> None:
    """Writes a checkpoint whose blocks' matrices are NVFP4. The embedding and the head are dense."""
    save_checkpoint(folder, _tensors(config), {**config, "dtype": "bfloat16"}, max_shard_bytes=2**29)


def dense(config: Mapping[str, Any]) -> models.Decoder:
    def random(path: Any, leaf: Any) -> jax.Array:
        if leaf.ndim == 1:
            return jax.device_put(np.ones(leaf.shape, leaf.dtype))
        kind = _kind(jax.tree_util.keystr(path))
        first = data.shared((kind, leaf.shape), lambda: jax.device_put(data.on_host(kind, leaf.shape)))
        originals.append(first)
        return jnp.copy(first)

    originals: list[jax.Array] = []  # Keeps each shape on the device, from where copies are quick.
    return jax.tree.map_with_path(random, _abstract(config))
