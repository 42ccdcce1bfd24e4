"""Causal grouped-query attention, with or without a sliding window, and its cache."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_nvfp4.models._builder import Builder, Projections
from jax_nvfp4.models._rope import Rope
from jax_nvfp4.models._step import Step

_QUERY_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The hyperparameters of one block's attention.

    Attributes:
        scale: Multiplies the scores.
        window: How many tokens a query sees, its own included. `None` for all.
        qk_norm: Whether each head's query and key are normalized before RoPE.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    def empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> jax.Array:
        """Returns `[B, 2 x KV heads, capacity, D]`: keys, then values, so that one kernel appends both.

        A window that fits in `capacity` gets a ring buffer of its own length, with slot i at `i % window`.
        """
        length = min(capacity, self.window or capacity)
        return jnp.zeros((batch, 2 * self.num_kv_heads, length, self.head_dim), dtype)


class Attention(Projections):
    """Llama's attention layer, with the options of `AttentionSpec`."""

    def __init__(self, size: int, spec: AttentionSpec, build: Builder) -> None:
        width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        make = functools.partial(build.linear, size, bias=spec.qkv_bias)
        super().__init__("qkv_proj", (width, kv_width, kv_width), make, build)
        self.o_proj = build.linear(width, size, spec.output_bias)
        self.spec = spec
        if spec.qk_norm:
            self.q_norm, self.k_norm = build.norm(spec.head_dim), build.norm(spec.head_dim)

    def __call__(self, x: jax.Array, step: Step, past: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns the output for `x [B, T, size]`, and the cache `past` with the new tokens appended."""
        spec = self.spec
        q, k, v = (y.reshape(*x.shape[:2], -1, spec.head_dim) for y in self.project(x))
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        rotate = step.rotation(spec.rope, spec.head_dim)
        visible, present = append(past, rotate(k), v, step, spec)
        return self.o_proj(attend(rotate(q), visible, step, spec)), present


class KeysValues(NamedTuple):
    """What queries may attend to: `array [B, 2 x KV heads, S, D]`, and the slot of each of its S entries."""

    array: jax.Array
    slots: jax.Array


def append(
    past: jax.Array | None, keys: jax.Array, values: jax.Array, step: Step, spec: AttentionSpec
) -> tuple[KeysValues, jax.Array]:
    """Adds keys and values `[B, T, KV heads, D]`. Returns what the step attends to, and the new cache."""
    length, window = keys.shape[1], spec.window
    if length > 1:
        # An earlier query gives a later value the weight 0, and 0 x NaN is NaN. Moved to the key, the NaN
        # reaches only the queries that the mask lets see it.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    new = jnp.concatenate([keys, values], axis=2).swapaxes(1, 2)
    if past is None:
        return KeysValues(new, step.slots), new
    if window is None or past.shape[2] < window:
        present = jax.lax.dynamic_update_slice_in_dim(past, new, step.start, axis=2)
        return KeysValues(present, jnp.arange(past.shape[2], dtype=jnp.int32)), present

    slots = _ring_slots(step.end, window)
    if length == 1:
        present = jax.lax.dynamic_update_slice_in_dim(past, new, step.start % window, axis=2)
        return KeysValues(present, slots), present
    # The chunk's first queries need entries that its last keys replace, so they attend before the write.
    both = jnp.concatenate([past, new], axis=2)
    sources = jnp.where(slots < step.start, slots % window, window + slots - step.start)
    return KeysValues(both, jnp.concatenate([_ring_slots(step.start, window), step.slots])), both[
        :, :, sources
    ]


def _ring_slots(end: jax.Array, window: int) -> jax.Array:
    """Returns the slot at each index of a ring buffer that is filled up to `end`, negative if it has none."""
    return end - 1 - (end - 1 - jnp.arange(window, dtype=jnp.int32)) % window


def attend(queries: jax.Array, visible: KeysValues, step: Step, spec: AttentionSpec) -> jax.Array:
    """Computes `[B, T, heads x D]` from queries `[B, T, heads, D]`."""
    is_whole_sequence = queries.shape[1] == len(visible.slots)
    run = _attend_in_blocks if is_whole_sequence and queries.shape[1] > _QUERY_BLOCK else _attend_at_once
    return run(queries, step.slots, visible, step.padding, spec)


@functools.partial(jax.jit, static_argnums=4)
def _attend_in_blocks(
    queries: jax.Array, slots: jax.Array, visible: KeysValues, padding: jax.Array, spec: AttentionSpec
) -> jax.Array:
    """Attends for a block of queries at a time, so that memory, in both passes, is linear in the length."""
    batch, length = queries.shape[:2]
    extra = -length % _QUERY_BLOCK
    queries = jnp.pad(queries, [(0, 0), (0, extra), (0, 0), (0, 0)])
    slots = jnp.pad(slots, (0, extra), "edge")
    span = min(length, (spec.window or length) + _QUERY_BLOCK)

    @jax.checkpoint
    def attend_block(first: jax.Array) -> jax.Array:
        block = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=_QUERY_BLOCK)
        first_key = jnp.clip(first + _QUERY_BLOCK - span, 0, length - span)
        reach = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first_key, slice_size=span)
        nearby = KeysValues(reach(visible.array, axis=2), reach(visible.slots))
        return _attend_at_once(block(queries, axis=1), block(slots), nearby, padding, spec)

    blocks = jax.lax.map(attend_block, jnp.arange(0, length, _QUERY_BLOCK, dtype=jnp.int32))
    return blocks.swapaxes(0, 1).reshape(batch, length + extra, -1)[:, :length]


def _attend_at_once(
    queries: jax.Array, slots: jax.Array, visible: KeysValues, padding: jax.Array, spec: AttentionSpec
) -> jax.Array:
    batch, length, heads, head_dim = queries.shape
    keys, values = jnp.split(visible.array, 2, axis=1)
    queries = queries.reshape(batch, length, keys.shape[1], heads // keys.shape[1], head_dim)
    key_slots, query_slots = visible.slots[None, None], slots[None, :, None]
    # Padding attends to itself, which keeps its softmax finite.
    mask = (key_slots <= query_slots) & ((key_slots >= padding[:, None, None]) | (key_slots == query_slots))
    if spec.window is not None:
        mask &= key_slots > query_slots - spec.window
    if length == 1:
        mixed = _attend_one_token(queries[:, 0], keys, values, mask, spec)
    else:
        # Not einsum, which may put the keys' axis first. With it last, the softmax is one kernel.
        axes = ((4,), (3,)), ((0, 1), (0, 1))
        by_head = queries.transpose(0, 2, 3, 1, 4)
        scores = jax.lax.dot_general(by_head, keys, axes, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores * spec.scale, -jnp.inf))
        axes = ((4,), (2,)), ((0, 1), (0, 1))
        mixed = jax.lax.dot_general(weights.astype(values.dtype), values, axes).transpose(0, 3, 1, 2, 4)
    return mixed.reshape(batch, length, heads * head_dim).astype(queries.dtype)


def _attend_one_token(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, spec: AttentionSpec
) -> jax.Array:
    """Attends with sums of products instead of dots, for queries `[B, KV heads, group, D]`.

    XLA fuses the rotation, the mask and the slices of the cache into these reductions. Around a dot, each
    would be a kernel of its own, and the slices would be copies.
    """
    queries, keys, values = (a.astype(jnp.float32) for a in (queries, keys, values))
    scores = (queries[:, :, :, None] * keys[:, :, None]).sum(-1) * spec.scale
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
    return (weights[..., None] * values[:, :, None]).sum(-2)
