"""LoRA on a frozen NVFP4 base, and quantization-aware training."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.fake_quantize import fake_quantize
from jax_nvfp4._swap.conversion import LEAVES, convert, largest_magnitudes
from jax_nvfp4._swap.layout import UnsupportedLayerError
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.report import LayerReport, nothing_packed
from jax_nvfp4.nnx._layers import DenseExperts, Linear, dense_class, is_quantized
from jax_nvfp4.nnx._param import PackedParam, low_rank_update
from jax_nvfp4.nnx._survey import Parameter, Visit, survey, walk
from jax_nvfp4.nnx._weights import packed_parameters


@default_modes()
def add_lora(
    model: Any,
    rank: int,
    *,
    alpha: float | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    param_dtype: Any = jnp.float32,
    rngs: nnx.Rngs,
) -> None:
    """Gives NVFP4 layers an adapter of `nnx.LoRAParam`s, in place. The model's results do not change yet.

    Each layer adds `alpha / rank * x @ a @ b` to its product, and `alpha` defaults to `rank`. Unlike
    `nnx.LoRA`, this fits attention projections, einsums and stacks. Embeddings and experts get none.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a positive integer, got {rank!r}.")
    parameters = packed_parameters(model, include, exclude)
    parameters = [p for p in parameters if not any(isinstance(x, nnx.Embed | DenseExperts) for x in p.layers)]
    if not parameters:
        raise ValueError("Only embeddings and experts are selected, and they take no adapter.")
    for parameter in parameters:
        if parameter.holder.lora_a is not None:
            raise ValueError(
                f"{parameter.path or 'The layer'} has an adapter already. Merge it, or exclude it."
            )
    for parameter in parameters:
        param = parameter.holder
        *leading, n, k = param.weight.shape
        a = jax.random.normal(rngs.params(), (*leading, k, rank), param_dtype) / math.sqrt(k)
        param.lora_a = nnx.LoRAParam(a)
        param.lora_b = nnx.LoRAParam(jnp.zeros((*leading, rank, n), param_dtype))
        param.lora_scale = 1.0 if alpha is None else float(alpha) / rank


@default_modes()
def merge_lora(model: Any, *, method: str | None = "mse") -> None:
    """Adds each adapter to its NVFP4 base and removes it, in place.

    It takes the adapters of `add_lora`, `nnx.LoRALinear`, and `nnx.LoRA` around a swapped `nnx.Linear`.

    Args:
        model: A swapped model.
        method: How to quantize the sums. Rounding erases an update much smaller than a 4-bit step, so `None`
            leaves those layers dense: exact, and ready for `quantize_model` with calibration.
    """
    check_option("method", method, (*METHODS, None))
    adapters = _stock_adapters(model)
    parameters = [
        parameter
        for parameter in survey(model)
        if isinstance(parameter.holder, PackedParam)
        and (parameter.holder.lora_a is not None or any(id(layer) in adapters for layer in parameter.layers))
    ]
    if not parameters:
        raise ValueError("The model has no adapter on an NVFP4 layer.")
    for parameter in parameters:
        _check_mergeable(parameter, adapters, method)
        largest_magnitudes(parameter.path, _merged(parameter, adapters), parameter.layout.folded)

    for parameter in parameters:
        matrices, layer = _merged(parameter, adapters), parameter.layers[0]
        if method is None:
            parameter.install(nnx.Param(parameter.layout.unfold(matrices)))
        else:
            _requantize(parameter.holder, matrices, method)
        for visit in adapters.get(id(layer), ()):
            _remove(visit, layer)


def fake_quantize_model(
    model: Any, *, include: Patterns = None, exclude: Patterns = None, method: str = "mse"
) -> Any:
    """A view of a dense model that computes with the weights that `quantize_model` would give it.

    Call it inside the loss: gradients pass straight through to the dense kernels. All other variables are
    the model's own, so dropout and batch statistics advance as usual.
    """
    view = nnx.clone(model, variables=False)
    parameters = survey(view, include, exclude)
    if all(parameter.reason_to_skip for parameter in parameters):
        raise nothing_packed(
            LayerReport.of_skipped(p.path, p.holder, p.reason_to_skip or "") for p in parameters
        )
    for parameter in parameters:
        if not parameter.reason_to_skip:
            matrices = fake_quantize(parameter.layout.fold(parameter.holder[...]), axis=-1, method=method)
            parameter.install(nnx.Param(parameter.layout.unfold(matrices)))
    return view


