"""4-bit NVFP4 weights for JAX."""

from jax_nvfp4._array import NVFP4Array
from jax_nvfp4._explain import explain
from jax_nvfp4._extension import export_checks
from jax_nvfp4._matmul import matmul, prepack
from jax_nvfp4._partition_spec import partition_spec
from jax_nvfp4._quantize import concatenate, dequantize, fake_quantize, quantize
from jax_nvfp4._ragged_dot import ragged_dot
from jax_nvfp4.checkpoint import load_checkpoint, save_checkpoint

__all__ = [
    "NVFP4Array",
    "concatenate",
    "dequantize",
    "explain",
    "export_checks",
    "fake_quantize",
    "load_checkpoint",
    "matmul",
    "partition_spec",
    "prepack",
    "quantize",
    "ragged_dot",
    "save_checkpoint",
]
