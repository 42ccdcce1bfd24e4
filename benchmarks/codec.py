"""The quantizer and the dequantizer beside a plain copy. `bytes` counts reads plus writes."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jax_nvfp4 as nvfp4
from benchmarks import data, timing

SIZE = 8192


def _case(operation: str, size: int, dtype: str, op: Callable, inputs: Callable, **label: int) -> timing.Case:
    dense_bytes = size * size * jnp.dtype(dtype).itemsize
    moved = dense_bytes + (dense_bytes if operation == "copy" else data.packed_bytes(size, size))
    _, calls = timing.rotation(moved)
    return timing.Case(
        {"operation": operation, "n": size, "k": size, "dtype": dtype, **label, "bytes": moved},
        lambda: timing.repeated(op, [(a,) for a in inputs(calls)]),
        calls,
    )


def dequantize_case(size: int, dtype: str, axis: int = -1) -> timing.Case:
    def op(w: nvfp4.NVFP4Array) -> jax.Array:
        return nvfp4.dequantize(w.T if axis == -1 else w, dtype)

    return _case("dequantize", size, dtype, op, functools.partial(data.packed, size, size), axis=axis)


def codec() -> Iterator[timing.Case]:
    """Quantizing and dequantizing a square matrix, beside the card's copy bandwidth."""
    large = 2 * SIZE  # So that the copy reaches its full rate.
    # A kernel that negates moves the same bytes as `jnp.copy`, and faster than the copy engine.
    yield _case(
        "copy", large, "bfloat16", jnp.negative, functools.partial(data.on_device, "dense", (large, large))
    )
    for dtype in ("bfloat16", "float32"):
        for axis in (-1, -2):
            yield dequantize_case(SIZE, dtype, axis)
    dense = functools.partial(data.on_device, "dense", (SIZE, SIZE))
    for operation, options in {
        "absmax, scale given": {"method": "absmax", "scale": float(data.ROW_SCALE)},
        "absmax": {"method": "absmax"},
        "mse": {"method": "mse"},
    }.items():
        for axis in (-1, -2):
            op = functools.partial(nvfp4.quantize, axis=axis, **options)
            yield _case(operation, SIZE, "bfloat16", op, dense, axis=axis)
