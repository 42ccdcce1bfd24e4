"""`implementation="cuda"`: the codec's kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common.extension import custom_call
from jax_nvfp4._backends.common.interface import Codec
from jax_nvfp4._format.array import NVFP4Array, block_count

_ONE_BITS = 0x3F800000


class CudaCodec(Codec):
    name = "cuda"
    priority = 0
    handler = "quantize"

    def quantize(
        self, a: jax.Array, scale: jax.Array, axis: int, method: str
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        k = a.shape[axis]
        results = (
            jax.ShapeDtypeStruct((*scale.shape, k // 2), jnp.uint8),
            jax.ShapeDtypeStruct((*scale.shape, block_count(k)), jnp.uint8),
            jax.ShapeDtypeStruct(scale.shape, jnp.float32),
        )
        return tuple(custom_call("quantize", results, [a, scale], transposed=axis == -2, mse=method == "mse"))

    def dequantize(self, w: NVFP4Array, dtype: np.dtype, *, scaled: bool = True) -> jax.Array:
        rows = math.prod(w.shape[:-2]), w.codes.shape[-2]
        scale_bits = w.scale_bits if scaled else jnp.full_like(w.scale_bits, _ONE_BITS)
        leaves = [w.codes.reshape(*rows, -1), w.block_scales.reshape(*rows, -1), scale_bits.reshape(rows)]
        result = jax.ShapeDtypeStruct((rows[0], *w.shape[-2:]), dtype)
        return custom_call("dequantize", result, leaves, transposed=w.axis == -2).reshape(w.shape)


CODEC = CudaCodec()
