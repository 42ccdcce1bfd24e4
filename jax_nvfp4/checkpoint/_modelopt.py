"""Writes ModelOpt's format, which vLLM, SGLang and TensorRT-LLM read."""

from collections import defaultdict
from typing import Any

import numpy as np

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4.checkpoint._encode import Encoded
from jax_nvfp4.checkpoint._engines import experts_of
from jax_nvfp4.checkpoint._folder import QUANT_CONFIG
from jax_nvfp4.checkpoint._layers import Layers
from jax_nvfp4.checkpoint._safetensors import DTYPES
from jax_nvfp4.checkpoint._tensors import FP8_BLOCK, FP8Weight, split_name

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
    "FP8_PB_WO": {"weights": {**_FP8, "strategy": "block", "block_structure": FP8_BLOCK}},
}


def holds_fp8_tile(tile: tuple[int, int]) -> bool:
    return tile == FP8_BLOCK


def convert(tensors: Encoded) -> Encoded:
    """Gives each FP8 layer one of this format's three forms. `encode` has given the tensors its names.

    Such a layer has one scale for its weight and one for its input, or else a scale for each row or block
    of its weight and none for its input.
    """
    rows: dict[str, int] = {}
    scales: dict[str, np.ndarray] = {}
    for name, value in tensors:
        layer, suffix = split_name(name)
        if suffix == "weight" and value.dtype == DTYPES["F8_E4M3"]:
            rows[layer] = len(value)
        if layer in rows and suffix in ("weight_scale", "input_scale"):
            scales[name] = value.astype(np.float32)
        else:
            yield name, value
        del value  # Or it would stay in memory while the next one is made.
    for name, scale in scales.items():
        layer, suffix = split_name(name)
        n = rows[layer]
        is_static = f"{layer}input_scale" in scales and scales.get(f"{layer}weight_scale", scale).size == 1
        if is_static:
            yield name, scale.squeeze()
        elif suffix == "weight_scale" and scale.size > 1 and scale.shape not in ((n,), (n, 1)):
            yield name, scale[:, None, :, None]
        elif suffix == "weight_scale":
            yield name, np.full(n, scale.item(), np.float32) if scale.size == 1 else scale.squeeze()


def describe(layers: Layers) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `quantization_config` and, by its name, the content of `hf_quant_config.json`."""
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
    if layers.has_kv_scales or layers.earlier.get("kv_cache_scheme"):  # A cache may be cast with no scale.
        four_bits = layers.kv_cache_bits == 4
        embedded["kv_cache_scheme"] = _FP4 if four_bits else _FP8
        separate["kv_cache_quant_algo"] = "NVFP4" if four_bits else "FP8"
    if layers.smoothed:
        separate |= {"has_zero_point": False, "pre_quant_scale": True}
    files = {QUANT_CONFIG: {"producer": _PRODUCER, "quantization": separate}}
    return {**embedded, "quant_method": "modelopt"}, files


def _algorithm(layer: str, layers: Layers) -> str:
    weight = layers.quantized[layer]
    if isinstance(weight, FP8Weight):
        if weight.scale.size == 1:
            return "FP8"
        return "FP8_PB_WO" if weight.tile == FP8_BLOCK else "FP8_PER_CHANNEL_PER_TOKEN"
    if layers.smoothed:
        return "NVFP4_AWQ"
    return "NVFP4" if layer in layers.calibrated else "W4A16_NVFP4"
