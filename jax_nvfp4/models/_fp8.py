"""Takes FP8 layers from a checkpoint into a decoder, and gives them back as they came."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._ops.w8a16 import FP8Array
from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._read import Checkpoint, to_device
from jax_nvfp4.checkpoint._tensors import FP8Matrix, FP8Weight, Tensor, split_name
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx import DenseExperts
from jax_nvfp4.nnx._fp8 import FP8Param, transposed


@dataclasses.dataclass(frozen=True)
class _Form:
    """What a layer's arrays do not show of how one tensor was stored."""

    tile: tuple[int, int]
    scale_shape: tuple[int, ...]
    scale_dtype: np.dtype
    has_input_scale: bool


def tile_k_of(tensor: Tensor | None) -> int | None:
    """Returns the `tile_k` that an E4M3 weight has as an `FP8Array`, and `None` for any other tensor."""
    if not isinstance(tensor, FP8Weight) or tensor.stored.dtype != jnp.float8_e4m3fn:
        return None
    return tensor.tile[1] if tensor.tile[1] < tensor.shape[1] else 0


def fits_fp8(slot: Slot, checkpoint: Checkpoint) -> bool:
    """Says whether the slot's tensors can be one `FP8Param`."""
    tiles = {tile_k_of(checkpoint[name]) for name in slot.names}
    return (
        slot.layout is not None
        and isinstance(slot.layers[0], nnx.Linear | DenseExperts)
        and len(slot.layers) == len(tiles) == 1
        and None not in tiles
        and not any(f"{split_name(name)[0]}pre_quant_scale" in checkpoint for name in slot.names)
    )


def read_fp8(slot: Slot, checkpoint: Checkpoint, dense_sharding: Any) -> FP8Param:
    """Reads the tensors of a slot that `fits_fp8`, and shards them like the dense weight."""
    tensors = [cast(FP8Weight, checkpoint[name]) for name in slot.names]
    tile_k, k = cast(int, tile_k_of(tensors[0])), slot.shape[-1]
    values = np.empty(slot.shape, np.uint8)
    scales = np.empty((*slot.shape[:-1], -(-k // (tile_k or k))), np.float32)
    input_scales, forms, start = np.zeros(len(tensors), np.float32), [], 0
    for i, (name, tensor) in enumerate(zip(slot.names, tensors, strict=True)):
        matrix, rows = tensor.read_packed(), slice(start, start := start + tensor.shape[0])
        values.reshape(-1, k)[rows] = matrix.values.view(np.uint8)
        scales.reshape(-1, scales.shape[-1])[rows] = matrix.row_scales()
        if input_scale := checkpoint.get(input_scale_name(name)):
            input_scales[i] = np.max(input_scale.read(None))
        forms.append(_Form(matrix.tile, matrix.scale.shape, matrix.scale.dtype, input_scale is not None))

    of_values = of_scales = of_input_scales = transposed(dense_sharding, values.ndim)
    if isinstance(of_values, NamedSharding):
        of_input_scales = of_values.update(spec=PartitionSpec())
        if not tile_k or of_values.shard_shape(values.shape)[-1] % tile_k:
            of_scales = of_values.update(spec=PartitionSpec(*of_values.spec[:-1]))
    weight = FP8Array(to_device(values, of_values), to_device(scales.view(np.uint32), of_scales), tile_k)
    input_scale_bits = to_device(input_scales.view(np.uint32), of_input_scales)
    assert slot.layout is not None
    return FP8Param(slot.layout, slot.dtype, weight, tuple(forms), input_scale_bits)


def fp8_tensors(slot: Slot) -> Iterator[tuple[str, Any]]:
    """Yields the tensors that an `FP8Param` was read from, under their names in a checkpoint."""
    param: FP8Param = slot.holder
    weight, input_scale_bits = jax.device_get((param.weight, param.input_scale_bits.get_value()))
    values, scales = (array.reshape(-1, array.shape[-1]) for array in (weight.values, weight.scale_bits))
    bounds = itertools.pairwise(itertools.accumulate(slot.widths * len(slot.rows), initial=0))
    for name, form, (start, end), bits in zip(slot.names, param.forms, bounds, input_scale_bits, strict=True):
        scale = scales[start : end : form.tile[0]].view(np.float32).astype(form.scale_dtype)
        part = values[start:end].view(jnp.float8_e4m3fn)
        yield name, FP8Matrix(part, scale.reshape(form.scale_shape), form.tile, param.dtype)
        if form.has_input_scale:
            yield input_scale_name(name), np.asarray(bits).view(np.float32)
