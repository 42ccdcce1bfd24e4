"""cuDNN's flash attention, with the arguments and results of the plain form."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4.models._attention.plain import KeysValues, take_tokens

_FEWEST_QUERIES = 16


def suits(q: jax.Array) -> bool:
    """Whether cuDNN takes such queries on some GPU."""
    length, head_dim = q.shape[1], q.shape[-1]
    is_long = isinstance(length, int) and length >= _FEWEST_QUERIES
    return is_long and q.dtype in (jnp.bfloat16, jnp.float16) and head_dim % 8 == 0 and head_dim <= 256


def takes(gpu: Gpu | None, q: jax.Array) -> bool:
    # JAX asks its default backend about cuDNN, so a GPU that is only described cannot have it.
    if gpu is None or gpu.capability < 80 or jax.default_backend() != "gpu":
        return False
    return suits(q) and (q.shape[-1] <= 128 or gpu.capability == 90)


def _attend(q: jax.Array, visible: KeysValues, scale: float, window: int | None, **options: Any) -> Any:
    reach = None if window is None or window >= q.shape[1] else (window - 1, 0)
    heads = q.reshape(*q.shape[:2], -1, q.shape[-1])
    return jax.nn.dot_product_attention(
        heads, *visible, scale=scale, local_window_size=reach, implementation="cudnn", **options
    )


def _attend_with_log_sum(q: jax.Array, visible: KeysValues, scale: float, **options: Any) -> list[jax.Array]:
    """Returns the output in float32, and the logarithm of each softmax's sum, with a last axis of 1."""
    attend = functools.partial(_attend, scale=scale, window=None, return_residual=True, **options)
    traced: Any = jax.make_jaxpr(attend)(q, visible)
    # JAX rounds the logarithm to 16 bits, which puts the sum off by several percent. Take it before that.
    *_, log_sum = (v for one in traced.eqns for v in one.outvars if v.aval.dtype == jnp.float32)
    unrounded = ClosedJaxpr(traced.jaxpr.replace(outvars=[traced.jaxpr.outvars[0], log_sum]), traced.consts)
    return [x.reshape(*q.shape[:-1], -1).astype(jnp.float32) for x in jaxpr_as_fun(unrounded)(q, *visible)]


def attend_sequence(q: jax.Array, new: KeysValues, scale: float, window: int | None) -> jax.Array:
    def even(x: jax.Array) -> jax.Array:
        """JAX refuses the gradient of an odd length."""
        return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), *[(0, 0)] * (x.ndim - 2)])

    mixed = _attend(even(q), jax.tree.map(even, new), scale, window, is_causal=True)
    return mixed[:, : q.shape[1]].reshape(q.shape)


def attend_chunk(
    q: jax.Array, new: KeysValues, cache: KeysValues, first: jax.Array, scale: float
) -> jax.Array:
    """Attends to the first `first [B]` entries of `cache`, and causally to the queries' own.

    JAX's causal mask always starts at the first key. So the two parts are two calls, merged by their sums.
    """
    own, own_log_sum = _attend_with_log_sum(q, new, scale, is_causal=True)
    past, past_log_sum = _attend_with_log_sum(q, cache, scale, key_value_seq_lengths=jnp.maximum(first, 1))
    merged = own + (past - own) * jax.nn.sigmoid(past_log_sum - own_log_sum)
    return jnp.where(first.reshape(-1, 1, 1, 1, 1) > 0, merged, own).astype(q.dtype)


def attend_window(q: jax.Array, recent: KeysValues, first: jax.Array, scale: float, window: int) -> jax.Array:
    """Attends within a window, with the queries moved to their own entries, which start at `first [B]`."""
    length, entries = q.shape[1], jnp.arange(recent.keys.shape[1], dtype=jnp.int32)[None]
    ends = {"query_seq_lengths": first + length, "key_value_seq_lengths": first + length}
    mixed = _attend(take_tokens(q, entries - first[:, None]), recent, scale, window, is_causal=True, **ends)
    return take_tokens(mixed, entries[:, :length] + first[:, None]).reshape(q.shape)
