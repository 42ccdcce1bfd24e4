"""Saves a decoder as a checkpoint."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_nvfp4._format.array import without_swizzle
from jax_nvfp4._format.validation import check_option, float_dtype
from jax_nvfp4.checkpoint._companions import companions_of, is_tokenizer_file
from jax_nvfp4.checkpoint._destination import replacing
from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._folder import GENERATION_CONFIG, Location, read_json
from jax_nvfp4.checkpoint._origin import Origin
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._scheme import text_config
from jax_nvfp4.checkpoint._tensors import FP8Weight, Tensor, split_name
from jax_nvfp4.checkpoint._write import FORMATS, MAX_SHARD_BYTES, json_bytes, write_model
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Decoder
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._fp8 import fp8_tensors
from jax_nvfp4.models._load import slots_of_decoder
from jax_nvfp4.models._merged import base_scales_of, with_base_scales
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx import PackedParam, get_weight
from jax_nvfp4.nnx._fp8 import FP8Param


def save(
    model: Decoder,
    path: Location,
    *,
    format: str = "modelopt",
    dtype: DTypeLike | None = None,
    quantize_x: bool | None = None,
    tokenizer_from: Location | None = None,
    loaded_from: Location | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes a decoder as a Hugging Face folder, with joined layers and experts taken apart again.

    The rest of the checkpoint that it was loaded from goes with it: generation settings, the tokenizer and
    other files, and tensors that text does not need, such as a vision tower's. FP8 layers whose weights
    have not changed are saved as they came.

    Args:
        model: A decoder, dense or swapped. Adapters must have been merged.
        path: The folder to write.
        format: "modelopt" or "compressed-tensors".
        dtype: What dense weights are stored in. By default the model's.
        quantize_x: Whether to store each layer's `input_scale`, which makes engines quantize activations to
            4 bits. By default it is stored if the checkpoint that was loaded asked for that, or if the layer
            itself is configured to.
        tokenizer_from: A folder or a Hugging Face name whose tokenizer and settings are taken instead.
        loaded_from: Where that checkpoint is now, if it has moved.
        max_shard_bytes, overwrite: As for `save_checkpoint`.
    """
    check_option("format", format, tuple(FORMATS))
    check_option("quantize_x", quantize_x, (None, False, True))
    dtype = model.dtype if dtype is None else float_dtype("dtype", dtype)
    if jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        raise ValueError(
            "The model has LoRA adapters, which this format cannot hold. Call merge_lora first, "
            "or save_adapter."
        )
    config, slots = model.config, slots_of_decoder(model)
    origin = config.origin
    if origin is not None and loaded_from is not None:
        origin = dataclasses.replace(origin, location=Checkpoint(loaded_from).location)
    reopened = {} if origin is None else origin.reopen(config.ignores)
    for slot in slots:
        if quantize_x and isinstance(slot.holder, PackedParam) and slot.holder.input_scale is None:
            raise ValueError(f"quantize_x=True needs calibration, and {slot.path} has no input_scale.")

    def stores_input_scale(slot: Slot) -> bool:
        if quantize_x is not None:
            return quantize_x
        is_configured = isinstance(slot.holder, PackedParam) and slot.holder.quantize_x in (True, "static")
        return is_configured or (origin is not None and origin.quantizes_x)

    def tensors() -> Iterator[tuple[str, Any]]:
        for slot in slots:
            if isinstance(slot.holder, PackedParam):
                yield from packed_tensors(slot, stores_input_scale(slot))
            elif isinstance(slot.holder, FP8Param):
                yield from fp8_tensors(slot)
            else:
                stored = dtype if slot.dtype == model.dtype else slot.dtype
                yield from _unchanged_fp8(slot, reopened) or dense_tensors(slot, stored)
        if origin is not None:
            yield from origin.unused_tensors(reopened, config.ignores)

    with replacing(path, _companions(config, origin, tokenizer_from), overwrite=overwrite) as folder:
        content = with_base_scales(_config_json(config, dtype), base_scales_of(slots))
        write_model(folder, tensors(), content, format, max_shard_bytes)


