"""Products with a stack of NVFP4 experts."""

import jax
import jax.numpy as jnp

from jax_nvfp4._quantize import dequantize


def ragged_dot(x, w, group_sizes, *, preferred_element_type=None, implementation=None):
    y = jax.lax.ragged_dot(x.astype(jnp.float32), dequantize(w, jnp.float32), group_sizes)
    return y.astype(preferred_element_type or x.dtype)
