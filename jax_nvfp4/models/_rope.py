"""Rotary position embeddings, their scalings, and their keys in a config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4.models._fields import MAX_COUNT, Fields


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE's parameters. A scaling divides low frequencies by `factor`, keeps high ones, and blends between.

    Attributes:
        kind: `"default"`, `"linear"` (all are divided), `"llama3"`, `"yarn"`, `"longrope"` (each has its
            own factor) or `"proportional"` (linear, with zero frequencies past `fraction` of them).
        trained_length: The context that the model was trained on before scaling.
        low_periods: A frequency with at most this many periods in `trained_length` is divided in full.
        high_periods: One with at least this many is kept.
        truncate: Whether YaRN's blend starts and ends on whole indices.
        amplitude: Multiplies the rotated part of both queries and keys.
        fraction: How much of a head is rotated.
        short_factors: LongRoPE's factors for sequences up to `trained_length`.
        long_factors: Its factors for every position of a longer sequence.
    """

    theta: float = 10000.0
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 1
    low_periods: float = 1.0
    high_periods: float = 4.0
    truncate: bool = True
    amplitude: float = 1.0
    fraction: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    @property
    def longest_short(self) -> int:
        """The sequence length past which every position's rotation changes."""
        return self.trained_length if self.kind == "longrope" else MAX_COUNT

    def rotary_dim(self, head_dim: int) -> int:
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)

    def frequencies(self, head_dim: int, is_long: bool = False) -> np.ndarray:
        dim = self.rotary_dim(head_dim)
        index = np.arange(dim // 2)
        base = self.theta ** (-2.0 * index / dim)
        if self.kind == "longrope":
            # Rounded at each step as in transformers: an angle's error is the frequency's times the position.
            factors = np.array(self.long_factors if is_long else self.short_factors, np.float32)
            exponents = (2 * index / dim).astype(np.float32).astype(np.float64)
            return 1 / (factors * (self.theta**exponents).astype(np.float32))
        if self.kind == "proportional":
            base[int(self.fraction * dim // 2) :] = 0
        if self.kind == "llama3":
            periods = base * self.trained_length / (2 * math.pi)
            scaled = np.interp(periods, [self.low_periods, self.high_periods], [1, 0])
        elif self.kind == "yarn":
            first, last = (
                dim / 2 * math.log(self.trained_length / (2 * math.pi * periods), self.theta)
                for periods in (self.high_periods, self.low_periods)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dim - 1)
            scaled = np.clip((index - first) / ((last - first) or 1e-3), 0, 1)
        else:
            scaled = np.ones_like(base)
        return (base * (1 - scaled + scaled / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_dim: int, lengths: jax.Array) -> "Rotation":
        """Computes the rotation of tokens at `positions [B, T]` of sequences of `lengths [B]`."""

        def signed(is_long: bool) -> np.ndarray:
            half = self.frequencies(head_dim, is_long)
            return np.concatenate([-half, half]).reshape(1, 1, 1, -1)

        frequencies: Any = signed(False)
        if self.kind == "longrope":
            frequencies = jnp.where(
                lengths.reshape(-1, 1, 1, 1) > self.trained_length, signed(True), frequencies
            )
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        # Without the barrier, XLA computes the sines again inside every layer's kernels.
        return jax.lax.optimization_barrier(
            Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)
        )


class Rotation(NamedTuple):
    """Float32 `[B, T, 1, R]`, for the first R features of each head. The first half of `sin` is negated."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates the pairs (i, i + R/2) of `x [B, T, heads, D]`."""
        if (dim := self.cos.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self(x[..., :dim]), x[..., dim:]], -1)
        partner = jnp.flip(x.reshape(*x.shape[:-1], 2, dim // 2), -2).reshape(x.shape)
        return (x.astype(jnp.float32) * self.cos + partner.astype(jnp.float32) * self.sin).astype(x.dtype)


def rope_keys(fields: Fields) -> dict[str, Any]:
    """Gathers RoPE's keys from `rope_parameters`, or from the older `rope_scaling` and the keys beside it."""
    new, old = fields.section("rope_parameters"), fields.section("rope_scaling")
    if any(isinstance(value, dict) for value in (*new.values(), *old.values())):
        raise fields.error("rope_scaling" if old else "rope_parameters", "one object of rope parameters")
    beside = {name: fields.get(name, new.get(name)) for name in ("rope_theta", "partial_rotary_factor")}
    return beside | (old or new)


def read_rope(keys: Mapping[str, Any], fields: Fields, head_dim: int, partial: bool = False) -> Rope:
    """Reads RoPE from its `keys`, for the model of `fields`. `partial` admits `partial_rotary_factor`."""
    section = Fields({"rope_type": keys.get("type"), **keys}, fields.origin)
    kinds = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
    rope = Rope(
        section.number("rope_theta", 10000.0),
        section.choice("rope_type", kinds, "default"),
        fraction=section.number("partial_rotary_factor", 1.0),
    )
    if not partial and rope.kind != "proportional":
        section.choice("partial_rotary_factor", (1,), 1)
    dim = rope.rotary_dim(head_dim)
    if rope.theta <= 1:
        raise section.error("rope_theta", "greater than 1")
    if rope.fraction > 1 or dim % 2 or not dim:
        raise section.error("partial_rotary_factor", f"a share of the head size {head_dim} that is even")
    if rope.kind == "default":
        return rope
    context = fields.count("max_position_embeddings")
    key = "original_max_position_embeddings"
    trained = fields.count(key, section.count(key, context))  # As in transformers, the outer one counts.
    return dataclasses.replace(
        rope, trained_length=trained, **_read_scaling(section, rope.kind, dim, trained, context)
    )


def _read_scaling(section: Fields, kind: str, dim: int, trained: int, context: int) -> dict[str, Any]:
    factor = section.number("factor", {"proportional": 1.0, "longrope": context / trained}.get(kind))
    scaling: dict[str, Any] = {"factor": factor}
    growth = math.log(max(factor, 1))
    for name in ("mscale", "mscale_all_dim", "short_mscale", "long_mscale", "llama_4_scaling_beta"):
        section.choice(name, (None,))
    if kind == "llama3":
        scaling["low_periods"] = section.number("low_freq_factor")
        scaling["high_periods"] = section.number("high_freq_factor")
        if scaling["high_periods"] < scaling["low_periods"]:
            raise section.error("high_freq_factor", "at least low_freq_factor")
    elif kind == "yarn":
        scaling["low_periods"] = section.number("beta_slow", 1)
        scaling["high_periods"] = section.number("beta_fast", 32)
        scaling["truncate"] = section.flag("truncate", True)
        scaling["amplitude"] = section.number("attention_factor", 1 + 0.1 * growth)
    elif kind == "longrope":
        scaling["short_factors"] = section.numbers("short_factor", dim // 2)
        scaling["long_factors"] = section.numbers("long_factor", dim // 2)
        scaling["amplitude"] = section.number(
            "attention_factor", math.sqrt(1 + growth / math.log(max(trained, 2)))
        )
    return scaling
