"""Quantizes a checkpoint's tensors one at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.lora.merging import pack_merged
from jax_nvfp4._swap.lora.rounding import add_update
from jax_nvfp4.checkpoint._choose import Choice
from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._tensors import Tensor
from jax_nvfp4.models._merged import reaching
from jax_nvfp4.models._updates import Updated

# Rows are quantized this many values at a time, which bounds the working memory.
_VALUES_PER_STEP = 2**23

_add_update = jax.jit(add_update, static_argnums=2)


def quantized_tensors(
    choice: Choice,
    calibrated: dict[str, Any],
    bases: dict[str, float],
    method: str,
    advance: Callable[[int], Any],
) -> Iterator[tuple[str, Any]]:
    """Yields every tensor, with the chosen ones quantized.

    `bases` is what `read_base_scales` gives, and `advance` is told the bytes consumed.
    """
    chosen = set(choice.packed)
    # Scales that an earlier quantization left behind would make engines quantize activations.
    stale = set(map(input_scale_name, chosen))

    @functools.cache
    def largest_magnitude(tensor: Tensor) -> np.float32:
        largest = np.max([np.abs(rows.astype(np.float32)).max() for rows in _in_steps(tensor)])
        if not np.isfinite(largest):
            raise tensor.stored.error("holds a NaN or an infinity")
        return largest

    def shared_scale(names: list[str]) -> Any:
        tensors = [choice.tensors[name] for name in names]
        base = max(bases.get(name, 0) for name in names)
        scale = base or specification.second_level_scale(
            max(largest_magnitude(_base(t)) for t in tensors), method
        )
        if base or (scale > 0 and any(isinstance(tensor, Updated) for tensor in tensors)):
            return reaching(float(scale), float(max(map(largest_magnitude, tensors))))
        return scale

    def quantized(name: str, scale: Any) -> NVFP4Array:
        tensor = choice.tensors[name]
        weight = packed(name, _base(tensor), scale)
        # As `merge_lora` does: the adapter was likely trained on this very NVFP4 weight.
        if isinstance(tensor, Updated) and tensor.update:
            return jax.device_get(_add_update(weight, tensor.update.matrix(), method))
        return weight

    def packed(name: str, tensor: Tensor, scale: Any) -> NVFP4Array:
        if name in bases and len(tensor.shape) == 2:
            layout = Layout(tensor.shape, contracting=(1,))
            if merged := pack_merged(jnp.asarray(tensor.read(None)), layout, scale, method):
                return jax.device_get(merged[0])
        parts = [
            jax.device_get(quantize(rows, axis=-1, method=method, scale=scale)) for rows in _in_steps(tensor)
        ]
        weight = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        if len(tensor.shape) == 2:
            return weight
        return jax.tree.map(lambda leaf: leaf.reshape(tensor.shape[0], -1, *leaf.shape[1:]), weight).T

    for name, tensor in choice.tensors.items():
        if name in chosen and name not in calibrated:
            # A layer that the decoder never runs takes the scales of one that engines join it with.
            if sibling := next((other for other in choice.joined(name) if other in calibrated), None):
                scale = calibrated[sibling].scale_bits[0].view(np.float32)
                if input_scale_name(sibling) in calibrated:
                    yield input_scale_name(name), calibrated[input_scale_name(sibling)]
            else:
                scale = shared_scale(choice.joined(name))
            yield name, quantized(name, scale)
        elif name not in calibrated and name not in stale:
            yield name, tensor.read(None)
        advance(tensor.nbytes)
    yield from calibrated.items()


def _base(tensor: Tensor) -> Tensor:
    """Returns a tensor without an adapter's update."""
    return tensor.base if isinstance(tensor, Updated) else tensor


def _in_steps(tensor: Tensor) -> Iterator[np.ndarray]:
    """Reads a matrix `[N, K]`, or each expert of a stack `[E, K, N]` in turn, as runs of rows `[n, K]`."""
    is_stack = len(tensor.shape) == 3
    for i in range(tensor.shape[0] if is_stack else 1):
        matrix: Any = tensor.stored.rows(range(i, i + 1)).read()[0].T if is_stack else tensor.read(None)
        rows = max(1, _VALUES_PER_STEP // matrix.shape[1])
        yield from (matrix[start : start + rows] for start in range(0, len(matrix), rows))
