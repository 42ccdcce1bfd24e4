"""Products with an NVFP4 weight."""

import jax
import jax.numpy as jnp

from jax_nvfp4._array import NVFP4Array
from jax_nvfp4._quantize import dequantize, fake_quantize


@jax.jit(static_argnames=("quantize_x", "preferred_element_type", "implementation"))
def matmul(
    x, w, bias=None, *, quantize_x=False, input_scale=None, preferred_element_type=None, implementation=None
):
    dtype = preferred_element_type or x.dtype
    x = dequantize(x, jnp.float32) if isinstance(x, NVFP4Array) else x.astype(jnp.float32)
    if quantize_x:
        x = fake_quantize(x[None], axis=-1, method="absmax", per_row=True, scale=input_scale)[0]
    return (x @ dequantize(w, jnp.float32) + (0 if bias is None else bias)).astype(dtype)


def prepack(w):
    return w


NVFP4Array.__rmatmul__ = lambda w, x: matmul(x, w)
NVFP4Array.__matmul__ = lambda w, x: matmul(x.T, w.T).T
