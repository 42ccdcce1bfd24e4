"""Joins NVFP4 weights along N."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_nvfp4._format.array import NVFP4Array, check_array, without_swizzle
from jax_nvfp4._ops.prepack import prepack


def concatenate(ws: Sequence[NVFP4Array]) -> NVFP4Array:
    """Joins weights along N, such as q, k and v, so that one call multiplies by all. Each keeps its scale."""
    ws = list(ws)
    if not ws:
        raise ValueError("concatenate needs at least one array.")
    for i, w in enumerate(ws):
        check_array(f"ws[{i}]", w)
    if (
        ws[0].ndim < 2
        or len({(w.axis, w.dtype, w.codes.shape[:-2], w.codes.shape[-1], w.ndim) for w in ws}) > 1
    ):
        raise ValueError(f"The arrays must be matrices that agree in everything but N, got {ws}.")
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, ws[0].ndim - 2), *map(without_swizzle, ws))
    return prepack(joined) if all(w.swizzled_scales is not None for w in ws) else joined
