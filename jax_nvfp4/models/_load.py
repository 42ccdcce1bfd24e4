"""Loads a decoder from a Hugging Face folder."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import DTypeLike

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.validation import check_option, float_dtype
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import CONFIG, GENERATION_CONFIG, Location, read_json
from jax_nvfp4.checkpoint._origin import Origin
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import NVFP4Weight
from jax_nvfp4.models._adapter import Adapter, fingerprint
from jax_nvfp4.models._builder import Projections
from jax_nvfp4.models._config import NAMINGS, Config
from jax_nvfp4.models._decoder import Decoder
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._fill import fill_from
from jax_nvfp4.models._fp8 import tile_k_of
from jax_nvfp4.models._merged import note_base_scales, read_base_scales
from jax_nvfp4.models._slots import Slot, Source, slots_of
from jax_nvfp4.models._updates import attach_updates
from jax_nvfp4.nnx._param import QUANTIZE_X, QuantizeX
from jax_nvfp4.nnx._weights import configure


def load(
    path_or_repo: Location,
    *,
    adapter: Location | None = None,
    dtype: DTypeLike | None = None,
    fuse: bool | None = None,
    mesh: Mesh | None = None,
    keep_fp8: bool = True,
    quantize_x: QuantizeX = False,
    progress: bool = True,
) -> Decoder:
    """Loads a language model of a supported family, with its layers as stored: dense, FP8 or NVFP4.

    Args:
        path_or_repo: A folder, or a Hugging Face name such as `"owner/model"`.
        adapter: A PEFT folder or Hugging Face name. Its LoRA adapters stay apart from the weights, so they
            can be trained further or merged.
        dtype: The dtype of activations and dense weights. By default the config's.
        fuse: Whether q/k/v and gate/up become single layers where they are stored alike, which is faster.
            By default they do, except on a mesh, where splitting their result would need communication.
        mesh: Shards the weights for tensor parallelism over this mesh's last axis. All its axes become
            Auto, so the decoder does not run under `jax.set_mesh` of a mesh with Explicit ones.
        keep_fp8: Whether FP8 layers stay in 8 bits, and frozen. Otherwise they become dense layers.
        quantize_x: How the NVFP4 layers take their input, as for `jax_nvfp4.nnx.configure`. On Hopper,
            "fp8" reads long prompts faster.
        progress: Whether to show a progress bar.

    Raises:
        CheckpointError: A file is damaged, or asks for something that is not implemented, or the adapter
            was made for another model.
    """
    check_option("quantize_x", quantize_x, QUANTIZE_X)
    checkpoint = Checkpoint(path_or_repo, experts_apart=True)
    dtype = None if dtype is None else float_dtype("dtype", dtype)
    if adapter is None:
        model = load_from(checkpoint, dtype, fuse, mesh, keep_fp8, progress)
    else:
        opened = Adapter.open(adapter, checkpoint, read_config(checkpoint))
        model = load_from(opened.apply(checkpoint, merge=False), dtype, fuse, mesh, keep_fp8, progress)
        model.config = dataclasses.replace(
            model.config, fingerprint=opened.config.fingerprint, adapter_tensors=tuple(opened.replacements)
        )
        with jax.transfer_guard_host_to_device("allow"):
            attach_updates(opened.updates, slots_of_decoder(model))
    if quantize_x:
        configure(model, quantize_x=quantize_x)
    return model


def load_from(
    checkpoint: Checkpoint, dtype: Any, fuse: bool | None, mesh: Mesh | None, keep_fp8: bool, progress: bool
) -> Decoder:
    """Does the work of `load`, on an open checkpoint whose experts are apart."""
    dtype, config = checkpoint.dtype if dtype is None else dtype, read_config(checkpoint)
    embedding, head = f"{config.prefix}embed_tokens.weight", f"{config.head_name}.weight"
    duplicate_head = config.tied_head and _is_same_tensor(checkpoint, embedding, head)
    only_head = config.tied_head and head in checkpoint and embedding not in checkpoint
    # Exporters that quantize a tied head write it out, and still call it tied.
    if head in checkpoint and not duplicate_head and not only_head:
        config = dataclasses.replace(config, tied_head=False)

    def rename(path: str) -> Source:
        return config.stored_name("lm_head" if only_head and path == "embed_tokens" else path)

    def is_unused(name: str) -> bool:
        return config.ignores(name) or (duplicate_head and name == head)

    fused = _Joinable(config, checkpoint, keep_fp8) if (mesh is None if fuse is None else fuse) else False
    model = nnx.eval_shape(lambda: Decoder(config, dtype=dtype, fuse=fused, rngs=nnx.Rngs(0)))
    if mesh is not None:
        _shard(slots_of(model, rename), mesh, config)
    fill_from(model, checkpoint, rename, is_unused, keep_fp8, progress)
    if base_scales := read_base_scales(checkpoint):
        note_base_scales(slots_of(model, rename), base_scales)
    return model


def slots_of_decoder(model: Decoder) -> list[Slot]:
    """Lists a decoder's weights with their names in a checkpoint, and the widths of joined layers' parts."""
    widths = {
        id(getattr(module, module.projections[0])): module.widths
        for _, module in nnx.iter_modules(model)
        if isinstance(module, Projections)
    }
    slots = slots_of(model, model.config.stored_name)
    for slot in slots:
        is_joined = len(slot.rows[0]) > 1
        slot.widths = widths[id(slot.layers[0])] if is_joined else (slot.shape[len(slot.stack)],)
    return slots


def read_config(checkpoint: Checkpoint) -> Config:
    if not checkpoint.config:
        raise CheckpointError(f"{checkpoint.folder / CONFIG} is missing or empty")
    config = Config.from_dict(checkpoint.config, checkpoint.folder / CONFIG)
    for prefix, head_name in NAMINGS:
        if f"{prefix}norm.weight" in checkpoint:
            config = dataclasses.replace(config, prefix=prefix, head_name=head_name)
    _check_counts(config, checkpoint)
    file = checkpoint.folder / GENERATION_CONFIG
    stop_tokens = dict.fromkeys(Fields(read_json(file), file).indices("eos_token_id") + config.stop_tokens)
    return dataclasses.replace(
        config,
        stop_tokens=tuple(stop_tokens),
        origin=Origin.of(checkpoint, config.ignores),
        fingerprint=fingerprint(checkpoint, config),
    )


def _check_counts(config: Config, checkpoint: Checkpoint) -> None:
    """Refuses more layers or experts than the files hold, before time is spent on building them."""
    name = f"{config.prefix}layers.{config.num_layers - 1}.input_layernorm.weight"
    if name not in checkpoint:
        raise CheckpointError(f"{checkpoint.folder} has no tensor {name!r}, which {CONFIG} calls for")
    if (mixture := config.mixture) and mixture.num_experts * len(mixture.layers) > len(checkpoint):
        raise CheckpointError(
            f"{checkpoint.folder} has too few tensors for the {mixture.num_experts} experts that {CONFIG} "
            "calls for"
        )


def _is_same_tensor(checkpoint: Checkpoint, *names: str) -> bool:
    if not all(name in checkpoint for name in names):
        return False
    first, second = (checkpoint[name].stored for name in names)
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype.itemsize == 1:
        return False
    return first.has_bytes_of(second)


@dataclasses.dataclass
class _Joinable:
    """The paths of the joined layers whose parts are held alike, and take the same input."""

    config: Config
    checkpoint: Checkpoint
    keep_fp8: bool

    def __contains__(self, path: Any) -> bool:
        source: Any = self.config.stored_name(path)
        layers = [layer for row in source for layer in row] if isinstance(source, list) else source
        weights = (self.checkpoint.get(f"{layer}.weight") for layer in layers)
        kinds = {(isinstance(w, NVFP4Weight), tile_k_of(w) if self.keep_fp8 else None) for w in weights}
        return len(kinds) == 1 and not any(f"{layer}.pre_quant_scale" in self.checkpoint for layer in layers)


def _shard(slots: list[Slot], mesh: Mesh, config: Config) -> None:
    """Shards row-parallel layers along K and the others along N, where the mesh axis divides them."""
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    name = mesh.axis_names[-1]
    for slot in slots:
        spec = [None] * slot.holder.ndim
        if slot.layout is not None:
            along_k = slot.path.split(".")[-2] in config.row_parallel_layers
            [axis] = slot.layout.contracting if along_k else slot.layout.output
            if slot.holder.shape[axis] % (mesh.shape[name] * (BLOCK_SIZE if along_k else 1)) == 0:
                spec[axis] = name
        sharding = NamedSharding(mesh, jax.P(*spec))
        slot.holder.set_raw_value(jax.ShapeDtypeStruct(slot.holder.shape, slot.dtype, sharding=sharding))
