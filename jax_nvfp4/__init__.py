"""4-bit NVFP4 weights for JAX."""

from jax_nvfp4._backends.common.extension import export_checks
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._format.partition_spec import partition_spec
from jax_nvfp4._ops.concatenate import concatenate
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.explain import explain
from jax_nvfp4._ops.fake_quantize import fake_quantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.prepack import prepack
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._ops.route import Routing, route
from jax_nvfp4._swap.accepting import accept_packed
from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4._swap.lora.params import apply_lora, init_lora, merge_lora
from jax_nvfp4._swap.packed import PackedWeight, dequantize_params
from jax_nvfp4._swap.quantizing import quantize_params
from jax_nvfp4.checkpoint import load_checkpoint, save_checkpoint

__all__ = [
    "LoRA",
    "NVFP4Array",
    "PackedWeight",
    "RMSNorm",
    "Routing",
    "accept_packed",
    "apply_lora",
    "concatenate",
    "dequantize",
    "dequantize_params",
    "explain",
    "export_checks",
    "fake_quantize",
    "init_lora",
    "load_checkpoint",
    "matmul",
    "merge_lora",
    "partition_spec",
    "prepack",
    "quantize",
    "quantize_params",
    "ragged_dot",
    "route",
    "save_checkpoint",
]
