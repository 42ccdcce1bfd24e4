"""A conversation with a model, which keeps the cache from one turn to the next."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Cache, Decoder
from jax_nvfp4.models._generate import stream_with
from jax_nvfp4.models._programs import Request, programs_of
from jax_nvfp4.models._sampling import Sampling, check_integer
from jax_nvfp4.models._tokenizer import Tokenizer


class Chat:
    """A conversation in which the model reads each message once.

    Args:
        model: A decoder. Its weights must not change while the conversation lasts.
        tokenizer: One with a chat template.
        system: A system message.
        **variables: For the chat template, such as `enable_thinking`.

    Attributes:
        messages: The conversation so far. If it is edited, the model reads it again.
    """

    def __init__(
        self, model: Decoder, tokenizer: Tokenizer, system: str | None = None, **variables: Any
    ) -> None:
        self.model, self.tokenizer, self._variables = model, tokenizer, variables
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        # The cache is kept as it was after the user's last message. A reply cannot stay in it: templates
        # rewrite earlier replies, and neither a sliding window nor a recurrent state can be rewound.
        self._cached: list[int] = []
        self._cache: Cache | None = None

    def send(
        self, text: str, max_new_tokens: int = 256, *, stop: str | Collection[str] = (), **options: Any
    ) -> Iterator[str]:
        """Yields the reply to a user's message piece by piece, and adds both to `messages` as it does.

        Args:
            text: The message.
            max_new_tokens: The most tokens of the reply. It also ends where the context is full.
            stop: Strings that end the reply, and are left out of it.
            **options: The sampling options of `stream`.
        """
        sampling, messages = Sampling(**options), [*self.messages, {"role": "user", "content": text}]
        prompt = self.tokenizer.encode_chat(messages, **self._variables)
        history = self.tokenizer.encode_chat(messages, **self._variables, add_generation_prompt=False)
        check_integer("max_new_tokens", max_new_tokens, 1)
        limit = min(max_new_tokens, room_after(prompt, self.model.config))
        stops = stop_tokens_of(self.model, self.tokenizer)
        prepare = functools.partial(self._prepare, _common_length(history, prompt[:-1]))
        steps = stream_with(prepare, self.model, prompt, limit, sampling, stops)
        tokens = itertools.takewhile(lambda token: token not in stops, map(int, steps))
        pieces = self.tokenizer.decode_stream(tokens, prompt, stop)

        def recorded() -> Iterator[str]:
            reply = {"role": "assistant", "content": ""}
            self.messages += [messages[-1], reply]
            for piece in pieces:
                reply["content"] += piece
                yield piece

        return recorded()

    def _prepare(self, keep: int, rows: list[np.ndarray], room: int) -> tuple[Request, Cache]:
        """Brings the kept cache up to the prompt's first `keep` tokens, and requests the rest from a copy."""
        config, [prompt] = self.model.config, rows
        # Keys that LongRoPE rotated for a short sequence do not serve a long one.
        if keep <= config.rope.longest_short < len(prompt):
            keep = 0
        is_prefix = self._cached == prompt[:keep][: len(self._cached)].tolist()
        if not is_prefix or len(self._cached) <= config.rope.longest_short < keep:
            self._cached, self._cache = [], None

        request = Request.of(rows, room, cached=keep)
        if keep > len(self._cached):
            # With the room of the whole turn, it mostly runs the same program as `request`.
            earlier = Request.of([prompt[:keep]], request.capacity - keep, len(self._cached))
            programs, weights = programs_of(self.model)
            cache, _ = programs.prefill(weights, earlier, self._copy_of_cache(earlier.capacity))
            self._cached, self._cache = prompt[:keep].tolist(), cache
        return request, self._copy_of_cache(request.capacity)

    def _copy_of_cache(self, capacity: int) -> Cache:
        return _resized(self._cache, self.model.config, capacity, self.model.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _resized(cache: Cache | None, config: Config, capacity: int, dtype: np.dtype) -> Cache:
    """Copies a cache into one of `capacity`, which holds all its tokens. `None` gives an empty one."""

    def copy(empty: jax.Array, old: jax.Array) -> jax.Array:
        overlap = tuple(slice(min(sizes)) for sizes in zip(empty.shape, old.shape, strict=True))
        return empty.at[overlap].set(old[overlap])

    empty = Cache.empty(config, 1, capacity, dtype)
    return empty if cache is None else jax.tree.map(copy, empty, cache)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )


def room_after(prompt: Sequence[int], config: Config) -> int:
    """Returns how many tokens the context holds after `prompt`. Raises if it holds none."""
    if len(prompt) >= config.context_length:
        raise ValueError(
            f"The prompt has {len(prompt)} tokens; the model's context is {config.context_length}."
        )
    return config.context_length - len(prompt)


def stop_tokens_of(model: Decoder, tokenizer: Tokenizer) -> set[int]:
    """Returns the tokens that end a reply: the model's, and the one that the tokenizer names."""
    return {token for token in (*model.config.stop_tokens, tokenizer.end_token) if token is not None}
