"""Causal grouped-query attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_nvfp4.models._builder import Builder, Projections
from jax_nvfp4.models._rope import Rope
from jax_nvfp4.models._step import Step


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The hyperparameters of one block's attention.

    Attributes:
        scale: Multiplies the scores.
        qk_norm: Whether each head's query and key are normalized before RoPE.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    def empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> jax.Array:
        """Returns `[B, 2 x KV heads, capacity, D]`: keys, then values, so that one kernel appends both."""
        return jnp.zeros((batch, 2 * self.num_kv_heads, capacity, self.head_dim), dtype)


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
        present = append(past, rotate(k), v, step)
        return self.o_proj(attend(rotate(q), present, step, spec)), present


def append(past: jax.Array | None, keys: jax.Array, values: jax.Array, step: Step) -> jax.Array:
    """Writes keys and values `[B, T, KV heads, D]` into the cache `past`, or makes a cache of them alone."""
    if keys.shape[1] > 1:
        # An earlier query gives a later value the weight 0, and 0 x NaN is NaN. Moved to the key, the NaN
        # reaches only the queries that the mask lets see it.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    new = jnp.concatenate([keys, values], axis=2).swapaxes(1, 2)
    return new if past is None else jax.lax.dynamic_update_slice_in_dim(past, new, step.start, axis=2)


def attend(queries: jax.Array, keys_values: jax.Array, step: Step, spec: AttentionSpec) -> jax.Array:
    """Computes `[B, T, heads x D]` from queries `[B, T, heads, D]` and a cache."""
    batch, length, heads, head_dim = queries.shape
    keys, values = jnp.split(keys_values, 2, axis=1)
    queries = queries.reshape(batch, length, keys.shape[1], heads // keys.shape[1], head_dim)
    key_slots, query_slots = jnp.arange(keys.shape[2], dtype=jnp.int32)[None, None], step.slots[None, :, None]
    # Padding attends to itself, which keeps its softmax finite.
    mask = (key_slots <= query_slots) & (
        (key_slots >= step.padding[:, None, None]) | (key_slots == query_slots)
    )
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
