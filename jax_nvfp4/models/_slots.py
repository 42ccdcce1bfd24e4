"""Pairs a model's variables with the names that their tensors have in a checkpoint."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4.nnx._graph import walk
from jax_nvfp4.nnx._layers import SWAPPABLE, layout_of, param_name
from jax_nvfp4.nnx._param import SwappedParam

# One layer of the checkpoint, a tuple to join along the outputs, or a list of either to stack.
Source = str | tuple[str, ...] | list[str | tuple[str, ...]] | None

# PyTorch's names for Flax's variables. A layer that differs has its own table, as `torch_names`.
_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


@dataclasses.dataclass
class Slot:
    """One variable, or quantized kernel, of a model.

    Attributes:
        holder: The variable or kernel.
        layers: The modules that hold it: more than one if it is shared.
        layout: How a layer's kernel folds into the checkpoint's `[..., N, K]`. `None` for anything else.
        rows: The tensors' names. Each row is joined, and the rows are stacked if `stack` is `(len(rows),)`.
        widths: How many outputs each tensor of a row has. Only `slots_of_decoder` fills it in.
    """

    path: str
    holder: Any
    layers: list[nnx.Module]
    layout: Layout | None
    rows: list[tuple[str, ...]]
    stack: tuple[int, ...]
    widths: tuple[int, ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for row in self.rows for name in row]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in the checkpoint's order of axes."""
        return (
            tuple(self.holder.shape) if self.layout is None else self.layout.folded_shape(self.holder.shape)
        )

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.holder.dtype)


def slots_of(model: nnx.Module, rename: Callable[[str], Source]) -> list[Slot]:
    """Lists the model's weights, except adapters and the layers that `rename` maps to `None`."""
    slots: dict[int, Slot] = {}
    for visit in walk(model):
        is_weight = isinstance(visit.node, nnx.Param | nnx.BatchStat | SwappedParam)
        if not is_weight or isinstance(visit.node, nnx.LoRAParam):
            continue
        layer = visit.ancestors[-1]
        if id(visit.node) in slots:
            slots[id(visit.node)].layers.append(layer)
            continue
        layer_path, _, attribute = visit.path.rpartition(".")
        source = rename(layer_path)
        if source is None:
            continue
        layout = _layout(layer) if attribute == param_name(layer) else None
        torch_names = getattr(layer, "torch_names", _TORCH_NAMES)
        suffix = "weight" if layout is not None else torch_names.get(attribute, attribute)
        rows = [
            tuple(f"{name}.{suffix}".lstrip(".") for name in ((row,) if isinstance(row, str) else row))
            for row in (source if isinstance(source, list) else [source])
        ]
        if not rows or not all(rows):
            raise ValueError(f"The layer {layer_path} is mapped to {source!r}, which names no layer.")
        stack = (len(source),) if isinstance(source, list) else ()
        slots[id(visit.node)] = Slot(visit.path, visit.node, [layer], layout, rows, stack)
    return list(slots.values())


def _layout(layer: nnx.Module) -> Layout | None:
    if isinstance(layer, nnx.Linear):  # Also one with no NVFP4 form, whose kernel is still a transpose.
        return Layout.of_dot_general((layer.in_features, layer.out_features), 1)
    try:
        return layout_of(layer) if isinstance(layer, SWAPPABLE) else None
    except UnsupportedLayerError:
        return None