def packed_tensors(slot: Slot, with_input_scale: bool) -> Iterator[tuple[str, Any]]:
    """Yields the tensors of an NVFP4 layer under their names in a checkpoint."""
    scales = {}
    if with_input_scale and slot.holder.input_scale is not None:
        # An expert that calibration never reached takes the scale under which no other is clipped.
        recorded = np.asarray(slot.holder.input_scale)
        scales["input_scale"] = np.where(recorded > 0, recorded, recorded.max())
    if slot.holder.pre_quant_scale is not None:
        scales["pre_quant_scale"] = np.asarray(slot.holder.pre_quant_scale)
    return _apart(slot, jax.device_get(without_swizzle(get_weight(slot.layers[0]))), scales)


def dense_tensors(slot: Slot, dtype: np.dtype) -> Iterator[tuple[str, Any]]:
    """Yields the tensors of a dense variable under their names in a checkpoint."""
    return _apart(slot, _dense_value(slot, dtype), {})


def _unchanged_fp8(slot: Slot, reopened: Mapping[str, Tensor]) -> list[tuple[str, Any]]:
    """Returns a dense layer's tensors as the checkpoint has them in FP8, or none if it has changed."""
    if not all(isinstance(reopened.get(name), FP8Weight) for name in slot.names):
        return []
    tensors: list[tuple[str, Any]] = []
    for name, value in dense_tensors(slot, slot.dtype):
        matrix = cast(FP8Weight, reopened[name]).read_packed()
        if not np.array_equal(matrix.to_float32().astype(slot.dtype), value):
            return []
        tensors.append((name, matrix))
        if input_scale := reopened.get(input_scale_name(name)):
            tensors.append((input_scale_name(name), input_scale.read(None)))
    return tensors


def _dense_value(slot: Slot, dtype: np.dtype) -> Any:
    held = jax.device_get(slot.holder[...])
    with np.errstate(over="ignore"):
        value = held.astype(dtype, copy=False)
    if value is not held and np.isinf(value).sum() > np.isinf(held).sum():
        raise ValueError(f"{slot.path} holds values too large for {dtype}; save it in {held.dtype}.")
    return value if slot.layout is None else slot.layout.fold(value)


def _apart(slot: Slot, value: Any, scales: dict[str, np.ndarray]) -> Iterator[tuple[str, Any]]:
    """Yields the part of `value` of each expert and of each layer that is joined, with its scales."""
    ends = list(itertools.accumulate(slot.widths))
    for i, row in enumerate(slot.rows):
        at = (i,) if slot.stack else ()
        for name, start, end in zip(row, [0, *ends], ends, strict=False):
            yield name, value[(*at, slice(start, end))]
            yield from ((split_name(name)[0] + suffix, scale[at]) for suffix, scale in scales.items())


def _config_json(config: Config, dtype: np.dtype) -> dict[str, Any]:
    content = json.loads(config.source)
    section: Any
    for section in (content, text_config(content)):
        section |= {key: dtype.name for key in ("dtype", "torch_dtype") if key == "dtype" or key in section}
        section["tie_word_embeddings"] = config.tied_head
    return content


def _companions(
    config: Config, origin: Origin | None, tokenizer_from: Location | None
) -> dict[str, Path | bytes]:
    """Returns the files that go beside the weights. Their generation settings have all the model's stops."""
    files: dict[str, Path | bytes] = dict(origin.companions() if origin else {})
    settings = json.loads(origin.generation_config) if origin else {}
    stop_tokens = config.stop_tokens
    if tokenizer_from is not None:
        given = companions_of(tokenizer_from)
        if any(map(is_tokenizer_file, given)):
            files = {name: file for name, file in files.items() if not is_tokenizer_file(name)}
        files |= given
        if file := given.get(GENERATION_CONFIG):
            overrides = read_json(file)
            settings |= overrides
            stop_tokens += Fields(overrides, file).indices("eos_token_id")

    files.pop(GENERATION_CONFIG, None)
    in_config = Fields(text_config(json.loads(config.source)), "config").indices("eos_token_id")
    if {*stop_tokens} - {*in_config, *Fields(settings, GENERATION_CONFIG).indices("eos_token_id")}:
        settings["eos_token_id"] = list(dict.fromkeys(stop_tokens))
    if settings:
        files[GENERATION_CONFIG] = json_bytes(settings)
    return files
