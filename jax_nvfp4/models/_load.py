"""The decoder from a Hugging Face folder."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import DTypeLike

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.validation import float_dtype
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import CONFIG, Location, read_json
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import NVFP4Weight, split_name
from jax_nvfp4.models._config import Config, Fields
from jax_nvfp4.models._decoder import FUSED, Decoder
from jax_nvfp4.models._fill import fill_from
from jax_nvfp4.models._slots import Slot, Source, slots_of

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(
    path_or_repo: Location,
    *,
    dtype: DTypeLike | None = None,
    fuse: bool | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Decoder:
    """A Llama, Qwen3 or Qwen3-MoE model with its layers as they are stored: dense or NVFP4.

    Args:
        path_or_repo: A folder, or a Hugging Face name such as `"owner/model"`.
        dtype: The dtype of activations and dense weights. By default the config's.
        fuse: Whether q/k/v and gate/up become single layers where they are stored alike, which is faster.
            By default they do, except on a mesh, where splitting their result would need communication.
        mesh: Shards the weights for tensor parallelism over this mesh's last axis, as an Auto axis.
        progress: Whether to show a progress bar.

    Raises:
        CheckpointError: A file is damaged, or asks for something that is not implemented.
    """
    checkpoint = Checkpoint(path_or_repo)
    dtype = checkpoint.dtype if dtype is None else float_dtype("dtype", dtype)
    config = _read_config(checkpoint)
    duplicate_head = config.tied_head and _is_same_tensor(checkpoint, _EMBEDDING, _HEAD)
    only_head = config.tied_head and _HEAD in checkpoint and _EMBEDDING not in checkpoint
    # Exporters that quantize a tied head write it out, and still call it tied.
    if _HEAD in checkpoint and not duplicate_head and not only_head:
        config = dataclasses.replace(config, tied_head=False)

    def rename(path: str) -> Source:
        return "lm_head" if only_head and path == "embed_tokens" else _source_of(config, path)

    fused = _fusable(config, checkpoint) if (mesh is None if fuse is None else fuse) else set()
    model = nnx.eval_shape(lambda: Decoder(config, dtype=dtype, fuse=fused, rngs=nnx.Rngs(0)))
    if mesh is not None:
        _shard(slots_of(model, rename), mesh)
    fill_from(model, checkpoint, rename, _HEAD if duplicate_head else None, progress)
    return model


def _read_config(checkpoint: Checkpoint) -> Config:
    if not checkpoint.config:
        raise CheckpointError(f"{checkpoint.folder / CONFIG} is missing or empty")
    config = Config.from_dict(checkpoint.config, checkpoint.folder / CONFIG)
    file = checkpoint.folder / "generation_config.json"
    stop_tokens = dict.fromkeys(Fields(read_json(file), file).indices("eos_token_id") + config.stop_tokens)
    # Before a model is built from counts that may lie.
    needed = [f"model.layers.{config.num_layers - 1}.input_layernorm.weight"]
    if config.mixture is not None:
        last = min(config.mixture.num_experts - 1, len(checkpoint))
        needed += [f"model.layers.{i}.mlp.experts.{last}.down_proj.weight" for i in config.mixture.layers]
    for name in needed:
        if name not in checkpoint:
            raise CheckpointError(f"{checkpoint.folder} has no tensor {name!r}, which {CONFIG} calls for")
    return dataclasses.replace(config, stop_tokens=tuple(stop_tokens))


def _is_same_tensor(checkpoint: Checkpoint, *names: str) -> bool:
    if not all(name in checkpoint for name in names):
        return False
    first, second = (checkpoint[name].stored for name in names)
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype.itemsize == 1:
        return False
    return first.has_bytes_of(second)


def _source_of(config: Config, path: str) -> Any:
    """Where Hugging Face keeps the layer at a decoder's `path`."""
    prefix, layer = split_name(path if path == "lm_head" else f"model.{path}")
    parts = FUSED.get(layer, (layer,))
    if config.mixture is not None and prefix.endswith(".experts."):
        return [tuple(f"{prefix}{i}.{part}" for part in parts) for i in range(config.mixture.num_experts)]
    return tuple(prefix + part for part in parts)


def slots_of_decoder(model: Decoder) -> list[Slot]:
    return slots_of(model, functools.partial(_source_of, model.config))


def _fusable(config: Config, checkpoint: Checkpoint) -> set[str]:
    """The fused layers whose parts are all NVFP4 or all dense, and take the same input."""
    paths = set()
    for i in range(config.num_layers):
        mlp = "mlp.experts" if config.is_mixture(i) else "mlp"
        for path in (f"layers.{i}.self_attn.qkv_proj", f"layers.{i}.{mlp}.gate_up_proj"):
            source = _source_of(config, path)
            layers = [layer for row in source for layer in row] if isinstance(source, list) else source
            kinds = {isinstance(checkpoint.get(f"{layer}.weight"), NVFP4Weight) for layer in layers}
            if len(kinds) == 1 and not any(f"{layer}.pre_quant_scale" in checkpoint for layer in layers):
                paths.add(path)
    return paths


def _shard(slots: list[Slot], mesh: Mesh) -> None:
    """Splits the layers that return to the residual stream along K, the others along N, where they divide."""
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    name = mesh.axis_names[-1]
    for slot in slots:
        spec = [None] * slot.holder.ndim
        if slot.layout is not None:
            along_k = slot.path.endswith((".o_proj.kernel", ".down_proj.kernel"))
            [axis] = slot.layout.contracting if along_k else slot.layout.output
            if slot.holder.shape[axis] % (mesh.shape[name] * (BLOCK_SIZE if along_k else 1)) == 0:
                spec[axis] = name
        sharding = NamedSharding(mesh, jax.P(*spec))
        slot.holder.set_raw_value(jax.ShapeDtypeStruct(slot.holder.shape, slot.dtype, sharding=sharding))
