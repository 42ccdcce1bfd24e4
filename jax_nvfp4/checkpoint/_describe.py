"""Describes the tensors that were written, in the configs that serving engines read."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._engines import HEAD, experts_of, joined_with, layer_of
from jax_nvfp4.checkpoint._tensors import FP8Weight, NVFP4Weight, Tensor, split_name

_PRODUCER = {"name": "jax-nvfp4"}
_FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE}
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
# ModelOpt's name for each kind of layer, and what it says of its weights and its inputs.
_ALGORITHMS: dict[str, dict[str, Any]] = {
    "W4A16_NVFP4": {"weights": _FP4},
    "NVFP4": {"input_activations": _FP4, "weights": _FP4},
    "NVFP4_AWQ": {"input_activations": _FP4, "weights": _FP4},
    "FP8": {"input_activations": _FP8, "weights": _FP8},
    "FP8_PER_CHANNEL_PER_TOKEN": {
        "input_activations": {**_FP8, "dynamic": True, "strategy": "token"},
        "weights": {**_FP8, "strategy": "channel"},
    },
}


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of a checkpoint, by name.

    Attributes:
        quantized: The weights of those in NVFP4 or FP8.
        calibrated: Those with an `input_scale`.
        dense: The others that engines would quantize unless they are told not to.
        smoothed: Whether a layer has AWQ's `pre_quant_scale`.
        kv_cache: What the config says of a quantized KV cache, if there is one.
    """

    quantized: dict[str, NVFP4Weight | FP8Weight]
    calibrated: set[str]
    dense: set[str]
    smoothed: bool
    kv_cache: Mapping[str, Any] | None

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], kv_cache: Mapping[str, Any] | None) -> "Layers":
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
            kv_cache or (_FP8 if "k_scale" in suffixes else None),
        )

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
                if sibling is not weight and _second_level_scales(sibling) != _second_level_scales(weight):
                    return f"{layer} and {other} have different second-level scales"
        return None


def _parents(layer: str) -> Iterator[str]:
    """Yields the modules that a layer lies in, the outermost first."""
    return (layer[:i] for i, character in enumerate(layer) if character == ".")


def _second_level_scales(weight: NVFP4Weight | FP8Weight) -> bytes | None:
    return weight.scale.read().tobytes() if isinstance(weight, NVFP4Weight) else None


def modelopt_configs(layers: Layers) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `quantization_config` and the content of `hf_quant_config.json`."""
    layers_of: dict[str, list[str]] = defaultdict(list)
    for layer in layers.quantized:
        layers_of[_algorithm(layer, layers)].append(layer)
    mixed = len(layers_of) > 1

    common: dict[str, Any] = {"quant_algo": "MIXED_PRECISION" if mixed else next(iter(layers_of))}
    common["group_size"] = BLOCK_SIZE
    if mixed:
        common["quantized_layers"] = {
            name: {"quant_algo": algorithm, **({"group_size": BLOCK_SIZE} if "NVFP4" in algorithm else {})}
            for algorithm, names in layers_of.items()
            for layer in names
            for name in (layer, experts_of(layer) or layer)
        }
    groups = {
        f"group_{i}": {**_ALGORITHMS[algorithm], "targets": names if mixed else ["Linear"]}
        for i, (algorithm, names) in enumerate(layers_of.items())
    }
    # Engines join and rename layers, which only a wildcard covers. SGLang wants experts by their module.
    excluded = sorted({*layers.dense, *layers.dense_experts(), *(f"{m}.*" for m in layers.dense_modules())})
    embedded = {**common, "config_groups": groups, "ignore": excluded, "producer": _PRODUCER}
    separate = {**common, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    if layers.kv_cache:
        four_bits = layers.kv_cache.get("num_bits") == 4
        embedded["kv_cache_scheme"] = _FP4 if four_bits else _FP8
        separate["kv_cache_quant_algo"] = "NVFP4" if four_bits else "FP8"
    if layers.smoothed:
        separate |= {"has_zero_point": False, "pre_quant_scale": True}
    return {**embedded, "quant_method": "modelopt"}, {"producer": _PRODUCER, "quantization": separate}


def _algorithm(layer: str, layers: Layers) -> str:
    weight = layers.quantized[layer]
    if isinstance(weight, FP8Weight):
        return "FP8" if weight.scale.size == 1 else "FP8_PER_CHANNEL_PER_TOKEN"
    if layers.smoothed:
        return "NVFP4_AWQ"
    return "NVFP4" if layer in layers.calibrated else "W4A16_NVFP4"
