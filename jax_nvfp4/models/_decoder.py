"""The decoder: an embedding, a family's blocks and a head, from stock NNX layers.

Attributes have Hugging Face's names, except that projections of one input may be a single layer, such as
`qkv_proj` and `gate_up_proj`.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._step import Step


class Cache(NamedTuple):
    """What the blocks keep of the tokens seen so far. Shorter sequences of a batch are padded on the left.

    Attributes:
        layers: Each block's cache. For attention it is `[B, 2 x KV heads, capacity, D]`: keys, then values.
        length: int32 `[]`. How many slots are filled, padding included.
        padding: int32 `[B]`. How many of the first slots hold no token.
    """

    layers: tuple[Any, ...]
    length: jax.Array
    padding: jax.Array

    @classmethod
    def empty(cls, config: Config, capacity: int, padding: jax.Array, dtype: DTypeLike) -> "Cache":
        layers = tuple(config.empty_cache(i, len(padding), capacity, dtype) for i in range(config.num_layers))
        return cls(layers, jnp.zeros((), jnp.int32), padding)


class Decoder(nnx.Module):
    """A causal language model. `load` gives one with a checkpoint's weights; this gives random ones.

    Args:
        config: Its shape.
        dtype: The dtype of its weights and activations.
        fuse: Whether q/k/v and gate/up are single layers, or the paths of those that are.
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        fuse: bool | Container[str] = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype = config, jnp.dtype(dtype)
        build = Builder(self.dtype, rngs, config.norm_epsilon, config.norm_offset, config.joins, fuse)
        self.embed_tokens = build.embedding(config.vocab_size, config.hidden_size)
        self.layers: nnx.List[Any] = nnx.List(
            config.make_block(i, build.at(f"layers.{i}")) for i in range(config.num_layers)
        )
        self.norm = build.norm(config.hidden_size)
        if not config.tied_head:
            self.lm_head = build.linear(config.hidden_size, config.vocab_size)

    def __call__(self, input_ids: ArrayLike) -> jax.Array:
        """Computes float32 logits `[..., T, vocabulary]` for token ids `[..., T]` at positions 0 to T - 1.

        An id outside the vocabulary makes the logits NaN from its position on. Earlier positions, and their
        gradients, do not depend on it.
        """
        # Outside `jit`, JAX counts each constant of the computation as a transfer.
        with jax.transfer_guard_host_to_device("allow"):
            ids = jnp.asarray(input_ids)
            if ids.ndim == 0 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
                raise ValueError(
                    f"input_ids must be integers [..., T], not empty; got {ids.dtype}{list(ids.shape)}."
                )
            rows = ids.reshape(-1, ids.shape[-1]).astype(jnp.int32)
            unknown = (rows < 0) | (rows >= self.config.vocab_size)
            hidden, _ = self.hidden_states(jnp.where(unknown, 0, rows))
            spoiled = unknown.cumsum(-1) > 0
            return jnp.where(spoiled[..., None], jnp.nan, self.logits(hidden)).reshape(*ids.shape, -1)

    def hidden_states(self, ids: jax.Array, cache: Cache | None = None) -> tuple[jax.Array, Cache]:
        """Returns the last block's output for `ids [B, T]`, and `cache`, which must have room, with them."""
        batch, length = ids.shape
        if cache is None:
            cache = Cache((None,) * len(self.layers), jnp.zeros((), jnp.int32), jnp.zeros(batch, jnp.int32))
        step = Step(cache.length, cache.length + jnp.arange(length, dtype=jnp.int32), cache.padding)

        x, layers = self.embed_tokens(ids), []
        for block, past in zip(self.layers, cache.layers, strict=False):
            x, present = block(x, step, past)
            layers.append(present)
        return x, Cache(tuple(layers), cache.length + length, cache.padding)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Applies the final norm and the head to the result of `hidden_states`."""
        head = self.embed_tokens.attend if self.config.tied_head else self.lm_head
        return head(self.norm(hidden)).astype(jnp.float32)
