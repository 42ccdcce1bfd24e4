"""Attention in plain JAX: the specification, and what runs where no kernel does.

Queries are `[B, T, KV heads, group, D]`, and so are results. Keys and values are `[B, S, KV heads, D]`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4.models._builder import along_last_axis, inverse_rms
from jax_nvfp4.models._rope import Rotation

_QUERY_BLOCK = 256


class KeysValues(NamedTuple):
    """As a cache, two ring buffers: position p lies at `p % S`."""

    keys: jax.Array
    values: jax.Array


@dataclasses.dataclass(frozen=True)
class Preparation:
    """What happens to the heads between their projections and attention.

    Attributes:
        gain_offset: Is added to the gains of the norms.
        normalize_values: Whether values get an RMS norm too, with no gain.
        gated: Whether each head's query is followed by a gate, whose sigmoid multiplies its output.
    """

    norm_epsilon: float
    gain_offset: float
    normalize_values: bool
    gated: bool

    def queries(self, q: jax.Array, gain: jax.Array | None, rotate: Rotation, head_dim: int) -> jax.Array:
        """Prepares `q [B, T, KV heads, features]`."""
        heads = q.reshape(*q.shape[:2], -1, (1 + self.gated) * head_dim)[..., :head_dim]
        return rotate(self._normalized(heads, gain)).reshape(*q.shape[:3], -1, head_dim)

    def keys_values(self, k: jax.Array, v: jax.Array, gain: jax.Array | None, rotate: Rotation) -> KeysValues:
        if self.normalize_values:
            v = (v.astype(jnp.float32) * inverse_rms(v, self.norm_epsilon)).astype(v.dtype)
        k = rotate(self._normalized(k, gain))
        if k.shape[1] == 1:
            return KeysValues(k, v)
        # An earlier query gives a later value the weight 0, and 0 x NaN is NaN. Moved to the key, the NaN
        # reaches only the queries that the mask lets see it.
        finite = jnp.isfinite(v)
        return KeysValues(jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0))

    def output(self, mixed: jax.Array, q: jax.Array) -> jax.Array:
        """Applies the gates that `q` holds."""
        if not self.gated:
            return mixed
        gates = q.reshape(*mixed.shape[:-1], 2, -1)[..., 1, :].astype(jnp.float32)
        return (mixed.astype(jnp.float32) * jax.nn.sigmoid(gates)).astype(mixed.dtype)

    def _normalized(self, x: jax.Array, gain: jax.Array | None) -> jax.Array:
        if gain is None:
            return x
        factors = inverse_rms(x, self.norm_epsilon) * (along_last_axis(gain, x) + self.gain_offset)
        return (x.astype(jnp.float32) * factors).astype(x.dtype)


def append(cache: KeysValues, new: KeysValues, start: jax.Array, counts: jax.Array) -> KeysValues:
    """Writes each sequence's first `counts [B]` new entries, from position `start [B]` on."""
    (batch, capacity), offsets = cache.keys.shape[:2], jnp.arange(new.keys.shape[1], dtype=jnp.int32)[None]
    stays = (offsets < counts[:, None]) & (offsets >= counts[:, None] - capacity)
    at = (
        jnp.arange(batch)[:, None],
        jnp.where(stays, (start[:, None] + offsets) % capacity, capacity + offsets),
    )
    return jax.tree.map(lambda old, part: old.at[at].set(part, mode="drop", unique_indices=True), cache, new)


