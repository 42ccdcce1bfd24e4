"""Random inputs, the same for every peer.

Each is cut from one pool on the host and copied on the device, which needs no compilation. An array is shared
for as long as any case holds it.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_nvfp4 as nvfp4

_POOL_SIZE = 4_000_037  # A prime, so that rows do not repeat.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# With block scales from 64 to 448, weights come out near 0.02, like a model's.
ROW_SCALE = np.float32(2.0**-15 * 1.25)
FP8_SCALE = np.float32(0.02 / 64)

_shared: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
_locks: dict[Hashable, threading.Lock] = {}


def shared(key: Hashable, make: Callable[[], Any]) -> Any:
    """`make()`, or what it gave for this key before if that is still alive. Threads may share it."""
    with _locks.setdefault(key, threading.Lock()):
        value = _shared.get(key)
        if value is None:
            value = _shared[key] = make()
        return value


@functools.cache
def _pool(kind: str) -> np.ndarray:
    random = np.random.default_rng(0)
    if kind == "codes":
        return random.integers(0, 256, _POOL_SIZE, np.uint8)
    if kind == "block_scales":
        return random.integers(0x68, 0x7F, _POOL_SIZE, np.uint8)
    if kind == "scale_bits":
        return np.full(_POOL_SIZE, ROW_SCALE).view(np.uint32)
    if kind == "e4m3":
        return (64 * random.standard_normal(_POOL_SIZE, np.float32)).astype(jnp.float8_e4m3fn)
    if kind == "dense":
        return (0.02 * random.standard_normal(_POOL_SIZE, np.float32)).astype(jnp.bfloat16)
    return random.standard_normal(_POOL_SIZE, np.float32).astype(jnp.dtype(kind))


def on_host(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """`kind` is a packed weight's leaf, "e4m3" or "dense" (weights), or a dtype's name (activations)."""
    return np.resize(_pool(kind)[: math.prod(shape)], shape)


def on_device(kind: str, shape: tuple[int, ...], copies: int = 1) -> list[jax.Array]:
    """Equal arrays at different addresses."""
    first = shared((kind, shape, 0), lambda: jax.device_put(on_host(kind, shape)))
    copy = functools.partial(jax.device_put, first, may_alias=False)
    return [first, *(shared((kind, shape, i), copy) for i in range(1, copies))]


def tiled(kind: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """What `on_host` gives, in `dtype`. A large array is made on the device, which is faster."""
    if math.prod(shape) < 4 * _POOL_SIZE:
        return jax.device_put(on_host(kind, shape).astype(dtype))
    return jax.jit(jnp.resize, static_argnums=1)(on_device(kind, (_POOL_SIZE,))[0].astype(dtype), shape)


def packed_bytes(n: int, k: int) -> int:
    return n * k * 9 // 16


def packed(n: int, k: int, copies: int = 1, stack: tuple[int, ...] = ()) -> list[nvfp4.NVFP4Array]:
    """Weights `[*stack, K, N]`."""
    codes = on_device("codes", (*stack, n, k // 2), copies)
    block_scales = on_device("block_scales", (*stack, n, k // 16), copies)
    scale_bits = on_device("scale_bits", (*stack, n), copies)
    return [
        nvfp4.NVFP4Array(*leaves, axis=-2, dtype=jnp.dtype(jnp.bfloat16))
        for leaves in zip(codes, block_scales, scale_bits, strict=True)
    ]


def _in_e4m3(a: np.ndarray, unit: float) -> np.ndarray:
    return (a.astype(np.float32) * np.float32(1 / unit)).astype(jnp.float8_e4m3fn).astype(np.float64) * unit


def first_row_error(y: Any, n: int, k: int, dtype: str, matrix: int = 0, *, fp8: bool = False) -> float:
    """Relative L2 error of `y`, the first columns of the activations' first row x that matrix of a stack."""

    def rows(kind: str, width: int) -> np.ndarray:
        start = matrix * n * width
        return _pool(kind).take(np.arange(start, start + len(y) * width), mode="wrap").reshape(len(y), width)

    codes = rows("codes", k // 2)
    values = _E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(len(y), k // 16, 16)
    scales = rows("block_scales", k // 16).view(jnp.float8_e4m3fn).astype(np.float64)
    w, x = (values * scales[..., None]).reshape(len(y), k), on_host(dtype, (k,)).astype(np.float64)
    if fp8:
        w, x = _in_e4m3(w, 8), _in_e4m3(x, float(np.float32(np.abs(x).max() / 448)))
    expected = w @ x * ROW_SCALE
    return float(np.linalg.norm(np.asarray(y, np.float64) - expected) / np.linalg.norm(expected))
