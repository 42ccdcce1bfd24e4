"""Perplexity, and KL divergence from a reference model."""

import dataclasses
import math
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._progress import progress_bar
from jax_nvfp4.models._decoder import Decoder

_LARGEST_EXPONENT = math.log(sys.float_info.max)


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


def windows_of(tokens: Sequence[int], length: int, limit: int | None, start: Sequence[int]) -> np.ndarray:
    """Cuts out the first `limit` whole windows, int32 `[windows, length]`. A shorter text is one window.

    `tokens` begin with `start`, such as a BOS token, and so does each window: a model that was trained with
    one predicts badly without it.
    """
    least = max(2, len(start) + 1)
    if length < least or len(tokens) < least:
        raise ValueError(
            f"Windows need at least {least} tokens; the length is {length} and the text has {len(tokens)}."
        )
    text, step = np.asarray(tokens[len(start) :], np.int32), min(length, len(tokens)) - len(start)
    rows = text[: len(text) // step * step].reshape(-1, step)[:limit]
    return np.hstack([np.tile(np.asarray(start, np.int32), (len(rows), 1)), rows])


@jax.jit
def _log_probabilities(model: Decoder, window: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model(window)[:-1])


@jax.jit
def _cross_entropy(log_probabilities: jax.Array, window: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(log_probabilities, window[1:, None], axis=-1).mean()


@jax.jit
def _kl_divergence(reference: jax.Array, model: jax.Array) -> jax.Array:
    return (jnp.exp(reference) * (reference - model)).sum(-1).mean()


def evaluate(
    model: Decoder, windows: np.ndarray, reference: Decoder | None = None, *, progress: bool = True
) -> Evaluation:
    """Measures perplexity over token ids `[windows, length]`, each read from an empty context.

    Raises:
        FloatingPointError: A model's logits, or its perplexity, are not finite.
    """
    windows = np.asarray(jax.device_get(windows))
    if windows.ndim != 2 or len(windows) < 1 or windows.shape[1] < 2 or windows.dtype.kind not in "iu":
        raise ValueError(
            f"windows must be [at least 1, at least 2] token ids, got {windows.dtype}{list(windows.shape)}."
        )
    decoders = {"model": model} if reference is None else {"model": model, "reference": reference}
    for config in (decoder.config for decoder in decoders.values()):
        if config.vocab_size != model.config.vocab_size:
            raise ValueError("The model and the reference must share one vocabulary.")
        config.check_tokens(windows)
        if windows.shape[1] > config.context_length:
            raise ValueError(
                f"Windows of {windows.shape[1]} exceed the context of {config.context_length} tokens."
            )

    rows = []
    with progress_bar("Evaluating", len(windows), "window", enabled=progress) as bar:
        for window in windows:
            with jax.transfer_guard(
                "allow"
            ):  # The window goes to the models' devices, and the scores return.
                rows.append(_score(decoders, window.astype(np.int32)))
            bar.update()
    means = np.mean(rows, axis=0)
    compared = () if reference is None else (math.exp(means[1]), float(means[2]))
    return Evaluation(windows[:, 1:].size, math.exp(means[0]), *compared)


def _score(decoders: dict[str, Decoder], window: np.ndarray) -> list[float]:
    """Returns each decoder's cross-entropy and then, if there are two, their KL divergence."""
    predictions = [_log_probabilities(decoder, window) for decoder in decoders.values()]
    scores = [float(_cross_entropy(prediction, window)) for prediction in predictions]
    for (name, decoder), score in zip(decoders.items(), scores, strict=True):
        if not score < _LARGEST_EXPONENT:
            raise FloatingPointError(
                f"The {name}'s perplexity is not finite: its weights are damaged, "
                f"or {decoder.dtype} overflowed."
            )
    if len(predictions) == 2:
        scores.append(float(_kl_divergence(predictions[1], predictions[0])))
    return scores
