"""The compiled programs of generation, and the buckets that their shapes fall into."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4.models._decoder import Cache, Decoder
from jax_nvfp4.models._sampling import Sampler

# Stands for a token whose logits were not finite.
NOT_FINITE = -1
_CHUNKS = (64, 256, 512, 1024, 2048, 4096)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["ids", "lengths"], meta_fields=["chunk", "is_one_chunk"]
)
@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts in the form that `Programs.prefill` takes.

    Attributes:
        ids: int32 `[B, capacity]`: each prompt, padded on the right to the length of the cache.
        lengths: int32 `[B]`: the prompts' own lengths.
        chunk: How many tokens are read at a time, which bounds the working memory.
    """

    ids: Any
    lengths: Any
    chunk: int
    is_one_chunk: bool

    @property
    def capacity(self) -> int:
        return self.ids.shape[1]

    @classmethod
    def of(cls, prompts: list[np.ndarray], room: int, cached: int = 0) -> "Request":
        """Lays out `prompts` with `room` for new tokens. The first `cached` tokens need not be read."""
        lengths = np.array([len(row) for row in prompts], np.int32)
        longest = int(lengths.max())
        capacity = _capacity(longest + int(room), len(prompts))
        ids = np.stack([np.pad(row, (0, capacity - len(row)), "edge") for row in prompts]).astype(np.int32)
        chunk = chunk_length(longest - cached, len(prompts))
        return cls(ids, lengths, chunk, longest - cached <= chunk)


def chunk_length(tokens: int, batch: int) -> int:
    """Returns how many of the prompts' `tokens` are read at a time. Few lengths occur, for few programs."""
    # A pass over the weights, and one over each cache, cost as much as some rows of padding do.
    pass_rows, most_rows = (32, 1024) if jax.default_backend() == "cpu" else (128, 8192)
    fitting = (chunk for chunk in _CHUNKS if batch * chunk <= most_rows or chunk == _CHUNKS[0])
    return min(fitting, key=lambda chunk: -(-tokens // chunk) * (batch * (chunk + 32) + pass_rows))


def _capacity(tokens: int, batch: int) -> int:
    """Rounds a cache's length up to a bucket. Spare room costs memory but no time."""
    if batch * tokens <= (20480 if tokens <= 1280 else 5120):
        # A power of two for the prompt, and a quarter more for the reply.
        return next(size for size in (80 << i for i in range(7)) if size >= max(tokens, 1280 // batch))
    step = max(128, 2 ** (tokens.bit_length() - (3 if batch * tokens <= 32768 else 4)))
    return -(-tokens // step) * step


def steps_per_call() -> int:
    """Returns how many tokens one call of `Programs.advance` makes."""
    # Handing a large model's arrays to a GPU takes the host longer than one NVFP4 step takes the GPU.
    return 1 if jax.default_backend() == "cpu" else 4


class State(NamedTuple):
    """What one step hands to the next. It is donated, so every step runs on the same buffers."""

    cache: Cache
    tokens: jax.Array
    sampler: Sampler | None


class Programs:
    """The compiled halves of generation. Both take the model's arrays as a flat list, which is quick to pass.

    `prefill(weights, request, cache)` continues a cache, or starts one from `None`, and returns it with the
    last logits. `advance(weights, state)` takes `steps_per_call()` steps. It returns the state and the new
    tokens `[steps, B]`, which the host can read while the next call runs.
    """

    def __init__(self, structure: Any) -> None:
        def rebuild(weights: list[jax.Array]) -> Decoder:
            return jax.tree.unflatten(structure, weights)

        def prefill(
            weights: list[jax.Array], request: Request, cache: Cache | None
        ) -> tuple[Cache, jax.Array]:
            def read_chunk(carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
                cache, last = carry
                positions = cache.lengths[:, None] + jnp.arange(request.chunk, dtype=jnp.int32)[None]
                ids = jnp.take_along_axis(request.ids, positions, 1, mode="clip")
                hidden, read = rebuild(weights).hidden_states(ids, cache, request.lengths)
                counts = (read.lengths - cache.lengths)[:, None]
                latest = jnp.take_along_axis(hidden, counts[..., None] - 1, 1, mode="clip")[:, 0]
                return read, jnp.where(counts > 0, latest, last)

            model, (batch, capacity) = rebuild(weights), request.ids.shape
            if cache is None:
                cache = Cache.empty(model.config, batch, capacity, model.dtype)
            last = jnp.zeros((batch, model.config.hidden_size), model.dtype)
            if request.is_one_chunk:  # A loop would keep the host waiting until its end.
                cache, last = read_chunk((cache, last))
            else:
                cache, last = jax.lax.while_loop(
                    lambda carry: (carry[0].lengths < request.lengths).any(), read_chunk, (cache, last)
                )
            return cache, model.next_logits(last)

        def advance(weights: list[jax.Array], state: State) -> tuple[State, jax.Array]:
            def step(state: State, _: None) -> tuple[State, jax.Array]:
                model = rebuild(weights)
                hidden, cache = model.hidden_states(state.tokens[:, None], state.cache)
                tokens, checked, sampler = choose(
                    model.next_logits(hidden[:, 0]), cache.lengths, state.sampler
                )
                return State(cache, tokens, sampler), checked

            return jax.lax.scan(step, state, length=steps_per_call())

        # A CUDA graph would have to be updated for a request's buffers before its first kernel started.
        self.prefill = jax.jit(
            prefill, donate_argnums=2, compiler_options={"xla_gpu_enable_command_buffer": ""}
        )
        self.advance = jax.jit(advance, donate_argnums=1)


@jax.jit
def choose(
    logits: jax.Array, lengths: jax.Array, sampler: Sampler | None
) -> tuple[jax.Array, jax.Array, Sampler | None]:
    """Returns the next tokens, the same with `NOT_FINITE` where it applies, and the next sampler."""
    # argmax prefers a NaN to any number, so one pass finds the likeliest token and checks them all.
    tokens = jnp.where(jnp.isfinite(logits), logits, jnp.nan).argmax(-1).astype(jnp.int32)
    is_finite = jnp.isfinite(jnp.take_along_axis(logits, tokens[:, None], 1, mode="clip")[:, 0])
    if sampler is not None:
        tokens, sampler = sampler.draw(logits, lengths.max())
    return tokens, jnp.where(is_finite, tokens, NOT_FINITE), sampler


_cached_programs = functools.lru_cache(maxsize=8)(Programs)


def programs_of(model: Decoder) -> tuple[Programs, list[jax.Array]]:
    """Returns the programs of every model with this structure, and this model's arrays for them."""
    # Not `nnx.split`, which takes longer than a GPU needs to read a short prompt.
    weights, structure = jax.tree.flatten(model)
    return _cached_programs(structure), weights
