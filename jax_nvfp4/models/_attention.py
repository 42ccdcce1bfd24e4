"""Causal grouped-query attention and its cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_nvfp4.models._config import Config


class Cache(NamedTuple):
    """The keys and values of the tokens seen so far. Shorter sequences of a batch are padded on the left.

    Attributes:
        layers: For each layer, `[B, 2 x KV heads, capacity, D]`: the keys' heads, then the values'. They
            share an array so that one kernel appends both.
        length: int32 `[]`. How many slots are filled, padding included.
        padding: int32 `[B]`. How many of the first slots hold no token.
    """

    layers: tuple[jax.Array, ...]
    length: jax.Array
    padding: jax.Array

    @classmethod
    def empty(cls, config: Config, capacity: int, padding: jax.Array, dtype: DTypeLike) -> "Cache":
        shape = (len(padding), 2 * config.num_kv_heads, capacity, config.head_dim)
        layers = tuple(jnp.zeros(shape, dtype) for _ in range(config.num_layers))
        return cls(layers, jnp.zeros((), jnp.int32), padding)


def causal_mask(slots: jax.Array, capacity: int, padding: jax.Array) -> jax.Array:
    """Bool `[B, T, capacity]`: what the tokens in `slots [T]` see. Padding sees itself, to stay finite."""
    seen, seeing = jnp.arange(capacity), slots[:, None]
    return (seen <= seeing) & ((seen >= padding[:, None, None]) | (seen == seeing))


def attend(queries: jax.Array, keys_values: jax.Array, mask: jax.Array) -> jax.Array:
    """`[B, T, heads x D]` from queries `[B, T, heads, D]` and keys and values laid out as in `Cache`."""
    batch, length, heads, head_dim = queries.shape
    keys, values = jnp.split(keys_values, 2, axis=1)
    queries = queries.reshape(batch, length, keys.shape[1], heads // keys.shape[1], head_dim)
    if length == 1:
        mixed = _attend_one_token(queries[:, 0], keys, values, mask)
    else:
        # Not einsum, which may put the keys' axis first. With it last, the softmax is one kernel.
        axes = ((4,), (3,)), ((0, 1), (0, 1))
        by_head = queries.transpose(0, 2, 3, 1, 4)
        scores = jax.lax.dot_general(by_head, keys, axes, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores * head_dim**-0.5, -jnp.inf))
        axes = ((4,), (2,)), ((0, 1), (0, 1))
        mixed = jax.lax.dot_general(weights.astype(values.dtype), values, axes).transpose(0, 3, 1, 2, 4)
    return mixed.reshape(batch, length, heads * head_dim).astype(queries.dtype)


def _attend_one_token(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
    """The same as sums of products, for queries `[B, KV heads, group, D]`.

    XLA fuses the rotation, the mask and the slices of the cache into these reductions. Around a dot, each
    would be a kernel of its own, and the slices would be copies.
    """
    queries, keys, values = (a.astype(jnp.float32) for a in (queries, keys, values))
    scores = (queries[:, :, :, None] * keys[:, :, None]).sum(-1) * queries.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
    return (weights[..., None] * values[:, :, None]).sum(-2)
