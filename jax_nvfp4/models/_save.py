"""A decoder as a ModelOpt-format folder."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_nvfp4._format.array import without_swizzle
from jax_nvfp4._format.validation import float_dtype
from jax_nvfp4.checkpoint import save_checkpoint
from jax_nvfp4.checkpoint._folder import Location
from jax_nvfp4.checkpoint._tensors import split_name
from jax_nvfp4.models._decoder import Decoder
from jax_nvfp4.models._load import slots_of_decoder
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx import PackedKernel, get_weight


def save(model: Decoder, path: Location, *, dtype: DTypeLike | None = None, **options: Any) -> None:
    """Writes a decoder as a ModelOpt-format folder, with fused layers and experts taken apart again.

    Args:
        model: A decoder, dense or swapped. Adapters must have been merged.
        path: The folder to create.
        dtype: What dense weights are stored in. By default the model's.
        **options: Those of `save_checkpoint`.
    """
    dtype = model.dtype if dtype is None else float_dtype("dtype", dtype)
    if jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
        raise ValueError("The model has LoRA adapters, which this format cannot hold. Call merge_lora first.")
    config = json.loads(model.config.source)
    config |= {key: dtype.name for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    config["tie_word_embeddings"] = model.config.tied_head
    slots = slots_of_decoder(model)
    save_checkpoint(path, (pair for slot in slots for pair in _tensors_of(slot, dtype)), config, **options)


def _tensors_of(slot: Slot, dtype: np.dtype) -> Iterator[tuple[str, Any]]:
    value: Any
    scales = {}
    if isinstance(slot.holder, PackedKernel):
        value = jax.device_get(without_swizzle(get_weight(slot.layers[0])))
        if slot.holder.input_scale is not None:
            # An expert that calibration never reached takes the scale under which no other is clipped.
            recorded = np.asarray(slot.holder.input_scale)
            scales["input_scale"] = np.where(recorded > 0, recorded, recorded.max())
        if slot.holder.pre_quant_scale is not None:
            scales["pre_quant_scale"] = np.asarray(slot.holder.pre_quant_scale)
    else:
        value = np.asarray(slot.holder[...]).astype(dtype)
        value = value if slot.layout is None else slot.layout.fold(value)

    for i, row in enumerate(slot.rows):
        at = (i,) if slot.stack else ()
        ends = list(itertools.accumulate(slot.widths))
        for name, start, end in zip(row, [0, *ends], ends, strict=False):
            yield name, value[(*at, slice(start, end))]
            yield from ((split_name(name)[0] + suffix, scale[at]) for suffix, scale in scales.items())
