"""How well a model predicts a text, and how far it lies from another model."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4._progress import progress_bar
from jax_nvfp4.models._decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Means over every token of a window but its first.

    Attributes:
        kl_divergence: KL(reference, model) of the next-token distributions, in nats.
    """

    predictions: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None


def windows_of(tokens: Sequence[int], length: int, limit: int | None = None) -> np.ndarray:
    """The first `limit` whole windows, int32 `[windows, length]`. A shorter text is one shorter window."""
    if length < 2 or len(tokens) < 2:
        raise ValueError(
            f"Windows need at least 2 tokens; the length is {length} and the text has {len(tokens)}."
        )
    length = min(length, len(tokens))
    whole = np.asarray(tokens[: len(tokens) // length * length], np.int32)
    return whole.reshape(-1, length)[:limit]


@nnx.jit
def _log_probabilities(model: Decoder, window: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model(window)[:-1])


@jax.jit
def _surprise(log_probabilities: jax.Array, window: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(log_probabilities, window[1:, None], axis=-1).mean()


@jax.jit
def _divergence(reference: jax.Array, model: jax.Array) -> jax.Array:
    return (jnp.exp(reference) * (reference - model)).sum(-1).mean()


def evaluate(
    model: Decoder, windows: np.ndarray, reference: Decoder | None = None, *, progress: bool = True
) -> Evaluation:
    """Perplexity over token ids `[windows, length]`, each read from an empty context."""
    if windows.ndim != 2 or len(windows) < 1 or windows.shape[1] < 2:
        raise ValueError(f"windows must be [at least 1, at least 2] token ids, got shape {windows.shape}.")
    for config in (decoder.config for decoder in (model, reference) if decoder is not None):
        if config.vocab_size != model.config.vocab_size or windows.max() >= config.vocab_size:
            raise ValueError("The model, the reference and the tokenizer must share one vocabulary.")
        if windows.shape[1] > config.context_length:
            raise ValueError(
                f"Windows of {windows.shape[1]} exceed the context of {config.context_length} tokens."
            )

    rows = []
    with progress_bar("Evaluating", len(windows), "window", enabled=progress) as bar:
        for window in windows:
            ours = _log_probabilities(model, window)
            row = [_surprise(ours, window)]
            if reference is not None:
                theirs = _log_probabilities(reference, window)
                row += [_surprise(theirs, window), _divergence(theirs, ours)]
            rows.append([float(value) for value in row])
            bar.update()
    means = np.mean(rows, axis=0)
    compared = () if reference is None else (float(np.exp(means[1])), float(means[2]))
    return Evaluation(windows[:, 1:].size, float(np.exp(means[0])), *compared)
