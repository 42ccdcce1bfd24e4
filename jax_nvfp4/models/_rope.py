"""Rotary position embeddings, with the scalings that Llama and Qwen3 configs name."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rope:
    """Each scaling slows the slow frequencies by `factor`, keeps the fast ones, and blends those between.

    Attributes:
        kind: `"default"`, `"linear"` (all are slowed), `"llama3"` or `"yarn"`.
        trained_length: The context that the model was trained on before scaling.
        slow_turns: A frequency that turns at most this often within `trained_length` is slowed in full.
        fast_turns: One that turns at least this often is kept.
        truncate: Whether YaRN's blend starts and ends on whole indices.
        amplitude: Multiplies both queries and keys.
    """

    theta: float = 10000.0
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 1
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    truncate: bool = True
    amplitude: float = 1.0

    def frequencies(self, head_dim: int) -> np.ndarray:
        index = np.arange(head_dim // 2)
        base = self.theta ** (-2.0 * index / head_dim)
        if self.kind == "llama3":
            turns = base * self.trained_length / (2 * math.pi)
            slowed = np.interp(turns, [self.slow_turns, self.fast_turns], [1, 0])
        elif self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.trained_length / (2 * math.pi * turns), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = np.clip((index - first) / ((last - first) or 1e-3), 0, 1)
        else:
            slowed = np.ones_like(base)
        return (base * (1 - slowed + slowed / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_dim: int) -> "Rotation":
        """The rotation of tokens at `positions [B, T]`."""
        frequencies = self.frequencies(head_dim)
        angles = positions[..., None, None].astype(jnp.float32) * np.concatenate([-frequencies, frequencies])
        # Without the barrier, XLA computes the sines again inside every layer's kernels.
        return jax.lax.optimization_barrier(
            Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)
        )


class Rotation(NamedTuple):
    """Float32 `[B, T, 1, D]`. The first half of `sin` is negated."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates the pairs (i, i + D/2) of `x [B, T, heads, D]`."""
        partner = jnp.flip(x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2), -2).reshape(x.shape)
        return (x.astype(jnp.float32) * self.cos + partner.astype(jnp.float32) * self.sin).astype(x.dtype)
