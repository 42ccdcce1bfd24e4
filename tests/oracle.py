"""NVFP4 in NumPy, sharing no code with the package: what the tests compare every implementation with."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_nvfp4 import NVFP4Array

BF16, F16, F32 = DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
# The relative L2 error that a product may have. float32 is allowed what XLA's default dot, TF32, loses.
TOLERANCE = {BF16: 3e-3, F16: 4e-4, F32: 5e-4}
FP8_TOLERANCE = 2e-3  # What the narrow sums of the FP8 tensor cores may lose, where terms have both signs.

MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])


def f64(a):
    return np.asarray(a).astype(np.float64)


def error(actual, expected):
    """The relative L2 error. It is NaN, and so fails any bound, if `actual` is not finite."""
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), np.finfo(np.float64).tiny)


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()


def decode(codes, block_scales, scale):
    """The float64 `[..., N, K]`."""
    codes = np.asarray(codes)
    k = 2 * codes.shape[-1]
    values = VALUES[np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], k)]
    steps = f64(np.asarray(block_scales).view(ml_dtypes.float8_e4m3fn)).repeat(16, -1)[..., :k]
    return values * steps * f64(scale)[..., None]


def dense(w):
    """An NVFP4Array in float64."""
    rows = decode(w.codes, w.block_scales, np.asarray(w.scale_bits).view(np.float32))
    return rows if w.axis == -1 else rows.swapaxes(-1, -2)


def absmax(a, scale):
    """ModelOpt's codes and block scales of `[..., N, K]` under `scale` `[..., N]`, all in float32."""
    a, g = np.asarray(a).astype(np.float32), np.asarray(scale, np.float32)[..., None]
    k = a.shape[-1]
    blocks = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -k % 16)]).reshape(*a.shape[:-1], (k + 15) // 16, 16)
    t = np.abs(blocks).max(-1) / (np.float32(6) * g)
    scales = np.clip(np.where(t == 0, 1, t), 2.0**-9, 448).astype(ml_dtypes.float8_e4m3fn)
    y = blocks / (scales.astype(np.float32) * g)[..., None]
    magnitudes = np.minimum(np.abs(y), 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = (magnitudes | (8 * (y < 0)).astype(np.uint8)).reshape(*a.shape[:-1], k + -k % 16)[..., :k]
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scales.view(np.uint8)


def quantized_rows(x, input_scale=None):
    """What `quantize_x` makes of `x`, in float64."""
    largest = np.abs(np.asarray(x).astype(np.float32)).max(-1, initial=0)
    scale = np.where(largest == 0, 1, largest / np.float32(2688)) if input_scale is None else input_scale
    scale = np.broadcast_to(np.float32(scale), largest.shape)
    return decode(*absmax(x, scale), scale)


def fp8_rows(x):
    """What `quantize_x="fp8"` makes of `x`, in float64."""
    x = np.asarray(x).astype(F32)
    scale = np.maximum(np.abs(x).max(-1, keepdims=True) / F32.type(448), np.finfo(F32).tiny)
    return f64((x * (1 / scale)).astype(ml_dtypes.float8_e4m3fn)) * scale


def fp8_weight(w):
    """What it makes of a weight `[..., K, N]`."""
    rounded = decode(w.codes, w.block_scales, 1 / 8).astype(ml_dtypes.float8_e4m3fn)
    return (f64(rounded) * 8 * np.asarray(w.scale_bits).view(F32)[..., None]).swapaxes(-1, -2)


def ragged_dot(x, w, group_sizes):
    """For dense `w` `[G, K, N]`. Negative sizes count as 0, and groups end at the last row."""
    y, begin = np.zeros((len(x), w.shape[-1])), 0
    for expert, size in zip(w, np.asarray(group_sizes).tolist(), strict=True):
        end = begin + max(size, 0)
        y[begin:end], begin = f64(x)[begin:end] @ expert, end
    return y


def weight(codes, block_scales, scale):
    """A `[..., K, N]` weight with these leaves, which stay on the host."""
    bits = np.broadcast_to(np.float32(scale), codes.shape[:-1]).copy().view(np.uint32)
    return NVFP4Array(codes.astype(np.uint8), block_scales.astype(np.uint8), bits, axis=-2)


def random_weight(*shape, seed=0):
    """A `[..., K, N]` weight of about 0.1: every code, scales over four binades, and a scale for each row."""
    rng, (*leading, k, n) = np.random.default_rng(seed), shape
    return weight(
        rng.integers(0, 256, (*leading, n, k // 2), np.uint8),
        rng.integers(0x5F, 0x7F, (*leading, n, (k + 15) // 16), np.uint8),
        rng.uniform(1e-4, 4e-4, (*leading, n)),
    )


def normal(*shape, dtype=F32, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def routing(logits, top_k, normalize):
    """The fields of a `Routing`."""
    logits = f64(logits)
    experts = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    powers = np.exp(logits - logits.max(1, keepdims=True))
    weights = np.take_along_axis(powers, experts, 1)
    weights /= (weights if normalize else powers).sum(1, keepdims=True)
    order = np.argsort(experts.ravel(), kind="stable")
    sizes = np.bincount(experts.ravel(), minlength=logits.shape[1])
    return weights, experts, np.argsort(order).reshape(experts.shape), order // top_k, sizes
