"""The specification of the format, in plain JAX. It runs on every backend and is the kernels' oracle.

Arrays here are `[..., N, K]`, blocked along the last axis. Roundings that decide a stored byte are done in
integers: XLA turns division by a broadcast into multiplication, and its GPU division is not correctly
rounded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_nvfp4._format.array import BLOCK_SIZE, LARGEST_SCALE_BYTE, block_count

METHODS = ("mse", "absmax")
# The second-level scale maps a matrix's largest magnitude to code 6 under this block scale. mse stays
# below 448 to leave room for its larger candidates.
_TOP_BLOCK_SCALE = {"absmax": 448, "mse": 256}
# The scale bytes that mse tries, counted from absmax's. The earlier one wins a tie.
MSE_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)

_FLOAT32 = np.finfo(np.float32)
_INFINITY_BITS = 0x7F800000


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def divide(a: jax.Array, b: Any) -> jax.Array:
    """`a / b` correctly rounded, for finite float32 `a >= 0` and `b > 0`. Subnormals count as zero."""
    a_bits, b_bits = _bits(a), _bits(jnp.asarray(b, jnp.float32))
    top, bottom = ((bits & 0x7FFFFF) | 0x800000 for bits in (a_bits, b_bits))
    exponent = (a_bits >> 23) - (b_bits >> 23) + 127 - (top < bottom).astype(jnp.int32)
    top = jnp.where(top < bottom, 2 * top, top)

    # The significand is round(2^23 top / bottom). Hardware comes within a few units, so the remainder is
    # small, and exact although both products wrap around. A quotient of two floats is never a tie.
    reciprocal = 1 / bottom.astype(jnp.float32)
    significand = (top.astype(jnp.float32) * reciprocal * 2**23).astype(jnp.int32)
    significand += jnp.floor(((top << 23) - significand * bottom).astype(jnp.float32) * reciprocal).astype(
        jnp.int32
    )
    significand += (2 * ((top << 23) - significand * bottom) > bottom).astype(jnp.int32)

    bits = jnp.where(exponent > 254, _INFINITY_BITS, ((exponent - 1) << 23) + significand)
    return _float(jnp.where((exponent < 1) | (a_bits < 0x800000), 0, bits))


def largest_magnitude(
    a: jax.Array, axis: int | tuple[int, ...], mesh_axes: tuple[Any, ...] = ()
) -> jax.Array:
    """The float32 `max(abs(a))`. Compared as integers, a NaN wins on every backend and in collectives."""
    largest = jnp.max(_bits(a.astype(jnp.float32)) & 0x7FFFFFFF, axis, initial=0)
    return _float(lax.pmax(largest, mesh_axes) if mesh_axes else largest)


@jax.jit(static_argnames="method")
def second_level_scale(largest: jax.Array, method: str) -> jax.Array:
    """The scale for values of at most this magnitude: 1 for all zeros, and NaN if one was not finite."""
    scale = jnp.maximum(divide(largest, 6 * _TOP_BLOCK_SCALE[method]), _FLOAT32.tiny)
    return jnp.where(jnp.isfinite(largest), jnp.where(largest == 0, 1, scale), jnp.nan)


def usable_scale(scale: jax.Array) -> jax.Array:
    """A given scale, or NaN where nothing can be quantized under it."""
    return jnp.where((scale >= _FLOAT32.tiny) & (scale <= _FLOAT32.max), scale, jnp.nan)


def activation_scales(x: jax.Array, given: jax.Array | None) -> jax.Array:
    """The scales `[M]` that `quantize_x` uses for `x` `[M, K]`: the given one, or else each row's own."""
    if given is None:
        return second_level_scale(largest_magnitude(x, -1), "absmax")
    return jnp.broadcast_to(usable_scale(given), x.shape[:1])


def encode_scales(t: jax.Array) -> jax.Array:
    """Float32 to E4M3 bytes: clamped to [2^-9, 448], then to nearest even."""
    t = jnp.clip(jnp.where(jnp.isnan(t), 1, t), 2.0**-9, 448)
    bits = _bits(t)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    return jnp.where(t < 2.0**-6, jnp.round(t * 512).astype(jnp.int32), normal).astype(jnp.uint8)


def decode_scales(scale_bytes: jax.Array) -> jax.Array:
    """E4M3 bytes to float32. The bytes that no array may hold give NaN."""
    byte = scale_bytes.astype(jnp.int32)
    value = jnp.where(byte < 8, byte.astype(jnp.float32) / 512, _float((byte + (120 << 3)) << 20))
    return jnp.where(byte > LARGEST_SCALE_BYTE, jnp.nan, value)


def encode_values(x: jax.Array, step: jax.Array) -> jax.Array:
    """The E2M1 codes, one a byte, of float32 `x / step`: to nearest, ties to the even code, saturating."""
    y = divide(jnp.abs(x), step)
    above = [y > 0.25, y >= 0.75, y > 1.25, y >= 1.75, y > 2.5, y >= 3.5, y > 5]
    code = sum(flag.astype(jnp.int32) for flag in above) + jnp.where((x < 0) & (y > 0), 8, 0)
    return code.astype(jnp.uint8)


