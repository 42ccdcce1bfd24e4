"""Generates tokens from prompts."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Cache, Decoder
from jax_nvfp4.models._programs import NOT_FINITE, Request, State, choose, programs_of, steps_per_call
from jax_nvfp4.models._sampling import Sampling, check_integer
from jax_nvfp4.nnx._param import QuantizeX
from jax_nvfp4.nnx._weights import configure

Prompts = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | jax.Array
# From the prompts and their room for new tokens, makes a request and the cache that it continues.
Prepare = Callable[[list[np.ndarray], int], tuple[Request, Cache | None]]


def stream(
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    stop_tokens: Collection[int] | None = None,
    quantize_x: QuantizeX | None = None,
) -> Iterator[np.ndarray]:
    """Yields each step's tokens as they are made: int32 `[B]`, or `[]` for a single prompt.

    Args:
        model: A decoder, dense or swapped.
        prompts: The token ids of one prompt, or of several, whose lengths may differ.
        max_new_tokens: The most steps to take.
        temperature: 0 always takes the likeliest token.
        top_k: Samples only from this many tokens.
        top_p: Samples only from the likeliest of those whose probabilities reach this sum.
        min_p: Samples only from tokens whose probability is at least this fraction of the largest.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens that
            the sequence already holds, its prompt included.
        seed: Seeds the sampling.
        stop_tokens: A sequence ends with one of these, by default the model's. It then repeats that token
            until all have ended.
        quantize_x: For this call, in place of the model's own setting. See `jax_nvfp4.nnx.configure`.

    Raises:
        FloatingPointError: The model's logits are not finite.
    """
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
    if quantize_x is not None:
        model = nnx.clone(model)  # It shares the arrays.
        configure(model, quantize_x=quantize_x)

    def prepare(rows: list[np.ndarray], room: int) -> tuple[Request, None]:
        return Request.of(rows, room), None

    return stream_with(prepare, model, prompts, max_new_tokens, sampling, stop_tokens)


def generate(model: Decoder, prompts: Prompts, max_new_tokens: int = 64, **options: Any) -> np.ndarray:
    """Collects the tokens that `stream` yields, as int32 `[B, steps]`, or `[steps]` for a single prompt."""
    steps = list(stream(model, prompts, max_new_tokens, **options))
    if not steps:
        return np.zeros((0,) if _is_single(prompts) else (len(prompts), 0), np.int32)
    return np.stack(steps, axis=-1)


def stream_with(
    prepare: Prepare,
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int,
    sampling: Sampling,
    stop_tokens: Collection[int] | None,
) -> Iterator[np.ndarray]:
    """Does the work of `stream`, from the request and the cache that `prepare` makes."""
    rows = _checked_prompts(prompts, max_new_tokens, model.config)
    stops = _checked_stops(model.config.stop_tokens if stop_tokens is None else stop_tokens)
    shape = () if _is_single(prompts) else (len(rows),)
    programs, weights = programs_of(model)
    made: list[np.ndarray] = []

    def run(begin: int, end: int) -> Iterator[np.ndarray]:
        """Reads the prompts with the `begin` tokens made so far, and yields those up to `end` or beyond."""
        so_far = np.array(made, np.int32).reshape(begin, len(rows)).T
        sequences = [np.concatenate(parts) for parts in zip(rows, so_far, strict=True)]
        with jax.transfer_guard_host_to_device("allow"):  # The request goes wherever the weights are.
            cache, logits = programs.prefill(weights, *prepare(sequences, max_new_tokens - begin))
            sampler = sampling.sampler(sequences, model.config.vocab_size)
            tokens, first, sampler = choose(logits, cache.lengths, sampler)
        state, queued = State(cache, tokens, sampler), first
        for _ in range(begin + 1, end, steps_per_call()):
            # The next call is queued before this one is read, so the device never waits for the host.
            latest, (state, queued) = queued, programs.advance(weights, state)
            yield from jax.device_get(latest).reshape(-1, len(rows))
        yield from jax.device_get(queued).reshape(-1, len(rows))

    def steps() -> Iterator[np.ndarray]:
        tokens, ended = np.zeros(len(rows), np.int32), np.zeros(len(rows), bool)
        for begin, end in itertools.pairwise(_restarts(rows, max_new_tokens, model.config)):
            for latest in itertools.islice(run(begin, end), end - begin):
                tokens = np.where(ended, tokens, latest)
                if (tokens == NOT_FINITE).any():
                    raise FloatingPointError(
                        f"The logits are not finite: the weights are damaged, or {model.dtype} overflowed."
                    )
                made.append(tokens)
                yield tokens.reshape(shape).copy()
                ended |= np.isin(tokens, stops)
                if ended.all():
                    return

    return steps()


def _restarts(rows: list[np.ndarray], max_new_tokens: int, config: Config) -> list[int]:
    """Lists the steps at which the sequences are read from their start, and then the end of the last."""
    # When a sequence outgrows LongRoPE's short factors, all its cached keys are out of date.
    outgrown = (config.rope.longest_short + 1 - len(row) for row in rows)
    return sorted({0, *(step for step in outgrown if 0 < step < max_new_tokens), max_new_tokens})


def _checked_prompts(prompts: Prompts, max_new_tokens: int, config: Config) -> list[np.ndarray]:
    prompts = jax.device_get(prompts) if isinstance(prompts, jax.Array) else prompts
    rows = [
        np.asarray(jax.device_get(row) if isinstance(row, jax.Array) else row)
        for row in ([prompts] if _is_single(prompts) else prompts)
    ]
    for row in rows:
        if row.ndim != 1 or row.size == 0 or not np.issubdtype(row.dtype, np.integer):
            raise ValueError(f"A prompt must be one or more token ids, got {row.dtype}{list(row.shape)}.")
        config.check_tokens(row)
    check_integer("max_new_tokens", max_new_tokens, 0)
    if (longest := max(map(len, rows))) + max_new_tokens > config.context_length:
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={max_new_tokens} exceed the model's context of "
            f"{config.context_length} tokens."
        )
    return [row.astype(np.int32) for row in rows]


def _checked_stops(stop_tokens: Collection[int]) -> list[int]:
    if isinstance(stop_tokens, Iterable) and not isinstance(stop_tokens, str | bytes):
        ids = list(jax.device_get(stop_tokens))
        if all(np.asarray(token).dtype.kind in "iu" for token in ids):
            return ids
    raise ValueError(f"stop_tokens must be a collection of token ids, got {stop_tokens!r}.")


def _is_single(prompts: Prompts) -> bool:
    if isinstance(prompts, jax.Array):
        return prompts.ndim < 2
    return len(prompts) == 0 or np.ndim(prompts[0]) == 0
