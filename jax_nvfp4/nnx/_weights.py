"""Puts given NVFP4 bytes into a layer, reads them back, and sets how swapped layers run."""

import gc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._format.validation import check_given_scale, check_option, holds
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._layers import SWAPPABLE, DenseExperts, install, is_quantized, param_of, required_layout
from jax_nvfp4.nnx._param import QUANTIZE_X, PackedParam, QuantizeX
from jax_nvfp4.nnx._parts import part_adapters
from jax_nvfp4.nnx._survey import Parameter, select, survey


@default_modes()
def set_weight(
    layer: nnx.Module,
    weight: NVFP4Array,
    *,
    bias: Any = None,
    input_scale: Any = None,
    pre_quant_scale: Any = None,
) -> None:
    """Makes a dense, abstract or swapped layer hold `weight`, sharded as its old one was.

    Layers that share the old weight share the new one.

    Args:
        layer: A stock layer that `quantize_model` swaps.
        weight: `[..., N, K]` as checkpoints have it, or `[..., K, N]` as `quantize` gives it.
        bias: Replaces the layer's bias.
        input_scale: A scalar or `[...]`, for `quantize_x="static"`.
        pre_quant_scale: `[..., K]`. It multiplies the input, as AWQ needs.
    """
    check_array("weight", weight)
    weight = weight if weight.axis == -1 else weight.T
    layout, old = required_layout(layer), param_of(layer)
    old = old.abstract_param() if isinstance(old, FP8Param) else old
    needed = layout.folded_shape(old.shape)
    if weight.shape != needed:
        raise ValueError(f"The layer needs a weight of shape [..., N, K] = {needed}, got {weight.shape}.")
    if input_scale is not None:
        input_scale = _fitted("input_scale", input_scale, needed[:-2])
        check_given_scale("input_scale", input_scale)
    if pre_quant_scale is not None:
        if isinstance(layer, nnx.Embed):
            raise ValueError("An embedding takes no pre_quant_scale.")
        if isinstance(old, PackedParam) and old.is_raw:
            raise ValueError(
                "The layer's weight is a raw parameter, which takes no pre_quant_scale. Exclude it from the "
                "swap, and then set it."
            )
        pre_quant_scale = _fitted("pre_quant_scale", pre_quant_scale, (*needed[:-2], layout.k))
    old_bias: Any = getattr(layer, "bias", None)
    if bias is not None:
        if old_bias is None or np.size(bias) != np.prod(old_bias.shape):
            has = "no bias" if old_bias is None else f"a bias of shape {old_bias.shape}"
            raise ValueError(f"The layer has {has}, got one of shape {np.shape(bias)}.")
        bias = jnp.asarray(bias, old_bias.dtype).reshape(old_bias.shape)

    param = PackedParam.replacing(old, layout, weight.astype(old.dtype), input_scale, pre_quant_scale)
    if isinstance(old, PackedParam):  # In place, for every layer that shares it.
        _check_static_scale("The layer", param, old.quantize_x)
        old.store(param)
    else:
        for sharer in _layers_that_hold(old, layer):
            install(sharer, param)
    if bias is not None:
        sharding = getattr(old_bias.get_value(), "sharding", None) if is_concrete(bias) else None
        on_devices = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
        old_bias.set_value(jax.device_put(bias, sharding) if on_devices else bias)


def get_weight(layer: nnx.Module) -> NVFP4Array:
    """A swapped layer's weight as `[..., N, K]`, the way checkpoints have it."""
    if not is_quantized(layer):
        raise ValueError(f"This {type(layer).__name__} holds no NVFP4 weight.")
    param = param_of(layer)
    if param.lora_a is not None or part_adapters(layer):
        raise ValueError("The layer has a LoRA adapter, which its weight leaves out. Call merge_lora first.")
    return param.weight


@default_modes()
def configure(
    model: Any,
    *,
    quantize_x: QuantizeX | None = None,
    prepack: bool | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> None:
    """Sets how a model's NVFP4 layers run. `None` leaves an option as it is.

    Args:
        model: A swapped model, or one layer.
        quantize_x: `True` quantizes each input row under its own scale, and `"static"` under the layer's
            `input_scale`. `"fp8"` multiplies in FP8, as for `jax_nvfp4.matmul`.
        prepack: Whether to keep a second copy of the block scales in the layout that SM120 reads.
        include, exclude: As for `quantize_model`.
    """
    check_option("quantize_x", quantize_x, (None, *QUANTIZE_X))
    check_option("prepack", prepack, (None, False, True))
    parameters = survey(model)
    select(parameters, include, exclude)
    parameters = [p for p in parameters if isinstance(p.holder, PackedParam) and not p.unselected]
    if not parameters:
        raise ValueError("No NVFP4 layer is selected. Call quantize_model first.")
    for parameter in parameters:
        _check_static_scale(parameter.path or "The layer", parameter.holder, quantize_x)
    for parameter in parameters:
        apply_options(parameter, quantize_x, prepack)


def apply_options(parameter: Parameter, quantize_x: QuantizeX | None, prepack: bool | None) -> None:
    if quantize_x is not None:
        parameter.holder.quantize_x = quantize_x
    # Neither ragged_dot nor a raw parameter's products read the second copy.
    if prepack is not None and parameter.layers and not isinstance(parameter.layers[0], DenseExperts):
        parameter.holder.set_prepacked(prepack)


def _layers_that_hold(variable: nnx.Variable, layer: nnx.Module) -> list[nnx.Module]:
    """Finds every layer with this dense weight. Raises if one of them uses it in another way."""
    if not is_concrete(variable.get_value()):  # A layer that is left with an abstract weight cannot run.
        return [layer]
    # A variable does not know who holds it, and the caller gives us only one layer.
    holders = [layer]
    for referrer in gc.get_referrers(variable):
        if isinstance(referrer, dict) and referrer is not vars(layer) and "_pytree__state" in referrer:
            holders += [m for m in gc.get_referrers(referrer) if isinstance(m, nnx.Module)]
        elif isinstance(referrer, nnx.Module) and referrer is not layer:
            holders.append(referrer)
    for holder in holders[1:]:
        if (
            not isinstance(holder, SWAPPABLE)
            or param_of(holder) is not variable
            or required_layout(holder) != required_layout(layer)
        ):
            raise ValueError(
                f"The layer's weight is tied to {type(holder).__name__}, which cannot use it in NVFP4. Give "
                "one of them an nnx.Param of its own first."
            )
    return holders


def _check_static_scale(name: str, param: PackedParam, quantize_x: QuantizeX | None) -> None:
    if quantize_x == "static" and param.is_raw:
        raise ValueError(f'{name} is a raw parameter, which takes no quantize_x="static". Pass True.')
    bits = param.input_scale_bits.get_value()
    if quantize_x == "static" and is_concrete(bits) and not holds(lambda b: b > 0, bits):
        raise ValueError(
            f'{name} has no input_scale for quantize_x="static". Calibrate it, or pass quantize_x=True.'
        )


def _fitted(name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
    values = jnp.asarray(values, jnp.float32)
    if values.shape != shape and (values.size != 1 or name != "input_scale"):
        raise ValueError(f"{name} must have shape {shape}, got {values.shape}.")
    if not holds(jnp.isfinite, values):
        raise ValueError(f"{name} must be finite.")
    return values if values.shape == shape else values.reshape(())
