"""The loss to train a decoder with, in little memory."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nvfp4.models._decoder import Decoder

# Logits are made for this many tokens at a time. Those of a whole batch would outweigh the model.
_CHUNK = 512


def token_losses(
    model: Decoder, ids: ArrayLike, lengths: ArrayLike | None = None, *, remat: bool = True
) -> jax.Array:
    """Computes float32 `[B, T]`: the cross-entropy of each token of `ids [B, T]`, given those before it.

    It is 0 for the first token and for padding, and NaN from an id outside the vocabulary on. Neither it nor
    its gradient ever holds all the logits.

    Args:
        model: A decoder.
        ids: Sequences, padded on the right with anything.
        lengths: `[B]` integers: how many tokens each sequence has. By default none is padded.
        remat: Whether the gradient computes each block again, and so keeps only the blocks' inputs.
    """
    ids = jnp.asarray(ids)
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"ids must be integers [B, T], not empty; got {ids.dtype}{list(ids.shape)}.")
    batch, size = ids.shape
    lengths = jnp.full(batch, size, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), got {lengths.shape}.")
    is_token = jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]
    known = (ids >= 0) & (ids < model.config.vocab_size)
    ids = jnp.where(known, ids, 0).astype(jnp.int32)
    hidden, _ = model.hidden_states(ids, lengths=jnp.clip(lengths, 0, size), remat=remat)

    @jax.checkpoint
    def of_position(position: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits, targets = model.logits(position[0]), position[1]
        is_target = jnp.arange(logits.shape[-1], dtype=jnp.int32)[None] == targets[:, None]
        return jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)

    # The last position has no target. It is kept so that the chunks divide a round length.
    positions = hidden.swapaxes(0, 1), jnp.pad(ids[:, 1:], ((0, 0), (0, 1))).T
    losses = jax.lax.map(of_position, positions, batch_size=min(max(_CHUNK // batch, 1), size))
    losses = jnp.pad(losses[:-1].T, ((0, 0), (1, 0)))
    return jnp.where(is_token, jnp.where((~known).cumsum(-1) > 0, jnp.nan, losses), 0)
