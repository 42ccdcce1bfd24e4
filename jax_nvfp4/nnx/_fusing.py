"""Calls linear layers or experts with the fused forms of `matmul` and `ragged_dot`, whatever they hold.

Layers that are only an NVFP4 weight and a bias become one fused product. An FP8 layer's kernel adds the
residual. Any others, such as dense, adapted or calibrating ones, are called as they are, with the forms in
plain JAX around them.
"""

from collections.abc import Sequence
from typing import Any

import jax
from flax.nnx.nn import dtypes

from jax_nvfp4._format import fusion
from jax_nvfp4._format.fusion import Fusion, RMSNorm
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._swap.modes import zero
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._layers import Experts, Linear
from jax_nvfp4.nnx._param import PackedParam


def call_layers(
    layers: Sequence[Any],
    x: jax.Array,
    group_sizes: jax.Array | None = None,
    *,
    norm: RMSNorm | None = None,
    gated: str | None = None,
    **arrays: Any,
) -> list[jax.Array]:
    """Returns each layer's output for `x`, or with `gated` the one output of a gate and an up.

    With `group_sizes` they are experts. `arrays` are `residual` and, for experts, `gather` and `combine`.
    """
    arrays = {name: array for name, array in arrays.items() if array is not None}
    if _are_one_product(layers, x):
        first: PackedParam = layers[0].kernel
        weights = tuple(layer.kernel._unstacked().T for layer in layers)
        options = {"norm": norm, "gated": gated, "quantize_x": first.quantize_x, **arrays}
        if group_sizes is not None:
            return jax.tree.leaves(ragged_dot(x, weights, group_sizes, **options))
        if first.quantize_x == "static":
            options |= {"quantize_x": True, "input_scale": first._input_scales()[0]}
        biases = tuple(None if layer.bias is None else layer.bias[...] for layer in layers)
        return jax.tree.leaves(matmul(x, weights, biases, **options))

    if "combine" in arrays:
        arrays["combine_positions"], arrays["combine_weights"] = arrays.pop("combine")
    rows = fusion.before(Fusion(), arrays | {"x": x if norm is None else norm(x)})
    if gated is None and arrays.keys() == {"residual"} and _adds_in_fp8(layers[0], rows, arrays["residual"]):
        [layer] = layers
        return [layer.kernel.multiply(rows, None, residual=arrays["residual"])]
    outputs = [layer(rows) if group_sizes is None else layer(rows, group_sizes) for layer in layers]
    return fusion.after(Fusion(activation=gated), arrays, outputs, outputs[0].dtype)


def _are_one_product(layers: Sequence[Any], x: jax.Array) -> bool:
    if len(layers) > len(fusion.SUFFIXES) or not all(_is_bare(layer, x) for layer in layers):
        return False
    modes = {layer.kernel.quantize_x for layer in layers}
    if "static" in modes:  # Each weight, and each expert, has its own scale for x.
        return len(layers) == 1 and type(layers[0]) is Linear
    return len(modes) == 1


def _adds_in_fp8(layer: Any, x: jax.Array, residual: jax.Array) -> bool:
    is_linear = type(layer) is Linear and layer.bias is None
    return is_linear and _is_bare(layer, x, FP8Param) and residual.dtype == x.dtype


def _is_bare(layer: Any, x: jax.Array, kind: type = PackedParam) -> bool:
    """Whether calling the layer would only multiply `x`, as it is, by a `kind` of weight and add a bias."""
    if type(layer) not in (Linear, Experts) or type(layer.kernel) is not kind:
        return False
    param: Any = layer.kernel
    bias = getattr(layer, "bias", None)
    options = (getattr(layer, name, None) for name in ("precision", "preferred_element_type"))
    extras = (getattr(param, name, None) for name in ("lora_a", "pre_quant_scale_bits"))
    if any(extra is not None for extra in (*extras, *options)):
        return False
    promoted = dtypes.canonicalize_dtype(
        x, zero(param.dtype), None if bias is None else bias[...], dtype=layer.dtype
    )
    return promoted == x.dtype
