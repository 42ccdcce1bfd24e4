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
from jax_nvfp4.nnx._kernel import PackedKernel, low_rank_update
from jax_nvfp4.nnx._layers import DenseExperts, Linear, dense_class, is_quantized
from jax_nvfp4.nnx._survey import Target, Visit, survey, walk
from jax_nvfp4.nnx._weights import packed_targets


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
    targets = packed_targets(model, include, exclude)
    targets = [t for t in targets if not any(isinstance(x, nnx.Embed | DenseExperts) for x in t.layers)]
    if not targets:
        raise ValueError("Only embeddings and experts are selected, and they take no adapter.")
    for target in targets:
        if target.kernel.lora_a is not None:
            raise ValueError(f"{target.path or 'The layer'} has an adapter already. Merge it, or exclude it.")
    for target in targets:
        kernel = target.kernel
        *leading, n, k = kernel.weight.shape
        a = jax.random.normal(rngs.params(), (*leading, k, rank), param_dtype) / math.sqrt(k)
        kernel.lora_a = nnx.LoRAParam(a)
        kernel.lora_b = nnx.LoRAParam(jnp.zeros((*leading, rank, n), param_dtype))
        kernel.lora_scale = 1.0 if alpha is None else float(alpha) / rank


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
    targets = [
        target
        for target in survey(model)
        if isinstance(target.kernel, PackedKernel)
        and (target.kernel.lora_a is not None or any(id(layer) in adapters for layer in target.layers))
    ]
    if not targets:
        raise ValueError("The model has no adapter on an NVFP4 layer.")
    for target in targets:
        _check_mergeable(target, adapters, method)
        largest_magnitudes(target.path, _merged(target, adapters), target.layout.folded)

    for target in targets:
        matrices, layer = _merged(target, adapters), target.layers[0]
        if method is None:
            target.install(nnx.Param(target.layout.unfold(matrices)))
        else:
            _requantize(target.kernel, matrices, method)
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
    targets = survey(view, include, exclude)
    if all(target.reason_to_skip for target in targets):
        raise nothing_packed(
            LayerReport.of_skipped(t.path, t.kernel, t.reason_to_skip or "") for t in targets
        )
    for target in targets:
        if not target.reason_to_skip:
            matrices = fake_quantize(target.layout.fold(target.kernel[...]), axis=-1, method=method)
            target.install(nnx.Param(target.layout.unfold(matrices)))
    return view


def _stock_adapters(model: Any) -> dict[int, list[Visit]]:
    """Every visit to a Flax adapter, by the id of the NVFP4 layer that it adds to."""
    adapters: dict[int, list[Visit]] = {}
    for visit in walk(model):
        base = visit.node.base_module if isinstance(visit.node, nnx.LoRA) else visit.node
        if isinstance(visit.node, nnx.LoRA | nnx.LoRALinear) and base is not None and is_quantized(base):
            adapters.setdefault(id(base), []).append(visit)
    return adapters


def _check_mergeable(target: Target, adapters: dict[int, list[Visit]], method: str | None) -> None:
    visits = [visit for layer in target.layers for visit in adapters.get(id(layer), ())]
    try:
        if method is None:
            for layer in target.layers:
                dense_class(type(layer))
        if not visits:
            return
        adapter = visits[0].node
        if len(visits) != len(target.paths) or any(visit.node is not adapter for visit in visits):
            raise UnsupportedLayerError("its kernel is also used without this adapter, or with another")
        base_class = dense_class(type(target.layers[0]))
        if isinstance(adapter, nnx.LoRA) and not all(visit.ancestors for visit in visits):
            raise UnsupportedLayerError("the nnx.LoRA is the model itself, so nothing can take its place")
        stock = (nnx.LoRALinear,) if adapter is target.layers[0] else (nnx.Linear, nnx.LoRA)
        if any(given is not cls for given, cls in zip((base_class, type(adapter)), stock, strict=False)):
            raise UnsupportedLayerError("a subclass may scale or gate the adapter in a way of its own")
    except UnsupportedLayerError as reason:
        raise ValueError(f"The adapter of {target.path or 'the layer'} cannot be merged: {reason}.") from None


def _merged(target: Target, adapters: dict[int, list[Visit]]) -> jax.Array:
    """`[..., N, K]`. Any `pre_quant_scale` is multiplied in."""
    matrices = target.kernel.matrices()
    if visits := adapters.get(id(target.layers[0])):
        adapter = getattr(visits[0].node, "lora", visits[0].node)
        matrices += low_rank_update(adapter.lora_a[...], adapter.lora_b[...])
    return matrices.astype(target.kernel.dtype)


def _requantize(kernel: PackedKernel, matrices: jax.Array, method: str) -> None:
    if kernel.pre_quant_scale is not None:  # It stays on the input, and so does the recorded input scale.
        matrices /= jnp.where(kernel.pre_quant_scale == 0, 1, kernel.pre_quant_scale)[..., None, :]
    weight, _ = convert(matrices, kernel.layout.folded, method)
    for leaf in LEAVES:
        variable = getattr(kernel, leaf)
        variable.set_value(jax.device_put(getattr(weight, leaf), variable.sharding))
    kernel.lora_a, kernel.lora_b, kernel.lora_scale = None, None, 1.0
    kernel.set_prepacked(kernel.swizzled_scales is not None)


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
