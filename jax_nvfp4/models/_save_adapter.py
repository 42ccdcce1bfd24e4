"""Saves a decoder's LoRA adapters as a PEFT folder."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

import jax
import numpy as np
from flax import nnx

from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4.checkpoint._destination import resolve_folder
from jax_nvfp4.checkpoint._folder import Location
from jax_nvfp4.checkpoint._safetensors import FileWriter
from jax_nvfp4.checkpoint._staging import staged
from jax_nvfp4.checkpoint._tensors import split_name
from jax_nvfp4.checkpoint._write import json_bytes
from jax_nvfp4.models._adapter import renamed
from jax_nvfp4.models._config import NAMINGS, Config
from jax_nvfp4.models._decoder import Decoder
from jax_nvfp4.models._load import slots_of_decoder
from jax_nvfp4.models._peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FINGERPRINT, PREFIX, describe
from jax_nvfp4.models._save import dense_tensors
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.models._stacked_adapters import LAYERS, stacked, wrapper_names
from jax_nvfp4.nnx import PackedParam
from jax_nvfp4.nnx._param import SwappedParam
from jax_nvfp4.nnx._parts import part_adapters, widened


def save_adapter(
    model: Decoder, path: Location, *, modules_to_save: Collection[str] = (), overwrite: bool = False
) -> None:
    """Writes a decoder's adapters as a PEFT folder, with those of joined layers taken apart.

    Those of experts are stacked, as PEFT has them under transformers 5.

    Args:
        model: A decoder with adapters from `add_lora`, or from `load`.
        path: The folder to write. Other files there stay.
        modules_to_save: The ends of the names of dense layers that were trained too, such as `"norm"` or
            `"lm_head"`. They are saved whole, and so are those that a loaded adapter brought.
        overwrite: Whether to replace an adapter at `path`.
    """
    config, slots = model.config, slots_of_decoder(model)
    if any(isinstance(module, nnx.LoRA) for _, module in nnx.iter_modules(model)):
        raise ValueError("The model has an nnx.LoRA. Only the adapters of add_lora and load can be saved.")
    tensors: dict[str, np.ndarray] = {}
    settings: dict[str, tuple[int, float]] = {}
    for name, a, b, scale in (factors for slot in slots if not slot.stack for factors in _factors(slot)):
        layer = _peft_layer(name, config)
        tensors |= {f"{layer}.lora_A.weight": a.T, f"{layer}.lora_B.weight": b.T}
        settings[layer] = (a.shape[1], scale)
    targets, parameters = _targets(config, slots, list(settings)), []
    for module, adapters in _experts_adapters(config, slots).items():
        for parameter, wrapper in wrapper_names(module, adapters).items():
            a, b, scale = stacked(adapters[parameter])
            tensors |= {f"{wrapper}.lora_A.weight": a, f"{wrapper}.lora_B.weight": b}
            parameters.append(f"{module}.{parameter}")
            settings[parameters[-1]] = (len(a) // len(adapters[parameter][0].a), scale)
    if not settings:
        raise ValueError("The model has no adapter. Call add_lora first.")

    whole = set()
    for name, value in _whole_tensors(config, slots, modules_to_save):
        layer, suffix = _peft_layer(name, config), split_name(name)[1]
        if layer in settings:
            tensors[f"{layer}.base_layer.{suffix}"] = value
        else:
            tensors[f"{layer}.{suffix}"] = value
            whole.add(layer)
    for name, value in tensors.items():
        if not np.isfinite(value).all():
            raise ValueError(f"{name} holds NaN or infinity. Nothing was saved.")
    content = describe(settings, targets, parameters, whole, _base_name(config))

    target = resolve_folder(path)
    with staged(target) as staging:
        if not overwrite and any((target / name).exists() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
            raise FileExistsError(f"{target} holds an adapter; to replace it, pass overwrite=True")
        metadata = {BASE_FINGERPRINT: config.fingerprint} if config.fingerprint else {}
        with contextlib.closing(FileWriter(staging.folder / ADAPTER_WEIGHTS, metadata)) as writer:
            for name, value in tensors.items():
                writer.add(PREFIX + name, value)
            writer.finish()
        (staging.folder / ADAPTER_CONFIG).write_bytes(json_bytes(content))
        staging.commit(())


def _base_name(config: Config) -> str | None:
    """Returns the folder that the model was loaded from, or its Hugging Face name without the commit."""
    if config.origin is None:
        return None
    location = config.origin.location
    return location.partition("@")[0] if isinstance(location, str) else str(location)


def _peft_layer(tensor: str, config: Config) -> str:
    """Returns the name that transformers 5 gives the layer of a checkpoint's tensor."""
    ours = (config.prefix, config.head_name)
    return split_name(renamed(tensor, ours, ours if ours == NAMINGS[0] else NAMINGS[1]))[0][:-1]


