"""The two compiled programs of generation, and the buckets that their shapes fall into."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Cache, Decoder
from jax_nvfp4.models._sampling import Sampler, Sampling

# Stands for a token whose logits were not finite.
NOT_FINITE = -1


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["ids", "end", "padding", "sampler"], meta_fields=["chunk"]
)
@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts in the form that `Programs.prefill` takes.

    Attributes:
        ids: int32 `[B, capacity]`: the token in each slot of the cache. Every prompt ends at slot `end`.
        padding: int32 `[B]`: the slot at which each prompt starts.
        chunk: How many tokens are read at a time, which keeps attention's memory linear in the length.
    """

    ids: Any
    end: Any
    padding: Any
    sampler: Sampler
    chunk: int

    @property
    def capacity(self) -> int:
        return self.ids.shape[1]

    @classmethod
    def of(
        cls, prompts: list[np.ndarray], room: int, sampling: Sampling, config: Config, cached: int = 0
    ) -> "Request":
        """Lays out `prompts` with `room` for new tokens. The first `cached` slots need not be read."""
        end = max(map(len, prompts))
        chunk = chunk_length(end - cached)
        capacity = _capacity(max(end + int(room), cached + _round_up(end - cached, chunk)), len(prompts))
        ids = np.stack([np.pad(row, (end - len(row), capacity - end), "edge") for row in prompts])
        padding = np.array([end - len(row) for row in prompts], np.int32)
        return cls(
            ids.astype(np.int32), np.int32(end), padding, sampling.sampler(prompts, config.vocab_size), chunk
        )


def chunk_length(tokens: int) -> int:
    """Returns how many of a prompt's `tokens` are read at a time."""
    return 64 if tokens <= 256 else 512 if tokens <= 2048 else 1024


def _capacity(slots: int, batch: int) -> int:
    """Rounds a cache's length up to a bucket. Every step reads the whole cache, so only small ones double."""
    if batch <= 4 and slots <= 1280:
        # A power of two for the prompt, and a quarter more for the reply.
        return next(capacity for capacity in (320, 640, 1280) if slots <= capacity)
    return _round_up(slots, max(512 if batch <= 4 else 128, 2 ** (slots.bit_length() - 5)))


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def steps_per_call() -> int:
    """Returns how many tokens one call of `Programs.advance` makes."""
    # Handing a large model's arrays to a GPU takes the host longer than one NVFP4 step takes the GPU.
    return 1 if jax.default_backend() == "cpu" else 4


class State(NamedTuple):
    """What one step hands to the next. It is donated, so every step runs on the same buffers."""

    cache: Cache
    tokens: jax.Array
    sampler: Sampler


class Programs:
    """The compiled halves of generation. Both take the model's arrays as a flat list, which is quick to pass.

    `prefill(weights, request, cache)` continues a cache, or starts one from `None`, and
    `advance(weights, state, argmax)` takes `steps_per_call()` steps. Both return the state and the new tokens
    `[steps, B]`, which the host can read while the next call runs.
    """

    def __init__(self, graph: Any, structure: Any) -> None:
        def rebuild(weights: list[jax.Array]) -> Decoder:
            return nnx.merge(graph, jax.tree.unflatten(structure, weights))

        def prefill(
            weights: list[jax.Array], request: Request, cache: Cache | None
        ) -> tuple[State, jax.Array]:
            def read_chunk(carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
                cache, _ = carry
                ids = jax.lax.dynamic_slice_in_dim(request.ids, cache.length, request.chunk, axis=1)
                hidden, read = rebuild(weights).hidden_states(ids, cache, request.end - request.padding)
                return read, hidden[:, read.length - cache.length - 1]

            model, (batch, capacity) = rebuild(weights), request.ids.shape
            if cache is None:
                cache = Cache.empty(model.config, capacity, request.padding, model.dtype)
            last = jnp.zeros((batch, model.config.hidden_size), model.dtype)
            cache, last = jax.lax.while_loop(
                lambda carry: carry[0].length < request.end, read_chunk, (cache, last)
            )
            state, tokens = _choose(model.logits(last), cache, request.sampler, argmax=False)
            return state, tokens[None]

        def advance(weights: list[jax.Array], state: State, argmax: bool) -> tuple[State, jax.Array]:
            def step(state: State, _: None) -> tuple[State, jax.Array]:
                model = rebuild(weights)
                hidden, cache = model.hidden_states(state.tokens[:, None], state.cache)
                return _choose(model.logits(hidden[:, 0]), cache, state.sampler, argmax)

            return jax.lax.scan(step, state, length=steps_per_call())

        self.prefill = jax.jit(prefill, donate_argnums=2)
        # `argmax` is static so that a greedy step does not sort the vocabulary.
        self.advance = jax.jit(advance, donate_argnums=1, static_argnums=2)


def _choose(logits: jax.Array, cache: Cache, sampler: Sampler, argmax: bool) -> tuple[State, jax.Array]:
    tokens, sampler = (logits.argmax(-1), sampler) if argmax else sampler.draw(logits, cache.length)
    tokens = tokens.astype(jnp.int32)
    return State(cache, tokens, sampler), jnp.where(jnp.isfinite(logits).all(-1), tokens, NOT_FINITE)


_cached_programs = functools.lru_cache(maxsize=8)(Programs)


def programs_of(model: Decoder) -> tuple[Programs, list[jax.Array]]:
    """Returns the programs of every model with this structure, and this model's arrays for them."""
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    return _cached_programs(graph, structure), weights
