"""LoRA on a frozen NVFP4 base."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.layout import UnsupportedLayerError
from jax_nvfp4._swap.lora.factors import LoRA, scale_for
from jax_nvfp4._swap.lora.merging import Factors, add_to_kernel, is_finite_sum, merge_dense, merge_packed
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.report import LayerReport, Report, tree_bytes
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._graph import Visit, replace_child, walk
from jax_nvfp4.nnx._layers import Linear, dense_class, is_quantized
from jax_nvfp4.nnx._param import PackedParam
from jax_nvfp4.nnx._parts import PartAdapter, attach, detach_all, part_adapters, widened
from jax_nvfp4.nnx._placement import dense_sharding
from jax_nvfp4.nnx._survey import Parameter, survey
from jax_nvfp4.nnx._targets import lora_targets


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
    """Gives NVFP4 and FP8 layers an adapter of `nnx.LoRAParam`s, in place. Results do not change yet.

    Each layer adds `alpha / rank * x @ a @ b` to its product, and `alpha` defaults to `rank`. Unlike
    `nnx.LoRA`, this fits attention projections, einsums, stacks, experts and raw parameters. Embeddings get
    none. Experts get one each, if a pattern of `include` matches their layer's own name or only experts.

    Patterns may name the parts of a joined layer, such as `q_proj`, which then get an adapter each. A joined
    layer that one pattern selects whole gets a single adapter, unless it is FP8 or dense.

    A pattern of `include` that matches no quantized layer selects dense `nnx.Linear` layers instead.
    """
    scale, targets = scale_for(rank, alpha), lora_targets(model, include, exclude)
    for parameter, parts in targets.items():
        taken = [one.outputs for layer in parameter.layers for one in part_adapters(layer).values()]
        wanted = parts.values() or [range(parameter.layout.n)]
        overlaps = any(a.start < b.stop and b.start < a.stop for a in taken for b in wanted)
        if overlaps or getattr(parameter.holder, "lora_a", None) is not None:
            raise ValueError(
                f"{parameter.path or 'The layer'} has an adapter already. Merge it, or exclude it."
            )

    for parameter, parts in targets.items():
        param = parameter.holder
        *leading, n, k = parameter.layout.folded_shape(param.shape)
        for name, outputs in (parts or {"": range(n)}).items():
            lora = LoRA.initial(rngs.params(), (*leading, len(outputs), k), rank, scale, param_dtype)
            if parts:
                attach(parameter.layers[0], name, PartAdapter(lora, outputs.start))
            else:
                param.lora_a, param.lora_b = nnx.LoRAParam(lora.a), nnx.LoRAParam(lora.b)
                param.lora_scale = scale


@default_modes()
def merge_lora(model: Any, *, method: str | None = "mse") -> Report:
    """Adds each adapter to its NVFP4 base and removes it, in place.

    It takes the adapters of `add_lora`, `nnx.LoRALinear`, and `nnx.LoRA` around a swapped `nnx.Linear`. The
    sums stay in 4 bits, rounded stochastically so that even a small update survives. The same model always
    gives the same bytes, and an update of zero changes none. Dense and FP8 layers end up dense.

    Args:
        model: A swapped model.
        method: "mse" or "absmax", for the blocks whose update is large enough to need a new scale. `None`
            makes the layers dense instead.

    Returns:
        A report that prints as a table. Its errors are those that the merge adds, relative to the exact sums.
    """
    check_option("method", method, (*METHODS, None))
    adapters = _stock_adapters(model)
    factors = {p: _factors(p, adapters) for p in survey(model)}
    parameters = [p for p in factors if factors[p]]
    if not parameters:
        raise ValueError("The model has no adapter on an NVFP4 layer.")
    for p in parameters:
        _check_mergeable(p, adapters, method)
        if not _is_finite(p.holder, factors[p]):
            raise ValueError(
                f"The adapter of {p.path or 'the layer'} gives NaN or infinity. Nothing was merged."
            )

    lines = []
    for p in parameters:
        lines.append(_merge(p, factors.pop(p), method))
        for layer in p.layers[:1]:
            detach_all(layer)
            for visit in adapters.get(id(layer), ()):
                _remove(visit, layer)
    return Report(tuple(lines))


def _is_finite(param: Any, factors: Factors) -> bool:
    if isinstance(param, PackedParam):
        return is_finite_sum(param.weight, factors, param.pre_quant_scale)
    return is_finite_sum(param.dense() if isinstance(param, FP8Param) else param[...], factors)


def _merge(parameter: Parameter, factors: Factors, method: str | None) -> LayerReport:
    before = tree_bytes((parameter.stored, factors))
    parameter.widen()
    param = parameter.holder
    if not isinstance(param, PackedParam):
        dense, error = add_to_kernel(param[...], factors)
        param.set_value(dense)
        after, how = tree_bytes(dense), "dense"
    elif method is None:
        sharding = dense_sharding(param.codes, param.layout, param.origin)
        dense, error = merge_dense(param.weight, factors, param.layout, sharding, param.pre_quant_scale)
        parameter.install(param.as_param(dense))
        parameter.remember_base(param.weight)
        after, how = tree_bytes(dense), "dense"
    else:
        weight, error = merge_packed(param.weight, factors, method, param.pre_quant_scale)
        param.store(
            PackedParam.replacing(param, param.layout, weight, param.input_scale, param.pre_quant_scale)
        )
        param.lora_a, param.lora_b, param.lora_scale = None, None, 1.0
        after, how = tree_bytes(param.weight), "stochastic"
    known_error = float(error) if is_concrete(error) else None
    return LayerReport(parameter.path, param.shape, before, after, how, known_error)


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
        if len(set(map(id, parameter.layers))) > 1 and any(map(part_adapters, parameter.layers)):
            raise UnsupportedLayerError("its weight is also used without this adapter, or with another")
        if not visits:
            return
        adapter = visits[0].node
        if len(visits) != len(parameter.paths) or any(visit.node is not adapter for visit in visits):
            raise UnsupportedLayerError("its weight is also used without this adapter, or with another")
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


def _factors(parameter: Parameter, adapters: dict[int, list[Visit]]) -> Factors:
    param, factors = parameter.holder, []
    for layer in {id(layer): layer for layer in parameter.layers}.values():
        for _, part in sorted(part_adapters(layer).items()):
            factors.append(widened(part.lora, part.start, parameter.layout.n).scaled())
    if isinstance(param, PackedParam) and param.lora:
        factors.append(param.lora.scaled())
    for visit in [visit for layer in parameter.layers for visit in adapters.get(id(layer), ())][:1]:
        adapter = getattr(visit.node, "lora", visit.node)
        factors.append((adapter.lora_a[...], adapter.lora_b[...]))
    return factors


def _remove(visit: Visit, layer: Any) -> None:
    if visit.node is layer:
        if hasattr(layer, "lora"):
            del layer.lora
        object.__setattr__(layer, "__class__", Linear if is_quantized(layer) else nnx.Linear)
    else:
        replace_child(visit.ancestors[-1], visit.node, layer)
