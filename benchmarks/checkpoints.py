"""Decoders of any shape with random weights: as an NVFP4 checkpoint, and in bf16 on the device."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_nvfp4 as nvfp4
from benchmarks import data
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import save_checkpoint
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import FP8Matrix
from jax_nvfp4.models._load import slots_of_decoder

# Says how the matrix at a path of the decoder is stored: "nvfp4", "fp8" or "dense".
Recipe = Callable[[str], str]


def _abstract(config: Mapping[str, Any]) -> models.Decoder:
    return nnx.eval_shape(lambda: models.Decoder(models.Config.from_dict(config), rngs=nnx.Rngs(0)))


def _kind(name: str) -> str:
    """Embeddings are as large as what the blocks add, so that different tokens go to different experts."""
    return "bfloat16" if "embed_tokens" in name else "dense"


def blocks_in_nvfp4(path: str) -> str:
    return "nvfp4" if path.startswith("layers.") else "dense"


def _matrix(form: str, n: int, k: int) -> Any:
    if form == "fp8":
        values = data.on_host("e4m3", (n, k))
        return FP8Matrix(values, np.asarray(data.FP8_SCALE), (n, k), np.dtype(jnp.bfloat16))
    leaves = {"codes": (n, k // 2), "block_scales": (n, k // 16), "scale_bits": (n,)}
    return nvfp4.NVFP4Array(*(data.on_host(*leaf) for leaf in leaves.items()))


def _tensors(config: Mapping[str, Any], recipe: Recipe) -> Iterator[tuple[str, Any]]:
    for slot in slots_of_decoder(_abstract(config)):
        rest, form = slot.shape[len(slot.stack) + 1 :], "dense" if slot.layout is None else recipe(slot.path)
        for names in slot.rows:
            for name, width in zip(names, slot.widths, strict=True):
                shape = (width, *rest)
                if form != "dense":
                    yield name, _matrix(form, *shape)
                else:
                    yield name, data.on_host(_kind(name), shape) if rest else np.ones(shape, slot.dtype)


def loaded(config: Mapping[str, Any], recipe: Recipe, period: int | None) -> tuple[models.Decoder, int]:
    """Writes a checkpoint and loads it. Returns the model, and the bytes of the checkpoint's tensors.

    With a `period`, only that many blocks go through the disk. They are then copied on the device to the full
    depth, each to its own memory, and the bytes are those of the full depth.
    """
    depth = config["num_hidden_layers"]
    written, repeats = {**config, "num_hidden_layers": period or depth}, depth // (period or depth)
    with tempfile.TemporaryDirectory() as parent:
        save_checkpoint(
            parent, _tensors(written, recipe), written | {"dtype": "bfloat16"}, max_shard_bytes=2**29
        )
        model, stored = models.load(parent, progress=False), Checkpoint(parent)
        size = sum(tensor.nbytes * (repeats if ".layers." in name else 1) for name, tensor in stored.items())
    if period:
        blocks, model.config = list(model.layers), models.Config.from_dict(config)
        for _ in range(repeats - 1):
            model.layers.extend(jax.device_put(blocks, may_alias=False))
    return model, size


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