def _stock_adapters(model: Any) -> dict[int, list[Visit]]:
    """Every visit to a Flax adapter, by the id of the NVFP4 layer that it adds to."""
    adapters: dict[int, list[Visit]] = {}
    for visit in walk(model):
        base = visit.node.base_module if isinstance(visit.node, nnx.LoRA) else visit.node
        if isinstance(visit.node, nnx.LoRA | nnx.LoRALinear) and base is not None and is_quantized(base):
            adapters.setdefault(id(base), []).append(visit)
    return adapters


def _check_mergeable(parameter: Parameter, adapters: dict[int, list[Visit]], method: str | None) -> None:
    visits = [visit for layer in parameter.layers for visit in adapters.get(id(layer), ())]
    try:
        if method is None:
            for layer in parameter.layers:
                dense_class(type(layer))
        if not visits:
            return
        adapter = visits[0].node
        if len(visits) != len(parameter.paths) or any(visit.node is not adapter for visit in visits):
            raise UnsupportedLayerError("its param is also used without this adapter, or with another")
        base_class = dense_class(type(parameter.layers[0]))
        if isinstance(adapter, nnx.LoRA) and not all(visit.ancestors for visit in visits):
            raise UnsupportedLayerError("the nnx.LoRA is the model itself, so nothing can take its place")
        stock = (nnx.LoRALinear,) if adapter is parameter.layers[0] else (nnx.Linear, nnx.LoRA)
        if any(given is not cls for given, cls in zip((base_class, type(adapter)), stock, strict=False)):
            raise UnsupportedLayerError("a subclass may scale or gate the adapter in a way of its own")
    except UnsupportedLayerError as reason:
        raise ValueError(
            f"The adapter of {parameter.path or 'the layer'} cannot be merged: {reason}."
        ) from None


def _merged(parameter: Parameter, adapters: dict[int, list[Visit]]) -> jax.Array:
    """`[..., N, K]`. Any `pre_quant_scale` is multiplied in."""
    matrices = parameter.holder.matrices()
    if visits := adapters.get(id(parameter.layers[0])):
        adapter = getattr(visits[0].node, "lora", visits[0].node)
        matrices += low_rank_update(adapter.lora_a[...], adapter.lora_b[...])
    return matrices.astype(parameter.holder.dtype)


def _requantize(param: PackedParam, matrices: jax.Array, method: str) -> None:
    if param.pre_quant_scale is not None:  # It stays on the input, and so does the recorded input scale.
        matrices /= jnp.where(param.pre_quant_scale == 0, 1, param.pre_quant_scale)[..., None, :]
    weight, _ = convert(matrices, param.layout.folded, method)
    for leaf in LEAVES:
        variable = getattr(param, leaf)
        variable.set_value(jax.device_put(getattr(weight, leaf), variable.sharding))
    param.lora_a, param.lora_b, param.lora_scale = None, None, 1.0
    param.set_prepacked(param.swizzled_scales is not None)


def _remove(visit: Visit, layer: Any) -> None:
    if visit.node is layer:
        if hasattr(layer, "lora"):
            del layer.lora
        object.__setattr__(layer, "__class__", Linear if is_quantized(layer) else nnx.Linear)
        return
    parent = visit.ancestors[-1]

    def is_module(value: Any) -> bool:
        return isinstance(value, nnx.Module)

    for name, value in list(vars(parent).items()):
        if any(leaf is visit.node for leaf in jax.tree.leaves(value, is_module)):
            setattr(
                parent,
                name,
                jax.tree.map(lambda m: layer if m is visit.node else m, value, is_leaf=is_module),
            )
