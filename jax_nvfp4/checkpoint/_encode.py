"""Turns the tensors that users see into the tensors of the files: the inverse of `_interpret.py`."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.array import LARGEST_SCALE_BYTE, NVFP4Array, check_array
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._tensors import FP8Matrix, split_name

Encoded = Iterator[tuple[str, np.ndarray]]


def encode(tensors: Iterable[tuple[str, Any]], was_quantized: bool) -> Encoded:
    """Yields the tensors to store, taking one of `tensors` at a time.

    Engines raise on a dense layer's `input_scale`, so it is left out of a model that is or `was_quantized`.
    """
    input_scales: list[tuple[str, np.ndarray]] = []
    dense: set[str] = set()
    for name, value in tensors:
        if isinstance(value, NVFP4Array):
            was_quantized = True
            yield from _nvfp4(name, value)
        elif isinstance(value, FP8Matrix):
            yield name, value.values
            yield f"{name}_scale", value.scale
        elif name.endswith((".input_scale", "_input_scale")):
            input_scales.append((name, np.asarray(value, np.float32)))
        else:
            value = np.asarray(value)
            if value.ndim > 1 and value.dtype.itemsize > 1:
                dense.add(input_scale_name(name))
            yield name, value
        del value  # Or it would stay in memory while the next one is made.
    yield from ((name, scale) for name, scale in input_scales if not (was_quantized and name in dense))


def input_scale_name(weight: str) -> str:
    """Returns the name of the `input_scale` of a layer's `weight`, or of a stack of experts."""
    layer, suffix = split_name(weight)
    return f"{layer}input_scale" if suffix == "weight" else f"{weight}_input_scale"


def _nvfp4(name: str, w: NVFP4Array) -> Encoded:
    def refuse(problem: str) -> CheckpointError:
        return CheckpointError(f"tensor {name!r} {problem}")

    check_array(name, w)
    is_weight = split_name(name)[1] == "weight"
    if w.size == 0 or w.ndim != (2 if is_weight else 3):
        raise refuse(
            f"is an NVFP4Array of shape {w.shape}. The format holds one matrix [N, K] named <layer>.weight, "
            "or a stack of experts named like <layer>.experts.down_proj"
        )
    if is_weight and w.axis != -1:
        raise refuse("is a kernel [K, N]; the format holds [N, K], so pass its .T")
    block_scales, scale = np.asarray(w.block_scales), np.asarray(w.scale_bits).view(np.float32)
    if not (np.isfinite(scale) & (scale >= 0)).all() or block_scales.max() > LARGEST_SCALE_BYTE:
        raise refuse("has a NaN, infinite or negative scale: were the weights finite?")
    if (scale != scale[..., :1]).any():
        raise refuse(
            "has rows with different second-level scales, and the format holds one. "
            "Quantize it without per_row, or save the weights that were concatenated apart"
        )
    if not scale.any():  # The same zeros, under a scale that can be inverted.
        block_scales, scale = np.zeros_like(block_scales), np.ones_like(scale)
    scale = np.asarray(scale.flat[0]) if (scale == scale.flat[0]).all() else scale[..., 0]
    stem = name if is_weight else f"{name}_weight"
    yield name, np.asarray(w.codes).swapaxes(w.axis, -1)
    yield f"{stem}_scale", block_scales.swapaxes(w.axis, -1).view(jnp.float8_e4m3fn)
    yield f"{stem}_scale_2", scale
