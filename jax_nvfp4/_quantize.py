"""Into and out of NVFP4."""

import jax
import jax.numpy as jnp

from jax_nvfp4 import _reference as R
from jax_nvfp4._array import NVFP4Array, scale_per_row


@jax.jit(static_argnames=("axis", "method", "per_row", "implementation"))
def quantize(a, *, axis=-2, method="mse", scale=None, per_row=False, implementation=None):
    axis = axis - a.ndim if axis >= 0 else axis
    a = jax.lax.stop_gradient(a if axis == -1 else a.swapaxes(-1, -2))
    if a.shape[-1] % 2:
        raise ValueError("K must be even.")
    if scale is None:
        scale = R.second_level_scale(R.largest_magnitude(a, -1 if per_row else (-2, -1)), method)
    codes, blocks, scale = R.quantize(a, scale_per_row(jnp.asarray(scale), a.shape[:-1]), method)
    return NVFP4Array(codes, blocks, scale.view(jnp.uint32), axis=axis, dtype=a.dtype)


@jax.jit(static_argnames="dtype")
def dequantize(w, dtype=None):
    a = R.dequantize(w.codes, w.block_scales, w.scale_bits, dtype or w.dtype)
    return a if w.axis == -1 else a.swapaxes(-1, -2)


def fake_quantize(a, **options):
    return dequantize(quantize(a, **options)) + (a - jax.lax.stop_gradient(a))


def concatenate(ws):
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, ws[0].ndim - 2), *ws)
