"""Quantization-aware training."""

from typing import Any

from flax import nnx

from jax_nvfp4._ops.fake_quantize import fake_quantize
from jax_nvfp4._swap.lora.merging import fake_quantize_merged
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.report import LayerReport, nothing_packed
from jax_nvfp4.nnx._survey import select, survey, widen_selected


def fake_quantize_model(
    model: Any, *, include: Patterns = None, exclude: Patterns = None, method: str = "mse"
) -> Any:
    """Returns a view of a dense model that computes with the weights that `quantize_model` would give it.

    Call it inside the loss: gradients pass straight through to the dense weights. All other variables are
    the model's own, so dropout and batch statistics advance as usual.
    """
    view = nnx.clone(model, variables=False)
    parameters = survey(view)
    select(parameters, include, exclude)
    widen_selected(parameters)
    chosen = [p for p in parameters if not p.reason_to_skip]
    if not chosen:
        raise nothing_packed(
            LayerReport.of_skipped(p.path, p.holder, p.reason_to_skip or "") for p in parameters
        )
    for p in chosen:
        if p.base_scales:
            rounded = fake_quantize_merged(p.holder[...], p.layout, p.base_scales, method)
        else:
            rounded = p.layout.unfold(fake_quantize(p.layout.fold(p.holder[...]), axis=-1, method=method))
        p.install(nnx.Param(rounded))
    return view
