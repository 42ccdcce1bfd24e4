"""Sorts the tensors that were written into the layers that a format's configs must describe."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._engines import HEAD, experts_of, joined_with, layer_of
from jax_nvfp4.checkpoint._tensors import FP8Weight, NVFP4Weight, Tensor, split_name


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of a checkpoint, by name.

    Attributes:
        quantized: The weights of those in NVFP4 or FP8.
        calibrated: Those with an `input_scale`.
        dense: The others that engines would quantize unless they are told not to.
        smoothed: Whether a layer has AWQ's `pre_quant_scale`.
        has_kv_scales: Whether there are scales for a quantized KV cache.
        earlier: The `quantization_config` that the model came with, for what its tensors do not show.
    """

    quantized: dict[str, NVFP4Weight | FP8Weight]
    calibrated: set[str]
    dense: set[str]
    smoothed: bool
    has_kv_scales: bool
    earlier: Mapping[str, Any]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], earlier: Mapping[str, Any]) -> "Layers":
        weights = {n: t for n, t in sorted(tensors.items()) if isinstance(t, NVFP4Weight | FP8Weight)}
        quantized = {layer_of(name): weight for name, weight in weights.items()}
        dense = {
            layer_of(name)
            for name, tensor in tensors.items()
            if (len(tensor.shape) > 1 and layer_of(name) != name)
            or (len(tensor.shape) > 2 and experts_of(name))
        }
        # A tied head has no tensor, yet engines build a layer for it.
        dense |= {HEAD, *(f"language_model.{HEAD}" for name in tensors if name.startswith("language_model."))}
        suffixes = {split_name(name)[1] for name in tensors}
        return cls(
            quantized,
            {layer_of(name) for name in weights if input_scale_name(name) in tensors},
            dense - quantized.keys(),
            "pre_quant_scale" in suffixes,
            "k_scale" in suffixes,
            earlier,
        )

    @property
    def kv_cache_bits(self) -> int:
        return 4 if (self.earlier.get("kv_cache_scheme") or {}).get("num_bits") == 4 else 8

    def dense_modules(self) -> set[str]:
        """Returns the outermost modules that hold dense layers and no quantized one."""
        mixed = {parent for layer in self.quantized for parent in _parents(layer)}
        outermost = (next((p for p in _parents(layer) if p not in mixed), None) for layer in self.dense)
        return set(filter(None, outermost))

    def dense_experts(self) -> set[str]:
        """Returns the modules `...experts` that hold no quantized layer."""
        return set(filter(None, map(experts_of, self.dense))) - set(map(experts_of, self.quantized))

    def conflict(self) -> str | None:
        """Returns what would stop an engine from joining the layers that it runs as one, if anything."""
        packed_experts = set(filter(None, map(experts_of, self.quantized)))
        for layer in sorted(self.dense):
            if experts_of(layer) in packed_experts:
                return f"{layer} is dense and other experts of that layer are not"
        for layer, weight in self.quantized.items():
            for other in joined_with(layer):
                sibling = self.quantized.get(other, weight)
                if other in self.dense or type(sibling) is not type(weight):
                    return f"{layer} and {other} are not quantized alike"
                # Some published checkpoints have such scales, and saving one again changes nothing.
                if not self.earlier and _second_level_scales(sibling) != _second_level_scales(weight):
                    return f"{layer} and {other} have different second-level scales"
        return None


def _parents(layer: str) -> Iterator[str]:
    """Yields the modules that a layer lies in, the outermost first."""
    return (layer[:i] for i, character in enumerate(layer) if character == ".")


def _second_level_scales(weight: NVFP4Weight | FP8Weight) -> bytes | None:
    return weight.scale.read().tobytes() if isinstance(weight, NVFP4Weight) else None
