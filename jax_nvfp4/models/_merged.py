"""Carries through a saved folder what keeps a dense merge from being rounded away.

A layer that `merge_lora(method=None)` made dense lies close to its NVFP4 base, and rounding to nearest would
give that base back. Its folder's `config.json` names such weights, with their base's second-level scale.
Engines ignore an unknown key there, but not an unknown tensor.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_nvfp4.checkpoint._folder import CONFIG
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx._layers import BASE_SCALES
from jax_nvfp4.nnx._param import SwappedParam

# Code 6 under block scale 448, and some saturation: a little less than makes a merge double the scale itself.
_REACH = 6.25 * 448


def read_base_scales(checkpoint: Checkpoint) -> dict[str, float]:
    """Returns the scale of each merged weight's base, by the weight's name."""
    file = checkpoint.folder / CONFIG
    scales = Fields(checkpoint.config, file).section(BASE_SCALES)
    return {name: Fields(scales, f"{file}, {BASE_SCALES}").number(name) for name in scales}


def with_base_scales(config: Mapping[str, Any], scales: Mapping[str, float]) -> dict[str, Any]:
    """Returns the content of a `config.json` that has these scales and no others."""
    others = {key: value for key, value in config.items() if key != BASE_SCALES}
    return others | ({BASE_SCALES: dict(scales)} if scales else {})


def base_scales_of(slots: Iterable[Slot]) -> dict[str, float]:
    """Returns what a model's dense layers note of their bases, by the names of their weights."""
    return {
        name: scale
        for slot in filter(_is_dense_kernel, slots)
        for row, scale in zip(slot.rows, getattr(slot.layers[0], BASE_SCALES, ()), strict=False)
        for name in row
        if scale > 0
    }


def note_base_scales(slots: Iterable[Slot], scales: Mapping[str, float]) -> None:
    """Gives a loaded model's layers the notes that they had when they were saved."""
    for slot in filter(_is_dense_kernel, slots):
        of_rows = tuple(max(scales.get(name, 0) for name in row) for row in slot.rows)
        if all(of_rows):
            setattr(slot.layers[0], BASE_SCALES, of_rows)


def reaching(scale: float, largest: float) -> np.float32:
    """Doubles a second-level scale, which keeps its grid, until it can represent `largest`."""
    return np.float32(math.ldexp(scale, max(0, math.frexp(largest / (_REACH * scale))[1])))


def _is_dense_kernel(slot: Slot) -> bool:
    return slot.layout is not None and not isinstance(slot.holder, SwappedParam)