def take_tokens(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `x[b, indices[b, t]]`, for indices that are clamped."""
    return jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(x, indices)


def _scores(
    q: jax.Array, keys: jax.Array, at: jax.Array, keys_at: jax.Array, scale: float, window: int | None
) -> jax.Array:
    """Computes float32 `[B, KV heads, group, T, S]`, masked by `at [B or 1, T]` and `keys_at [S]`."""
    if q.shape[1] == 1:
        # XLA fuses the cache's slice into a sum of products. For a dot, it would copy and transpose it.
        products = q.astype(jnp.float32) * keys[:, :, :, None].astype(jnp.float32)
        scores = products.sum(-1).transpose(0, 2, 3, 1)[:, :, :, None]
    else:
        # Not einsum, which may put the keys' axis first. With it last, the softmax is one kernel.
        axes, by_head = (((4,), (3,)), ((0, 1), (0, 2))), q.transpose(0, 2, 3, 1, 4)
        scores = jax.lax.dot_general(by_head, keys, axes, preferred_element_type=jnp.float32)
    distances = (at[..., None] - keys_at[None, None])[:, None, None]
    visible = distances >= 0 if window is None else (distances >= 0) & (distances < window)
    return jnp.where(visible, scores * scale, -jnp.inf)


def _mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Computes float32 `[B, KV heads, group, T, D]`."""
    axes = ((4,), (1,)), ((0, 1), (0, 2))
    return jax.lax.dot_general(weights.astype(values.dtype), values, axes, preferred_element_type=jnp.float32)


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def attend_sequence(q: jax.Array, new: KeysValues, scale: float, window: int | None) -> jax.Array:
    """Attends within whole sequences, by blocks of queries, so that both passes take linear memory."""
    batch, length = q.shape[:2]
    size = min(length, _QUERY_BLOCK)
    span = min(length, (window or length) + size)
    padded = jnp.pad(q, [(0, 0), (0, -length % size), (0, 0), (0, 0), (0, 0)])

    def attend_block(first: jax.Array) -> jax.Array:
        first_key = jnp.clip(first + size - span, 0, length - span)
        keys, values = (jax.lax.dynamic_slice_in_dim(x, first_key, span, 1) for x in new)
        at = jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), length - 1)[None]
        block = jax.lax.dynamic_slice_in_dim(padded, first, size, 1)
        scores = _scores(block, keys, at, first_key + jnp.arange(span, dtype=jnp.int32), scale, window)
        return _mix(jax.nn.softmax(scores), values).transpose(0, 3, 1, 2, 4).astype(q.dtype)

    if size == length:
        return attend_block(jnp.int32(0))
    blocks = jax.lax.map(jax.checkpoint(attend_block), jnp.arange(0, length, size, dtype=jnp.int32))
    return blocks.swapaxes(0, 1).reshape(batch, -1, *q.shape[2:])[:, :length]


def attend_cache(
    q: jax.Array, cache: KeysValues, first: jax.Array, scale: float, window: int | None, block: int
) -> jax.Array:
    """Attends from queries whose own entries in `cache` start at `first [B]`.

    It reads `block` entries at a time, and stops after the last one that any query sees.
    """
    length, capacity = q.shape[1], cache.keys.shape[1]
    block = min(block, capacity)
    at = jnp.minimum(first[:, None] + jnp.arange(length, dtype=jnp.int32)[None], capacity - 1)

    def add_block(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        mixed, largest, total = carry
        begin = jnp.minimum(index * block, capacity - block)
        keys, values = (jax.lax.dynamic_slice_in_dim(x, begin, block, 1) for x in cache)
        # The last block may overlap the one before it. No query sees what lies at `capacity`.
        keys_at = begin + jnp.arange(block, dtype=jnp.int32)
        scores = _scores(q, keys, at, jnp.where(keys_at < index * block, capacity, keys_at), scale, window)
        latest = jnp.maximum(largest, scores.max(-1, keepdims=True))
        weights, kept = jnp.exp(scores - latest), jnp.exp(largest - latest)
        return mixed * kept + _mix(weights, values), latest, total * kept + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros_like(q, jnp.float32).transpose(0, 2, 3, 1, 4)
    empty = zeros, zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1]
    mixed, _, total = jax.lax.fori_loop(
        0, 1 if block == capacity else at.max() // block + 1, add_block, empty
    )
    return (mixed / total).transpose(0, 3, 1, 2, 4).astype(q.dtype)
