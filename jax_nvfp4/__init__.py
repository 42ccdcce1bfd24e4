"""4-bit NVFP4 weights for JAX."""

from jax_nvfp4._array import NVFP4Array
from jax_nvfp4._matmul import matmul, prepack
from jax_nvfp4._partition_spec import partition_spec
from jax_nvfp4._quantize import concatenate, dequantize, fake_quantize, quantize
from jax_nvfp4._ragged_dot import ragged_dot

__all__ = [
    "NVFP4Array",
    "concatenate",
    "dequantize",
    "fake_quantize",
    "matmul",
    "partition_spec",
    "prepack",
    "quantize",
    "ragged_dot",
]