def decode_values(codes: jax.Array) -> jax.Array:
    """E2M1 codes, one an element, to float32."""
    code = codes.astype(jnp.int32)
    magnitude = code & 7
    bits = jnp.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    return _float(bits | ((code & 8) << 28))


def _nibble_shifts(ndim: int) -> np.ndarray:
    """Where a word's eight codes lie. Words, not bytes, are what XLA vectorizes well on a CPU."""
    return np.arange(0, 32, 4, dtype=np.int32).reshape((1,) * (ndim - 1) + (8,))


def pack(codes: jax.Array) -> jax.Array:
    """`[..., K]` codes to `[..., K/2]` bytes, the even one in the low nibble."""
    k = codes.shape[-1]
    nibbles = _in_blocks(codes.astype(jnp.int32), (k + 7) // 8, 8)
    words = (nibbles << _nibble_shifts(nibbles.ndim)).sum(-1, dtype=jnp.int32)
    return _from_blocks(lax.bitcast_convert_type(words, jnp.uint8), k // 2)


def _in_blocks(a: jax.Array, blocks: int, width: int) -> jax.Array:
    """`[..., blocks, width]`, the last block filled up with zeros."""
    padded = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, blocks * width - a.shape[-1])])
    return padded.reshape(*a.shape[:-1], blocks, width)


def _from_blocks(a: jax.Array, k: int) -> jax.Array:
    return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])[..., :k]


def nearest_magnitude(y: jax.Array) -> jax.Array:
    """The E2M1 value nearest to `y >= 0`."""
    return jnp.where(y < 2, jnp.round(2 * y) / 2, jnp.where(y < 4, jnp.round(y), jnp.where(y > 5, 6, 4)))


def _search_scales(blocks: jax.Array, g: jax.Array, start: jax.Array, limit: float) -> jax.Array:
    """Each block's candidate with the least squared error, among those that round nothing past `limit`."""
    # In units of the second-level scale, squares neither overflow nor vanish.
    magnitudes = divide(jnp.abs(jnp.moveaxis(blocks, -1, 0)), g[None])
    largest = magnitudes.max(0)

    def attempt(best: tuple[jax.Array, jax.Array], offset: jax.Array) -> tuple[Any, None]:
        byte = jnp.clip(start.astype(jnp.int32) + offset, 1, LARGEST_SCALE_BYTE).astype(jnp.uint8)
        s = decode_scales(byte)
        reciprocal = divide(jnp.ones_like(s), s)
        # Cut to 12 significant bits, a difference has an exact square. No product then rounds, so the sum
        # is the same with and without fused multiply-adds, and every backend picks the same byte.
        differences = (m - nearest_magnitude(m * reciprocal) * s for m in magnitudes)
        error = sum(jnp.square(_float(_bits(difference) & -4096)) for difference in differences)
        better = (error < best[1]) & (nearest_magnitude(largest * reciprocal) * s * g <= limit)
        return (jnp.where(better, byte, best[0]), jnp.where(better, error, best[1])), None

    first = start, jnp.full_like(largest, jnp.inf)
    return lax.scan(attempt, first, jnp.array(MSE_OFFSETS, jnp.int32))[0][0]


def quantize(a: jax.Array, scale: jax.Array, method: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Codes, block scales and row scales of `a` `[..., N, K]` under float32 `scale` `[..., N]`.

    The row scales are `scale`, but NaN where the row holds a value that is not finite.
    """
    k = a.shape[-1]
    blocks = _in_blocks(a.astype(jnp.float32), block_count(k), BLOCK_SIZE)
    g = scale[..., None]
    largest = largest_magnitude(blocks, -1)
    t = divide(largest, 6 * g)
    block_scales = encode_scales(jnp.where(t == 0, 1, t))
    if method == "mse":
        block_scales = _search_scales(blocks, g, block_scales, float(jnp.finfo(a.dtype).max))
    codes = encode_values(blocks, (decode_scales(block_scales) * g)[..., None])
    return (
        pack(_from_blocks(codes, k)),
        block_scales,
        jnp.where(jnp.isfinite(largest).all(-1), scale, jnp.nan),
    )


def dequantize(
    codes: jax.Array, block_scales: jax.Array, scale_bits: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """`[..., N, K]`: code x (block scale x row scale). With no row scale it is exact in every dtype."""
    steps = decode_scales(block_scales)
    if scale_bits is not None:
        steps *= _float(scale_bits)[..., None]
    words = lax.bitcast_convert_type(_in_blocks(codes, 2 * block_scales.shape[-1], 4), jnp.int32)
    nibbles = (words[..., None] >> _nibble_shifts(words.ndim + 1)) & 15
    values = decode_values(nibbles).reshape(*steps.shape, BLOCK_SIZE)
    return _from_blocks(values * steps[..., None], 2 * codes.shape[-1]).astype(dtype)
