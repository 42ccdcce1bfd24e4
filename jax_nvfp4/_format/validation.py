"""Checks of arguments that all operations share. They run at trace time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))

# Kernels count rows and columns in 32 bits, with room to round up to a tile, and elements in 64.
MAX_DIMENSION = 2**30


def float_dtype(name: str, dtype: Any) -> np.dtype:
    """`dtype` as a NumPy dtype, if it is one that the operations take."""
    if dtype is None or np.dtype(dtype) not in FLOAT_DTYPES:
        given = dtype if dtype is None else np.dtype(dtype)
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {given}.")
    return np.dtype(dtype)


def result_dtype(x: Any, preferred: Any) -> np.dtype:
    return np.dtype(x.dtype) if preferred is None else float_dtype("preferred_element_type", preferred)


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX or NumPy array. It moves nothing to a device."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array, got {type(value).__name__}.")
    return array


def float_array(name: str, value: Any) -> Any:
    """`value` as an array that JAX will see as bfloat16, float16 or float32."""
    array = as_array(name, value)
    dtype = float_dtype(f"The dtype of {name}", jax.dtypes.canonicalize_dtype(array.dtype))
    return array if array.dtype == dtype else array.astype(dtype)


def check_option(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_dimensions(**dimensions: Any) -> None:
    for name, size in dimensions.items():
        if isinstance(size, int) and size > MAX_DIMENSION:
            raise ValueError(f"{name} = {size:,} is past the limit of 2^30. Split the array.")


def holds(predicate: Callable[[Any], Any], array: Any) -> bool:
    """Whether `predicate` is true of every element. A traced array has no values yet, and passes.

    The predicate is compiled for an array on a device, so pass the same function each time.
    """
    if isinstance(array, jax.core.Tracer):
        return True
    if not isinstance(array, jax.Array):
        return bool(predicate(array).all())
    with jax.ensure_compile_time_eval():
        return bool(jax.device_get(_all(predicate, array)))


@jax.jit(static_argnums=0)
def _all(predicate: Callable[[Any], Any], array: jax.Array) -> jax.Array:
    return predicate(array).all()


def _is_normal(scale: Any) -> Any:
    limits, scale = np.finfo(np.float32), scale if scale.dtype == np.float64 else scale.astype(np.float32)
    return (scale >= float(limits.tiny)) & (scale <= float(limits.max))


def on_device(array: Any) -> jax.Array:
    """Moves a NumPy array to a device explicitly, as `jax.transfer_guard` asks."""
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def check_given_scale(name: str, scale: Any) -> None:
    """Raises if a scale to quantize under is known, and is not a positive, normal float32."""
    if not holds(_is_normal, scale):
        given = f"{scale.reshape(())}" if scale.size == 1 else "other values"
        raise ValueError(f"{name} must be positive and finite, got {given}.")
