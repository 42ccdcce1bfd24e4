"""Adapters on named runs of a linear layer's outputs, such as `q_proj` within `qkv_proj`.

A layer that joins several has the attribute `parts`: their names and widths, in order. These adapters belong
to the layer and not to its weight, so the weight may be dense, FP8 or NVFP4, and a swap keeps them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4.nnx._layers import dense_class, install
from jax_nvfp4.nnx._param import SwappedParam
from jax_nvfp4.nnx._products import add_low_rank


class PartAdapter(nnx.Module):
    """Adds `scale * x @ lora_a @ lora_b` to a layer's outputs from `start` on."""

    def __init__(self, a: jax.Array, b: jax.Array, scale: float, start: int) -> None:
        self.lora_a, self.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)
        self.scale, self.start = scale, start

    def factors(self, n: int) -> tuple[jax.Array, jax.Array]:
        """Returns `a [..., K, rank]` and the scaled `b [..., rank, n]`, with zeros for the other parts."""
        b = self.lora_b[...].astype(jnp.float32) * self.scale
        padding = [(0, 0)] * (b.ndim - 1) + [(self.start, n - self.start - b.shape[-1])]
        return self.lora_a[...], jnp.pad(b, padding)


class AdaptedLinear(nnx.Linear):
    """An `nnx.Linear` with `adapters`, by the names of their parts."""

    adapters: nnx.Dict

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        y = super().__call__(inputs, out_sharding)
        for _, adapter in sorted(self.adapters.items()):
            a, b = adapter.lora_a.get_value(), adapter.lora_b.get_value()
            y = add_low_rank(adapter.scale, adapter.start, y, inputs, a, b)
        return y


def parts_of(layer: nnx.Module) -> dict[str, range]:
    """Returns the outputs of each layer that this one joins."""
    parts, start = {}, 0
    for name, width in getattr(layer, "parts", ()) if _is_plain_linear(layer) else ():
        parts[name], start = range(start, start + width), start + width
    return parts


def part_adapters(layer: nnx.Module) -> Mapping[str, PartAdapter]:
    return dict(layer.adapters.items()) if isinstance(layer, AdaptedLinear) else {}


def attach(layer: Any, name: str, adapter: PartAdapter) -> None:
    """Gives an `nnx.Linear`, dense or swapped, the adapter of one part."""
    if not isinstance(layer, AdaptedLinear):
        layer.adapters = nnx.Dict()
        _set_dense_class(layer, AdaptedLinear)
    layer.adapters[name] = adapter


def detach_all(layer: Any) -> None:
    if isinstance(layer, AdaptedLinear):
        del layer.adapters
        _set_dense_class(layer, nnx.Linear)


def _is_plain_linear(layer: nnx.Module) -> bool:
    return hasattr(layer, "parts") and dense_class(type(layer)) in (nnx.Linear, AdaptedLinear)


def _set_dense_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)
    if isinstance(layer.kernel, SwappedParam):
        install(layer, layer.kernel)