def _adapters(slot: Slot) -> list[tuple[int, LoRA]]:
    """Returns each of a weight's adapters, after its first output."""
    if isinstance(slot.holder, PackedParam) and slot.holder.lora:
        return [(0, slot.holder.lora)]
    parts = () if slot.layout is None else part_adapters(slot.layers[0]).values()
    return [(part.start, part.lora) for part in sorted(parts, key=lambda part: part.start)]


def _factors(slot: Slot) -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    """Yields the weight's name, `a [K, rank]`, `b [rank, N]` and the scale of each adapted part."""
    starts = list(itertools.accumulate(slot.widths, initial=0))
    for first, lora in _adapters(slot):
        a, b = jax.device_get((lora.a, lora.b))
        for name, start, width in zip(slot.rows[0], starts, slot.widths, strict=False):
            if 0 <= start - first < b.shape[1]:
                yield name, a, b[:, start - first :][:, :width], lora.scale


def _experts_adapters(config: Config, slots: list[Slot]) -> dict[str, dict[str, list[LoRA]]]:
    """Returns the adapters of each module of experts, by the stacked parameter that they add to."""
    modules: dict[str, dict[str, list[LoRA]]] = {}
    for slot in slots:
        for first, lora in _adapters(slot) if slot.stack else ():
            module, _, layer = _peft_layer(slot.rows[0][0], config).rsplit(".", 2)
            parameter, layers = next(item for item in LAYERS.items() if layer in item[1])
            whole = widened(lora, first + layers.index(layer) * slot.widths[0], len(layers) * slot.widths[0])
            modules.setdefault(module, {}).setdefault(parameter, []).append(jax.device_get(whole))
    return modules


def _whole_tensors(
    config: Config, slots: list[Slot], modules: Collection[str]
) -> Iterator[tuple[str, np.ndarray]]:
    wanted = set(config.adapter_tensors)
    for module in [modules] if isinstance(modules, str) else modules:
        found = {name for slot in slots for name in slot.names if f".{module}." in f".{name}"}
        if not found:
            raise ValueError(f"modules_to_save names {module!r}, which is no layer of the model.")
        wanted |= found
    for slot in slots:
        if wanted.isdisjoint(slot.names):
            continue
        if isinstance(slot.holder, SwappedParam) or slot.stack:
            raise ValueError(
                f"{slot.path} is quantized or holds experts, so an adapter cannot hold it whole."
            )
        for name, value in dense_tensors(slot, slot.dtype):
            if name in wanted:
                yield name, value
                # PEFT unties what it saves whole, so a head that was trained with its embedding is a copy.
                if config.tied_head and name == f"{config.prefix}embed_tokens.weight":
                    yield f"{config.head_name}.weight", value


def _targets(config: Config, slots: list[Slot], layers: Collection[str]) -> Collection[str]:
    """Returns the layers' last names if those select no other layer, and otherwise their whole names."""
    last_names = {split_name(layer)[1] for layer in layers}
    others = {_peft_layer(name, config) for slot in slots for name in slot.names}.difference(layers)
    may_have_towers = (config.prefix, config.head_name) != NAMINGS[0]
    is_ambiguous = may_have_towers or any(split_name(layer)[1] in last_names for layer in others)
    return layers if is_ambiguous else last_names
