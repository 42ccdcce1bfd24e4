"""Adapters on named runs of a linear layer's or of experts' outputs, such as `q_proj` within `qkv_proj`.

A layer that joins several has the attribute `parts`: their names and widths, in order. These adapters belong
to the layer and not to its weight, so the weight may be dense, FP8 or NVFP4, and a swap keeps them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4.nnx._layers import DenseExperts, dense_class, install
from jax_nvfp4.nnx._param import SwappedParam
from jax_nvfp4.nnx._products import add_low_rank


class PartAdapter(nnx.Module):
    """Adds `scale * x @ lora_a @ lora_b` to a layer's outputs from `start` on."""

    def __init__(self, lora: LoRA, start: int) -> None:
        self.lora_a, self.lora_b = nnx.LoRAParam(lora.a), nnx.LoRAParam(lora.b)
        self.scale, self.start = lora.scale, start

    @property
    def lora(self) -> LoRA:
        return LoRA(self.lora_a.get_value(), self.lora_b.get_value(), self.scale)

    @property
    def outputs(self) -> range:
        return range(self.start, self.start + self.lora_b.shape[-1])


class AdaptedLinear(nnx.Linear):
    """An `nnx.Linear` with `adapters`, by the names of their parts."""

    adapters: nnx.Dict

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _with_adapters(self, super().__call__(inputs, out_sharding), inputs)


class AdaptedExperts(DenseExperts):
    """The same for experts, each with factors of its own."""

    adapters: nnx.Dict

    def __call__(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return _with_adapters(self, super().__call__(x, group_sizes), x, group_sizes)


_ADAPTED: dict[type, type] = {nnx.Linear: AdaptedLinear, DenseExperts: AdaptedExperts}


def _with_adapters(layer: Any, y: jax.Array, *inputs: jax.Array) -> jax.Array:
    for _, adapter in sorted(layer.adapters.items()):
        y = add_low_rank(adapter.start, adapter.lora, y, *inputs)
    return y


def widened(lora: LoRA, start: int, n: int) -> LoRA:
    """Returns an adapter of the outputs from `start` on as one of all `n`."""
    padding = [(0, 0)] * (lora.b.ndim - 1) + [(start, n - start - lora.b.shape[-1])]
    return dataclasses.replace(lora, b=jnp.pad(lora.b, padding))


def parts_of(layer: nnx.Module) -> dict[str, range]:
    """Returns the outputs of each layer that this one joins."""
    parts, start = {}, 0
    for name, width in getattr(layer, "parts", ()) if _takes_parts(layer) else ():
        parts[name], start = range(start, start + width), start + width
    return parts


def part_adapters(layer: nnx.Module) -> Mapping[str, PartAdapter]:
    return dict(layer.adapters.items()) if isinstance(layer, AdaptedLinear | AdaptedExperts) else {}


def attach(layer: Any, name: str, adapter: PartAdapter) -> None:
    """Gives an `nnx.Linear` or `DenseExperts`, swapped or not, the adapter of one part."""
    if not part_adapters(layer):
        layer.adapters = nnx.Dict()
        _set_dense_class(layer, _ADAPTED[dense_class(type(layer))])
    layer.adapters[name] = adapter


def detach_all(layer: Any) -> None:
    if part_adapters(layer):
        del layer.adapters
        _set_dense_class(layer, dense_class(type(layer)).__bases__[0])


def _takes_parts(layer: nnx.Module) -> bool:
    return hasattr(layer, "parts") and dense_class(type(layer)) in (*_ADAPTED, *_ADAPTED.values())


def _set_dense_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)
    if isinstance(layer.kernel, SwappedParam):
        install(layer, layer.kernel)
