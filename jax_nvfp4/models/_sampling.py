"""Chooses the next token from logits."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4.models._likeliest import UNLIMITED, likeliest

_CERTAINTY = 2**30  # top_p counts probability in units of one over this.


def check_integer(name: str, value: object, lowest: int) -> None:
    if not isinstance(value, int | np.integer) or not lowest <= int(value) < 2**63:
        raise ValueError(f"{name} must be a whole number from {lowest} to 2**63 - 1, got {value!r}.")


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The checked sampling options of `stream`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < 1e30:
            raise ValueError(f"temperature must be finite and not negative, got {self.temperature}.")
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 1)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, got {self.min_p}.")
        if not 1e-6 <= self.repetition_penalty <= 1e6:
            raise ValueError(f"repetition_penalty must be from 1e-6 to 1e6, got {self.repetition_penalty}.")
        check_integer("seed", self.seed, -(2**63))

    def sampler(self, prompts: list[np.ndarray], vocab_size: int) -> "Sampler | None":
        """Returns `None` if the likeliest token is always taken, which needs none of the work of sampling."""
        if self.temperature == 0 and self.repetition_penalty == 1:
            return None
        seen = np.zeros((len(prompts), vocab_size), bool)
        for row, prompt in zip(seen, prompts, strict=True):
            row[prompt] = True
        return Sampler(
            key=np.array(divmod(int(self.seed) % 2**64, 2**32), np.uint32),
            temperature=np.float32(self.temperature),
            top_k=np.uint32(min(self.top_k or UNLIMITED, UNLIMITED)),
            top_p=np.uint32(UNLIMITED if self.top_p == 1 else math.ceil(self.top_p * _CERTAINTY)),
            min_p=np.float32(self.min_p),
            repetition_penalty=np.float32(self.repetition_penalty),
            seen=seen,
        )


class Sampler(NamedTuple):
    """`Sampling` as arrays, so that one compiled program serves all its values.

    Attributes:
        top_k, top_p: Budgets for `likeliest`.
        seen: Bool `[B, vocabulary]`: the tokens that each sequence holds.
    """

    key: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    seen: Any

    def draw(self, logits: jax.Array, step: jax.Array) -> tuple[jax.Array, "Sampler"]:
        """Draws int32 `[B]` tokens for this `step`, and returns the sampler that has seen them."""
        penalized = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        logits = jnp.where(self.seen, penalized, logits)
        scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, 1e-30)
        weights = jnp.exp(scaled)
        kept = likeliest(logits, jnp.ones(logits.shape, jnp.uint32), self.top_k)
        weights = jnp.where(kept, weights, 0)
        chances = jnp.round(weights * (_CERTAINTY / weights.sum(-1, keepdims=True))).astype(jnp.uint32)
        kept &= likeliest(logits, chances, self.top_p) & (weights >= self.min_p)

        key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl="threefry2x32"), step)
        drawn = jax.random.categorical(key, jnp.where(kept, scaled, -jnp.inf))
        tokens = jnp.where(self.temperature == 0, logits.argmax(-1), drawn).astype(jnp.int32)
        indices = jnp.arange(logits.shape[-1], dtype=jnp.int32)[None]
        return tokens, self._replace(seen=self.seen | (indices == tokens[:, None]))
