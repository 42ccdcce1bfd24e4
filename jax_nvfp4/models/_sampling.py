"""Chooses the next token from logits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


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

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and self.repetition_penalty == 1

    def sampler(self, prompts: list[np.ndarray], vocab_size: int) -> "Sampler":
        seen = np.zeros((len(prompts), vocab_size), bool)
        for row, prompt in zip(seen, prompts, strict=True):
            row[prompt] = True
        return Sampler(
            key=np.array(divmod(int(self.seed) % 2**64, 2**32), np.uint32),
            temperature=np.float32(self.temperature),
            top_k=np.int32(min(self.top_k or vocab_size, vocab_size)),
            # Rounding can take a sum of probabilities past 1.
            top_p=np.float32(np.inf if self.top_p == 1 else self.top_p),
            min_p=np.float32(self.min_p),
            repetition_penalty=np.float32(self.repetition_penalty),
            seen=seen,
        )


class Sampler(NamedTuple):
    """`Sampling` as arrays, so that one compiled program serves all its values.

    Attributes:
        seen: Bool `[B, vocabulary]`: the tokens that each sequence holds.
    """

    key: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    seen: Any

    def draw(self, logits: jax.Array, slot: jax.Array) -> tuple[jax.Array, "Sampler"]:
        """Draws int32 `[B]` tokens for `slot`, and returns the sampler that has seen them."""
        penalized = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        # Stable, so that the first is argmax's choice.
        best, candidates = jax.lax.top_k(jnp.where(self.seen, penalized, logits), logits.shape[-1])
        best = (best - best[:, :1]) / jnp.maximum(self.temperature, 1e-30)
        indices = jnp.arange(logits.shape[-1], dtype=jnp.int32)[None]
        kept = indices < jnp.where(self.temperature == 0, 1, self.top_k)
        chances = jax.nn.softmax(jnp.where(kept, best, -jnp.inf))
        kept &= (chances.cumsum(-1) - chances < self.top_p) & (chances >= self.min_p * chances[:, :1])

        key = jax.random.fold_in(jax.random.wrap_key_data(self.key, impl="threefry2x32"), slot)
        ranks = jax.random.categorical(key, jnp.where(kept, best, -jnp.inf))
        tokens = jnp.take_along_axis(candidates, ranks[:, None], -1)
        return tokens[:, 0], self._replace(seen=self.seen | (indices == tokens))
