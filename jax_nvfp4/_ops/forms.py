"""Checks the arguments that `matmul` and `ragged_dot` share, and makes operands of them."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._format.epilogue import check_epilogue
from jax_nvfp4._format.fusion import ACTIVATIONS, SUFFIXES, Fusion, Operands, RMSNorm, check_offset

QUANTIZE_X = (False, True, "fp8")


def is_several(w: Any) -> bool:
    return isinstance(w, tuple | list)


def check_weights(w: Any, rank: int, shape: str, advice: str = "") -> list[NVFP4Array]:
    """The one weight or the several, which may differ only in N."""
    weights = list(w) if is_several(w) else [w]
    if not 1 <= len(weights) <= len(SUFFIXES):
        raise ValueError(f"w must be one weight or a tuple of 1 to {len(SUFFIXES)}, got {len(weights)}.")
    for index, weight in enumerate(weights):
        name = f"w[{index}]" if is_several(w) else "w"
        check_array(name, weight)
        if weight.ndim != rank:
            raise ValueError(f"{name} must have shape {shape}, got {weight.shape}.{advice}")
        if weight.axis != -2:
            raise ValueError(
                f"{name} must be {shape} and blocked along K, but {weight!r} is blocked along its last axis. "
                "Pass w.T if it is [..., N, K], as checkpoints have it."
            )
        if weight.shape[:-1] != weights[0].shape[:-1]:
            raise ValueError(
                f"Weights that share an x may differ only in N, got {weights[0].shape} and {weight.shape}."
            )
    return weights


def weight_operands(weights: Sequence[NVFP4Array], several: bool, epilogue: Mapping[str, Any]) -> Operands:
    """The weights and their epilogues. With `several`, each argument has an entry for each weight."""
    for name, value in epilogue.items():
        if several and value is not None and not (is_several(value) and len(value) == len(weights)):
            raise ValueError(
                f"With a tuple of {len(weights)} weights, {name} must be None or a tuple of {len(weights)}: "
                "an array or None for each."
            )
    operands: Operands = {}
    for index, (w, suffix) in enumerate(zip(weights, SUFFIXES, strict=False)):
        own = {name: value[index] if several and value else value for name, value in epilogue.items()}
        operands |= {name + suffix: a for name, a in {"w": w, **check_epilogue(w.shape[-1], **own)}.items()}
    return operands


def check_forms(
    weights: Sequence[NVFP4Array], rows: tuple[Any, ...], norm: Any, gated: Any, residual: Any
) -> tuple[Fusion, Operands]:
    """The fusion and its operands, for a result whose shape starts with `rows`."""
    k, widths = weights[0].shape[-2], [w.shape[-1] for w in weights]
    validation.check_option("gated", gated, (None, *ACTIVATIONS))
    if gated and not (widths[0] % 2 == 0 if len(widths) == 1 else widths == widths[:1] * 2):
        raise ValueError(
            "gated needs a gate and an up of one N: a tuple of the two, or one weight that joins them, the "
            f"gate first. Got N = {', '.join(map(str, widths))}."
        )
    operands = {}
    if residual is not None:
        check_one_result("residual", weights, gated)
        operands["residual"] = validation.float_array("residual", residual)
        shape = (*rows, sum(widths) // 2 if gated else widths[0])
        if operands["residual"].shape != shape:
            raise ValueError(
                f"residual must have the result's shape {shape}, got {operands['residual'].shape}. To add "
                "one vector to every row, pass it as bias."
            )
    if norm is None:
        return Fusion(activation=gated), operands

    if not isinstance(norm, RMSNorm):
        raise TypeError(f"norm must be a jax_nvfp4.RMSNorm(gain, epsilon), got {type(norm).__name__}.")
    epsilon, offset = _static_number("epsilon", norm.epsilon), _static_number("offset", norm.offset)
    if epsilon < 0:
        raise ValueError(f"The norm's epsilon must not be negative, got {epsilon}.")
    check_offset(norm.gain, offset)
    if norm.gain is not None:
        operands["norm_gain"] = validation.float_array("the norm's gain", norm.gain)
        if operands["norm_gain"].shape != (k,):
            raise ValueError(f"The norm's gain must have shape ({k},), got {operands['norm_gain'].shape}.")
    return Fusion(epsilon, offset, gated), operands


def check_one_result(name: str, weights: Sequence[NVFP4Array], gated: Any) -> None:
    if len(weights) > 1 and not gated:
        raise ValueError(f"{name} needs one result, but {len(weights)} weights without gated give one each.")


def check_quantize_x(quantize_x: Any, input_scale: Any, packed: bool = False) -> Operands:
    """The operands that say how x is quantized."""
    validation.check_option("quantize_x", quantize_x, QUANTIZE_X)
    if packed and quantize_x == "fp8":
        raise ValueError('quantize_x="fp8" needs a dense x, and this one is in NVFP4 already.')
    if input_scale is None:
        return {}
    if packed or quantize_x in (False, "fp8"):
        raise ValueError(
            "input_scale is the scale to quantize x under. It needs a dense x and quantize_x=True."
        )
    scale = validation.as_array("input_scale", input_scale)
    if scale.size != 1:
        raise ValueError(f"input_scale must be a scalar, got shape {scale.shape}.")
    validation.check_given_scale("input_scale", scale)
    return {"input_scale": validation.on_device(scale.reshape(()).astype(np.float32))}


def _static_number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"The norm's {name} must be a Python number, got {type(value).__name__}.")
    if not math.isfinite(value):
        raise ValueError(f"The norm's {name} must be finite, got {value}.")
    return float(value)
