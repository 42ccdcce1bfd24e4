"""Rotary position embeddings, their scalings, and their keys in a config."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4.models._fields import Fields


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE's parameters. A scaling divides low frequencies by `factor`, keeps high ones, and blends between.

    Attributes:
        kind: `"default"`, `"linear"` (all are divided), `"llama3"` or `"yarn"`.
        trained_length: The context that the model was trained on before scaling.
        low_periods: A frequency with at most this many periods in `trained_length` is divided in full.
        high_periods: One with at least this many is kept.
        truncate: Whether YaRN's blend starts and ends on whole indices.
        amplitude: Multiplies both queries and keys.
    """

    theta: float = 10000.0
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 1
    low_periods: float = 1.0
    high_periods: float = 4.0
    truncate: bool = True
    amplitude: float = 1.0

    def frequencies(self, head_dim: int) -> np.ndarray:
        index = np.arange(head_dim // 2)
        base = self.theta ** (-2.0 * index / head_dim)
        if self.kind == "llama3":
            periods = base * self.trained_length / (2 * math.pi)
            scaled = np.interp(periods, [self.low_periods, self.high_periods], [1, 0])
        elif self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.trained_length / (2 * math.pi * periods), self.theta)
                for periods in (self.high_periods, self.low_periods)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            scaled = np.clip((index - first) / ((last - first) or 1e-3), 0, 1)
        else:
            scaled = np.ones_like(base)
        return (base * (1 - scaled + scaled / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_dim: int) -> "Rotation":
        """Computes the rotation of tokens at `positions [B, T]`."""
        frequencies = self.frequencies(head_dim)
        signed = np.concatenate([-frequencies, frequencies]).reshape(1, 1, 1, -1)
        angles = positions[..., None, None].astype(jnp.float32) * signed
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


def read_rope(fields: Fields, context_length: int) -> Rope:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    section = fields.get(key, {})
    if not isinstance(section, dict) or any(isinstance(value, dict) for value in section.values()):
        raise fields.error(key, "one object of rope parameters")
    # Old configs keep some keys beside the section, and say `type` for `rope_type`.
    inherited = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if isinstance(new_section := fields.get("rope_parameters"), dict):
        inherited["rope_theta"] = inherited["rope_theta"] or new_section.get("rope_theta")
    rope = Fields({**inherited, "rope_type": section.get("type"), **section}, fields.origin)

    rope.choice("partial_rotary_factor", (1,), 1)
    kind = rope.choice("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    theta = rope.number("rope_theta", 10000.0)
    if theta <= 1:
        raise rope.error("rope_theta", "greater than 1")
    if kind == "default":
        return Rope(theta)
    factor = rope.number("factor")
    trained_length = rope.count("original_max_position_embeddings", context_length)
    if kind == "linear":
        return Rope(theta, kind, factor, trained_length)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.error("high_freq_factor", "at least low_freq_factor")
        return Rope(theta, kind, factor, trained_length, low, high)
    for name in ("mscale", "mscale_all_dim"):
        rope.choice(name, (None,))
    amplitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    low, high = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    return Rope(theta, kind, factor, trained_length, low, high, rope.flag("truncate", True), amplitude)
