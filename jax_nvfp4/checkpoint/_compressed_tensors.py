"""Writes the compressed-tensors format, which transformers reads as well as vLLM and SGLang."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4.checkpoint._encode import Encoded
from jax_nvfp4.checkpoint._engines import experts_of
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._layers import Layers
from jax_nvfp4.checkpoint._tensors import FP8Weight, split_name

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
_FP4 = {**_FP8, "num_bits": 4, "strategy": "tensor_group", "group_size": BLOCK_SIZE}
_FP4 |= {"scale_dtype": "torch.float8_e4m3fn"}


def holds_fp8_tile(tile: tuple[int, int]) -> bool:
    return True


def _no_form(name: str, problem: str) -> CheckpointError:
    return CheckpointError(
        f"tensor {name!r} {problem}, which compressed-tensors has no form for. Use the modelopt format"
    )


def convert(tensors: Encoded) -> Encoded:
    """Renames the tensors that `encode` gives, and turns second-level scales into divisors."""
    packed: set[str] = set()
    for name, value in tensors:
        layer, suffix = split_name(name)
        if suffix == "pre_quant_scale":
            raise _no_form(name, "is AWQ's scale of a layer's input")
        if name.endswith("weight_scale_2"):
            if suffix != "weight_scale_2":
                raise _no_form(name.removesuffix("_weight_scale_2"), "is a stack of NVFP4 experts")
            name, value = f"{layer}weight_global_scale", _divisor(value)
        elif suffix == "weight" and value.dtype == np.uint8 and value.ndim == 2:
            name = f"{layer}weight_packed"
            packed.add(layer)
        elif suffix == "input_scale" and layer in packed:
            name, value = f"{layer}input_global_scale", _divisor(value)
        elif suffix in ("k_scale", "v_scale"):  # They belong to the attention module here.
            name, value = re.sub(r"[kv]_proj\.$", "", layer) + suffix, np.atleast_1d(value)
        elif suffix == "weight_scale" and value.ndim == 1 and value.size > 1:
            value = value[:, None]
        elif suffix in ("input_scale", "weight_scale"):
            value = np.atleast_1d(value)
        yield name, value
        del value  # Or it would stay in memory while the next one is made.


def _divisor(scale: np.ndarray) -> np.ndarray:
    """Returns float32 `1 / scale`, or its neighbour if only that gives `scale` back when it is inverted."""
    scale = np.atleast_1d(scale).astype(np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        divisor = best = 1 / scale
        for direction in np.float32([0, np.inf]):
            neighbour = np.nextafter(divisor, direction)
            best = np.where((1 / best != scale) & (1 / neighbour == scale), neighbour, best)
    return best


def describe(layers: Layers) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `quantization_config`, and no other file."""
    schemes: list[dict[str, Any]] = []
    members: dict[int, set[str]] = defaultdict(set)
    for layer in layers.quantized:
        if (scheme := _scheme(layer, layers)) not in schemes:
            schemes.append(scheme)
        members[schemes.index(scheme)].add(layer)

    groups = {}
    for i, scheme in enumerate(schemes):
        others = layers.quantized.keys() - members[i]
        split_experts = set(map(experts_of, others))
        names = {m if (m := experts_of(layer)) and m not in split_experts else layer for layer in members[i]}
        groups[f"group_{i}"] = {**scheme, "targets": _patterns(names, others) if others else ["Linear"]}
    formats = {scheme["format"] for scheme in schemes}
    modules = layers.dense_modules()
    inside = tuple(f"{module}." for module in modules)
    outermost = modules | {layer for layer in layers.dense if not layer.startswith(inside)}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(layers.dense) + _patterns(outermost, layers.quantized),
        "kv_cache_scheme": (_FP4 if layers.kv_cache_bits == 4 else _FP8) if layers.has_kv_scales else None,
    }, {}


def _scheme(layer: str, layers: Layers) -> dict[str, Any]:
    weight, calibrated = layers.quantized[layer], layer in layers.calibrated
    if not isinstance(weight, FP8Weight):
        inputs = {**_FP4, "dynamic": "local"} if calibrated else None
        return {"format": "nvfp4-pack-quantized", "weights": _FP4, "input_activations": inputs}
    weights = _FP8
    if weight.tile == (1, weight.shape[1]):
        weights = {**_FP8, "strategy": "channel"}
    elif weight.scale.size > 1:
        weights = {**_FP8, "strategy": "block", "block_structure": weight.tile}
    inputs = _FP8 if calibrated else _dynamic_fp8_inputs(layers)
    return {"format": "float-quantized", "weights": weights, "input_activations": inputs}


def _dynamic_fp8_inputs(layers: Layers) -> dict[str, Any] | None:
    """Returns how the model came quantizing inputs to FP8 with no stored scale, which no tensor shows."""
    for group in (layers.earlier.get("config_groups") or {}).values():
        inputs = group.get("input_activations") or {}
        if inputs.get("num_bits") == 8 and inputs.get("dynamic"):
            return {**_FP8, **inputs}
    return None


def _patterns(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Returns a regex for each layer or module, that matches all in it and none of the `others`.

    Where it can, it leaves out the `model.` and `language_model.` in front, which readers rearrange.
    """
    parts = [other.split(".") for other in others]
    taken = {".".join(p[i:j]) for p in parts for j in range(len(p) + 1) for i in range(j)}
    patterns = []
    for name in sorted(names):
        inner = re.sub(r"^((language_)?model\.)+", "", name)
        start = re.escape(name) if inner in taken else rf"(.*\.)?{re.escape(inner)}"
        patterns.append(rf"re:{start}(\..*)?$")
    return patterns
