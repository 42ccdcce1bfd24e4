"""NVFP4 layers for Flax NNX, and the swap that puts them into an existing model."""

from jax_nvfp4._swap.report import LayerReport, Report
from jax_nvfp4.nnx._fake_quantize import fake_quantize_model
from jax_nvfp4.nnx._layers import DenseExperts, Experts, Linear, is_quantized
from jax_nvfp4.nnx._lora import add_lora, merge_lora
from jax_nvfp4.nnx._param import PackedParam
from jax_nvfp4.nnx._placement import Packed
from jax_nvfp4.nnx._swap import quantize_model
from jax_nvfp4.nnx._weights import configure, get_weight, set_weight

__all__ = [
    "DenseExperts",
    "Experts",
    "LayerReport",
    "Linear",
    "Packed",
    "PackedParam",
    "Report",
    "add_lora",
    "configure",
    "fake_quantize_model",
    "get_weight",
    "is_quantized",
    "merge_lora",
    "quantize_model",
    "set_weight",
]
