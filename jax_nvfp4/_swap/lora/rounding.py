"""Adds an update to an NVFP4 weight, so that rounding does not erase it.

A fine-tune moves each value by a few percent of the gap between two codes, so rounding to nearest gives the
old weight back. Here the old scales stay, and a value moves to its next code with a probability that makes
the update right on average. Two things lower the noise below that of independent, unbiased rounding:

1. A move across a gap g adds noise g^2 and carries update in proportion to g, so narrow gaps are preferred.
   Each row and each column still gets its whole share of the update. The same balancing hands on the share of
   values that cannot move because they are at the largest code.
2. A row's moves are drawn together, so that they carry its share to within one move.

A block whose update is large needs none of this, and is quantized again under a scale of its own.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._ops.quantize import quantize

# A block is quantized again if its squared error is then below this share of its squared update.
_TOLERATED_ERROR = 0.5
_BALANCING_ROUNDS = 4
# What a second-level scale can reach: code 6 under block scale 448, and a twelfth more by saturating.
_REACH = 6.5 * 448


def add_update(weight: NVFP4Array, update: jax.Array, method: str) -> NVFP4Array:
    """Returns `weight + update` in NVFP4, for `[..., N, K]` and a float32 update. Zeros change no byte.

    The result depends on nothing else. `method` chooses the scales of the blocks that need new ones.
    """
    k, old = update.shape[-1], float32_values(weight)
    scale, block_scales = _scales_for(weight, old, update, method)
    scale_bits = lax.bitcast_convert_type(scale, jnp.uint32)
    # From here on values count in units of the second-level scale, where squares stay within float32.
    unit = jnp.where(scale > 0, scale, 1)[..., None]
    step = _per_value(specification.decode_scales(block_scales), k)
    codes = jnp.stack([weight.codes & 15, weight.codes >> 4], -1).reshape(update.shape)
    values = specification.decode_values(codes)
    rescaled = (scale_bits != weight.scale_bits)[..., None]
    change = jnp.where(rescaled, (old + update) / unit - values * step, update / unit)

    fresh = quantize(old + update, axis=-1, method=method, scale=unit[..., 0])
    error = _block_sums(jnp.square((float32_values(fresh) - old - update) / unit))
    renewed = error < _TOLERATED_ERROR * _block_sums(jnp.square(update / unit))

    # Seeding by the old codes gives each layer, and each later merge into it, its own random numbers.
    key = jax.random.key(weight.codes.astype(jnp.uint32).sum(), impl="threefry2x32")
    moved = _round(values, jnp.where(_per_value(renewed, k) | (step == 0), 0, change), step, key)
    codes = jnp.where(moved == values, codes, specification.encode_values(moved, jnp.float32(1)))
    packed = jnp.where(_per_value(renewed, k)[..., ::2], fresh.codes, specification.pack(codes))
    block_scales = jnp.where(renewed, fresh.block_scales, block_scales)
    return NVFP4Array(packed, block_scales, scale_bits, dtype=weight.dtype)


def float32_values(weight: NVFP4Array) -> jax.Array:
    """Dequantizes `[..., N, K]` in a way that fuses into its users."""
    return specification.dequantize(weight.codes, weight.block_scales, weight.scale_bits, jnp.float32)


def _scales_for(
    weight: NVFP4Array, old: jax.Array, update: jax.Array, method: str
) -> tuple[jax.Array, jax.Array]:
    """Returns second-level scales that reach the sum, and the block scales that keep the old values.

    A matrix's scales are doubled together as often as needed, which is exact. One of zeros starts afresh.
    """
    scale = weight.to_packed()[2]
    largest = jnp.abs(old + update).max(-1)
    excess = jnp.where(scale > 0, largest / (_REACH * scale), 0).max(-1, keepdims=True)
    factor = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(excess)[1], 0))
    lowered = specification.encode_scales(
        specification.decode_scales(weight.block_scales) / factor[..., None]
    )

    is_empty = ~old.any((-2, -1))[..., None] | (scale == 0)
    afresh = is_empty & update.any((-2, -1))[..., None]
    first_scale = specification.second_level_scale(largest.max(-1, keepdims=True), method)
    block_scales = jnp.where(factor[..., None] > 1, lowered, weight.block_scales)
    return jnp.where(afresh, first_scale, scale * factor), jnp.where(afresh[..., None], 0, block_scales)


def _round(values: jax.Array, change: jax.Array, step: jax.Array, key: jax.Array) -> jax.Array:
    """Returns E2M1 values whose products by `step` differ from those of `values` by `change` on average."""
    # Mirrored, so that every change is upward.
    direction, step = jnp.where(change < 0, -1.0, 1.0), jnp.where(step > 0, step, 1)
    start, distance = direction * values, jnp.abs(change) / step
    target = jnp.minimum(start + distance, 6)
    gap = jnp.where((target >= -2) & (target < 2), 0.5, jnp.where((target >= -4) & (target < 4), 1.0, 2.0))
    lower = jnp.floor(target / gap) * gap
    remaining = jnp.maximum(start - lower + distance, 0)

    # An error counts by its product with the change: that is how much of the update it takes away.
    worth = jnp.abs(change) * step
    probability = jnp.where(lower < 6, remaining / gap, 0)
    preference = jnp.square(step.mean(-1, keepdims=True) / (gap * step))
    # The preference fades for large changes, where moving the wrong values costs more than it saves.
    probability *= preference ** jnp.maximum(1 - distance, 0)

    def balance(_: int, probability: jax.Array) -> jax.Array:
        for axis in -2, -1:
            needed = (worth * remaining).sum(axis, keepdims=True)
            carried = (worth * gap * probability).sum(axis, keepdims=True)
            probability = jnp.minimum(probability * jnp.where(carried > 0, needed / carried, 1), 1)
        return probability

    probability = lax.fori_loop(0, _BALANCING_ROUNDS, balance, probability)
    moves = _sample_rows(probability, worth * gap, key)
    return direction * (lower + jnp.where(moves, gap, 0))


def _sample_rows(probability: jax.Array, worth: jax.Array, key: jax.Array) -> jax.Array:
    """Picks elements with about these probabilities, so that each row gets the worth that it expects.

    This is Pareto sampling: elements are taken in the order of their odds over random odds. Bisection finds
    the one at which a row's worth is reached, and that one is taken with the probability that is left.
    """
    order_key, last_key = jax.random.split(key)
    odds = jnp.log(probability) - jnp.log1p(-probability)
    rank = odds + jax.random.logistic(order_key, probability.shape, jnp.float32)
    expected = (worth * probability).sum(-1, keepdims=True)

    def worth_above(threshold: jax.Array) -> jax.Array:
        return jnp.where(rank > threshold, worth, 0).sum(-1, keepdims=True)

    def bisect(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (bounds[0] + bounds[1]) / 2
        too_much = worth_above(middle) > expected
        return jnp.where(too_much, middle, bounds[0]), jnp.where(too_much, bounds[1], middle)

    low, high = lax.fori_loop(0, 16, bisect, (jnp.full_like(expected, -32), jnp.full_like(expected, 32)))
    chance = jax.random.uniform(last_key, expected.shape, jnp.float32)
    takes_last = chance * (worth_above(low) - worth_above(high)) < expected - worth_above(high)
    return rank > jnp.where(takes_last, low, high)


def _per_value(of_blocks: jax.Array, k: int) -> jax.Array:
    return jnp.repeat(of_blocks, BLOCK_SIZE, -1)[..., :k]


def _block_sums(a: jax.Array) -> jax.Array:
    padded = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % BLOCK_SIZE)])
    return padded.reshape(*a.shape[:-1], -1, BLOCK_SIZE).sum(-1)
