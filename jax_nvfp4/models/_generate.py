"""Generation with a KV cache: one compiled program for the prompt, and one for the further tokens."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Cache, Decoder

Prompts = Sequence[int] | Sequence[Sequence[int]] | np.ndarray | jax.Array

# A prompt is read in chunks of at most this many tokens, so attention's memory grows only with its length.
_MAX_CHUNK = 1024
# Lengths are rounded up to these, so that similar requests share compiled programs.
_CHUNK_MULTIPLE = 32
_CAPACITY_MULTIPLE = 128
_NOT_FINITE = -1


def check_integer(name: str, value: object, lowest: int) -> None:
    if not isinstance(value, int | np.integer) or not lowest <= value < 2**63:
        raise ValueError(f"{name} must be a whole number from {lowest} to 2**63 - 1, got {value!r}.")


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise ValueError(f"temperature must be finite and not negative, got {self.temperature}.")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 1)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}.")

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits)
        best, tokens = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = jax.nn.softmax(best)
        best = jnp.where(chances.cumsum(-1) - chances < self.top_p, best, -jnp.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, best)[:, None], -1)[:, 0]


class State(NamedTuple):
    """What one step hands to the next. It is donated, so every step runs on the same buffers."""

    cache: Cache
    tokens: jax.Array
    key: jax.Array


class Programs:
    """The compiled halves of generation. Both take the model's arrays as a flat list, which is quick to pass.

    `prefill(weights, chunks [P, B, T], padding [B], key, capacity)` and `advance(weights, state, count)`
    return the state and the new tokens `[steps, B]`, which the host can read while the next call runs.
    """

    def __init__(self, graph: Any, structure: Any, sampling: Sampling) -> None:
        def pick(model: Decoder, hidden: jax.Array, cache: Cache, key: jax.Array) -> tuple[State, jax.Array]:
            logits = model.logits(hidden)
            tokens = sampling(logits, jax.random.fold_in(key, cache.length)).astype(jnp.int32)
            return State(cache, tokens, key), jnp.where(jnp.isfinite(logits).all(-1), tokens, _NOT_FINITE)

        def prefill(
            weights: list[jax.Array], chunks: jax.Array, padding: jax.Array, key: jax.Array, capacity: int
        ) -> tuple[State, jax.Array]:
            def read(cache: Cache, chunk: jax.Array) -> tuple[Cache, jax.Array]:
                hidden, cache = rebuild(weights).hidden_states(chunk, cache)
                return cache, hidden[:, -1]

            model = rebuild(weights)
            cache, last = jax.lax.scan(
                read, Cache.empty(model.config, capacity, padding, model.dtype), chunks
            )
            state, tokens = pick(model, last[-1], cache, key)
            return state, tokens[None]

        def advance(weights: list[jax.Array], state: State, count: int) -> tuple[State, jax.Array]:
            def step(state: State, _: None) -> tuple[State, jax.Array]:
                model = rebuild(weights)
                hidden, cache = model.hidden_states(state.tokens[:, None], state.cache)
                return pick(model, hidden[:, 0], cache, state.key)

            return jax.lax.scan(step, state, length=count)

        def rebuild(weights: list[jax.Array]) -> Decoder:
            return nnx.merge(graph, jax.tree.unflatten(structure, weights))

        self.prefill = jax.jit(prefill, static_argnums=4)
        self.advance = jax.jit(advance, donate_argnums=1, static_argnums=2)


_cached_programs = functools.lru_cache(maxsize=8)(Programs)


def programs_of(model: Decoder, sampling: Sampling) -> tuple[Programs, list[jax.Array]]:
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    return _cached_programs(graph, structure, sampling), weights


def steps_per_call() -> int:
    """Returns how many tokens one call of `Programs.advance` makes."""
    # Handing a large model's arrays to a GPU takes the host longer than one NVFP4 step takes the GPU.
    return 1 if jax.default_backend() == "cpu" else 4


def chunk_prompts(
    prompts: Prompts, max_new_tokens: int, config: Config
) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the prompts, left-padded, in chunks `[P, B, T]`; their padding; and the cache's capacity."""
    prompts = jax.device_get(prompts) if isinstance(prompts, jax.Array) else prompts
    rows = [np.asarray(row) for row in ([prompts] if _is_single(prompts) else prompts)]
    for row in rows:
        if row.ndim != 1 or row.size == 0 or not np.issubdtype(row.dtype, np.integer):
            raise ValueError(f"A prompt must be one or more token ids, got {row.dtype}{list(row.shape)}.")
        config.check_tokens(row)
    longest = max(map(len, rows))
    check_integer("max_new_tokens", max_new_tokens, 0)
    if longest + max_new_tokens > config.context_length:
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={max_new_tokens} exceed the model's context of "
            f"{config.context_length} tokens."
        )
    count = -(-longest // _MAX_CHUNK)
    length = _round_up(longest, count * _CHUNK_MULTIPLE)
    padding = np.array([length - len(row) for row in rows], np.int32)
    ids = np.stack([np.pad(row, (length - len(row), 0), "edge") for row in rows]).astype(np.int32)
    chunks = ids.reshape(len(rows), count, -1).swapaxes(0, 1)
    return chunks, padding, _round_up(length + max_new_tokens, _CAPACITY_MULTIPLE)


def _stop_ids(stop_tokens: Collection[int]) -> list[int]:
    ids = list(jax.device_get(stop_tokens)) if isinstance(stop_tokens, Iterable) else None
    if (
        ids is None
        or isinstance(stop_tokens, str | bytes)
        or any(np.asarray(i).dtype.kind not in "iu" for i in ids)
    ):
        raise ValueError(f"stop_tokens must be a collection of token ids, got {stop_tokens!r}.")
    return ids


def _is_single(prompts: Prompts) -> bool:
    if isinstance(prompts, jax.Array):
        return prompts.ndim < 2
    return len(prompts) == 0 or np.ndim(prompts[0]) == 0


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def stream(
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop_tokens: Collection[int] | None = None,
) -> Iterator[np.ndarray]:
    """Yields each step's tokens as they are made: int32 `[B]`, or `[]` for a single prompt.

    Args:
        model: A decoder, dense or swapped.
        prompts: The token ids of one prompt, or of several, whose lengths may differ.
        max_new_tokens: The most steps to take.
        temperature: 0 always takes the likeliest token.
        top_k: Samples only from this many tokens.
        top_p: Samples only from the likeliest tokens whose probabilities reach this sum.
        seed: Seeds the sampling.
        stop_tokens: A sequence ends with one of these, by default the model's. It then repeats that token
            until all have ended.

    Raises:
        FloatingPointError: The model's logits are not finite.
    """
    chunks, padding, capacity = chunk_prompts(prompts, max_new_tokens, model.config)
    programs, weights = programs_of(model, Sampling(temperature, top_k, top_p))
    stops = _stop_ids(model.config.stop_tokens if stop_tokens is None else stop_tokens)
    check_integer("seed", seed, -(2**63))
    shape = () if _is_single(prompts) else padding.shape

    def picks() -> Iterator[np.ndarray]:
        with jax.transfer_guard_host_to_device("allow"):  # The request goes wherever the weights are.
            key = jax.random.wrap_key_data(
                jnp.array(divmod(int(seed) % 2**64, 2**32), np.uint32), impl="threefry2x32"
            )
            state, pending = programs.prefill(weights, chunks, padding, key, capacity)
        for _ in range(1, max_new_tokens, steps_per_call()):
            # The next call is queued before this one is read, so the device never waits for the host.
            latest, (state, pending) = pending, programs.advance(weights, state, steps_per_call())
            yield from jax.device_get(latest)
        yield from jax.device_get(pending)

    def steps() -> Iterator[np.ndarray]:
        tokens, ended = np.zeros_like(padding), np.zeros(padding.shape, bool)
        for latest in itertools.islice(picks(), max_new_tokens):
            tokens = np.where(ended, tokens, latest)
            if (tokens == _NOT_FINITE).any():
                raise FloatingPointError(
                    f"The logits are not finite: the weights are damaged, or {model.dtype} overflowed."
                )
            yield tokens.reshape(shape).copy()
            ended |= np.isin(tokens, stops)
            if ended.all():
                return

    return steps() if max_new_tokens else iter(())


def generate(model: Decoder, prompts: Prompts, max_new_tokens: int = 64, **options: Any) -> np.ndarray:
    """Collects the tokens that `stream` yields, as int32 `[B, steps]`, or `[steps]` for a single prompt."""
    steps = list(stream(model, prompts, max_new_tokens, **options))
    if not steps:
        return np.zeros((0,) if _is_single(prompts) else (len(prompts), 0), np.int32)
    return np.stack(steps, axis=-1)
