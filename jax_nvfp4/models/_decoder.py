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

from jax_nvfp4.models import _head
from jax_nvfp4.models._builder import Builder, apply_layer
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._remat import rematerialized
from jax_nvfp4.models._step import Step


class Cache(NamedTuple):
    """What the blocks keep of the tokens seen so far.

    Attributes:
        layers: Each block's cache. `AttentionSpec.empty_cache` describes attention's.
        lengths: int32 `[B]`. How many tokens each sequence has.
    """

    layers: tuple[Any, ...]
    lengths: jax.Array

    @classmethod
    def empty(cls, config: Config, batch: int, capacity: int, dtype: DTypeLike) -> "Cache":
        layers = tuple(config.empty_cache(i, batch, capacity, dtype) for i in range(config.num_layers))
        return cls(layers, jnp.zeros(batch, jnp.int32))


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
        for name, module in config.make_extra_layers(build).items():
            setattr(self, name, module)

    @property
    def checkpoint_prefix(self) -> str:
        """What a checkpoint's names of layers have before their paths here. `add_lora` takes either."""
        return self.config.prefix

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> jax.Array:
        """Computes float32 logits `[..., T, vocabulary]` for token ids `[..., T]`.

        An id outside the vocabulary makes the logits NaN from its position on. Earlier positions, and their
        gradients, do not depend on it.

        Args:
            input_ids: One sequence, or a batch of them.
            attention_mask: 1 for tokens and 0 for padding, in the shape of `input_ids`. Each sequence runs as
                if its padding were removed, whatever ids that holds. The padding's logits are 0.
        """
        # Outside `jit`, JAX counts each constant of the computation as a transfer.
        with jax.transfer_guard_host_to_device("allow"):
            ids = jnp.asarray(input_ids)
            if ids.ndim == 0 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
                raise ValueError(
                    f"input_ids must be integers [..., T], not empty; got {ids.dtype}{list(ids.shape)}."
                )
            mask = None if attention_mask is None else jnp.asarray(attention_mask).astype(bool)
            if mask is not None and mask.shape != ids.shape:
                raise ValueError(f"attention_mask must have shape {ids.shape}, got {mask.shape}.")
            rows = ids.reshape(-1, ids.shape[-1]).astype(jnp.int32)
            logits = self._forward(rows, None if mask is None else mask.reshape(rows.shape))
            return logits.reshape(*ids.shape, -1)

    def _forward(self, ids: jax.Array, mask: jax.Array | None) -> jax.Array:
        is_token = jnp.ones(ids.shape, bool) if mask is None else mask
        known = (ids >= 0) & (ids < self.config.vocab_size)
        spoiled = (is_token & ~known).cumsum(-1) > 0
        ids, lengths = jnp.where(known, ids, 0), (is_token & ~spoiled).sum(-1, jnp.int32)
        if mask is None:
            hidden, _ = self.hidden_states(ids, lengths=lengths)
        else:
            # Moved to the end of its sequence, padding is out of reach of every causal layer.
            order = jnp.argsort(~mask, stable=True)
            hidden, _ = self.hidden_states(jnp.take_along_axis(ids, order, 1), lengths=lengths)
            hidden = jnp.take_along_axis(hidden, jnp.argsort(order)[..., None], 1)
        logits = jnp.where(spoiled[..., None], jnp.nan, self.logits(hidden))
        return jnp.where(is_token[..., None], logits, 0)

    def hidden_states(
        self,
        ids: jax.Array,
        cache: Cache | None = None,
        lengths: jax.Array | None = None,
        *,
        remat: bool = False,
    ) -> tuple[jax.Array, Cache]:
        """Returns the last block's output for `ids [B, T]`, and the cache with them appended.

        Args:
            ids: Tokens of the vocabulary.
            cache: It must have room for them. Without one, the ids are whole sequences.
            lengths: int32 `[B]`: how many tokens each whole sequence has, by default all up to the last of
                `ids`. Ids past the end of their sequence are not appended.
            remat: Whether a gradient computes each block again, and so keeps only the blocks' inputs.
        """
        self._check_mesh(ids)
        batch, size = ids.shape
        pasts, start = cache or ((None,) * len(self.layers), jnp.zeros(batch, jnp.int32))
        lengths = start + size if lengths is None else lengths
        step = Step(size, start, jnp.clip(lengths - start, 0, size), lengths, cache is not None)

        x = self.config.embed(self, ids, step)
        blocks = zip(self.layers, pasts, strict=False)
        if remat:
            x, layers = rematerialized(blocks, x, step)
        else:
            layers = []
            for block, past in blocks:
                x, present = block(x, step, past)
                layers.append(present)
        return x, Cache(tuple(layers), start + step.counts)

    def _check_mesh(self, ids: jax.Array) -> None:
        """Refuses Explicit axes beside weights on Auto ones, where JAX's own error names no cure."""
        meshes = jax.sharding.get_abstract_mesh(), jax.typeof(ids).sharding.mesh
        explicit = {axis for mesh in meshes for axis in mesh.explicit_axes}
        weights = jax.tree.leaves(self.embed_tokens) if explicit else ()
        if any(explicit.intersection(jax.typeof(weight).sharding.mesh.auto_axes) for weight in weights):
            raise ValueError(
                "The decoder's weights lie on Auto mesh axes, as `load(mesh=...)` places them, but the mesh "
                "of `jax.set_mesh` or of the ids has Explicit ones. Make the mesh with "
                "`jax.make_mesh(shape, names, axis_types=(jax.sharding.AxisType.Auto,) * len(names))`, or "
                "call the decoder outside `jax.set_mesh`, with NumPy ids."
            )

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Applies the final norm and the head to the result of `hidden_states`."""
        # On a CPU, XLA's dense 16-bit product is ten times slower for one row than for two.
        if hidden.size == hidden.shape[-1] and hidden.dtype.itemsize == 2 and jax.default_backend() == "cpu":
            return self.logits(jnp.stack([hidden, jnp.zeros_like(hidden)]))[0]
        if not self.config.tied_head:
            logits = apply_layer(self.lm_head, hidden, norm=self.norm)
        elif type(self.embed_tokens) is nnx.Embed:  # Its `attend` would transpose the table there.
            table = self.embed_tokens.embedding[...].astype(self.dtype)
            logits = jnp.einsum("...d,vd->...v", self.norm(hidden), table)
        else:
            logits = self.embed_tokens.attend(self.norm(hidden))
        return self._capped(logits)

    def next_logits(self, hidden: jax.Array) -> jax.Array:
        """`logits` for a step of generation: `hidden` is `[B, hidden_size]`, and there is no gradient."""
        head: Any = self.embed_tokens if self.config.tied_head else self.lm_head
        is_stock = type(head) is nnx.Embed or (type(head) is nnx.Linear and head.bias is None)
        if not is_stock or head.dtype != hidden.dtype or not _head.suits(hidden):
            return self.logits(hidden)
        matrix = head.embedding if self.config.tied_head else head.kernel
        return self._capped(
            _head.head_product(self.norm(hidden), matrix[...], is_table=self.config.tied_head)
        )

    def _capped(self, logits: jax.Array) -> jax.Array:
        logits, cap = logits.astype(jnp.float32), self.config.logit_cap
        # tanh would turn an overflow into a plausible number.
        return (
            logits if cap is None else jnp.where(jnp.isfinite(logits), cap * jnp.tanh(logits / cap), logits)
        )
