"""Products with an NVFP4 weight."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _dispatch, _linear, _sm120
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._matmul_operation import Matmul
from jax_nvfp4._operation import Operands


def matmul(
    x: ArrayLike | NVFP4Array,
    w: NVFP4Array,
    bias: ArrayLike | None = None,
    *,
    quantize_x: bool = False,
    input_scale: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ dequantize(w) + bias`, summed in float32. Gradients reach `x` and `bias`.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32, or an `NVFP4Array` blocked along K.
        w: `[K, N]`, blocked along K.
        bias: `[N]`.
        quantize_x: Whether to quantize `x` first, by absmax, on every device and at every size.
        input_scale: The scalar to quantize `x` under. Without it, each row gets its own.
        preferred_element_type: The result's dtype. By default it is that of `x`.
        implementation: "xla", "gemv", "mma", "wgmma", "dequantize" or "sm120", to force one. See `explain`.

    Returns:
        `[..., N]`.
    """
    options = quantize_x, input_scale, preferred_element_type, implementation
    operation, operands, product = prepare(x, w, bias, *options)
    if implementation is not None:
        _dispatch.check_forced(implementation, _dispatch.shape_obstacle(implementation, product))
    return _linear.apply(operation, operands)


def prepare(
    x: Any, w: Any, bias: Any, quantize_x: bool, input_scale: Any, preferred: Any, implementation: str | None
) -> tuple[Matmul, Operands, _dispatch.Product]:
    """Checks the arguments of `matmul`, and describes the call."""
    validation.check_option("implementation", implementation, (None, *_dispatch.MATMULS))
    check_weight(w, 2, "[K, N]", " To multiply by a stack, use jax.vmap, jax.lax.scan or ragged_dot.")
    k, n = w.shape
    packed = isinstance(x, NVFP4Array)
    if packed:
        check_array("x", x)
        if x.axis != -1:
            raise ValueError(
                f"A packed x must be blocked along its last axis, got {x!r}. Quantize it with axis=-1."
            )
    else:
        x = validation.float_array("x", x)
    if x.shape[-1:] != (k,):
        raise ValueError(f"x must have shape [..., {k}] to meet a weight of shape {w.shape}, got {x.shape}.")
    m = math.prod(x.shape[:-1])
    validation.check_dimensions(M=m, N=n, K=k)

    operands = _linear.leaves(w) | (_linear.leaves(x, "x_") if packed else {"x": x})
    if bias is not None:
        operands["bias"] = validation.float_array("bias", bias)
        if operands["bias"].shape != (n,):
            raise ValueError(
                f"bias must have shape ({n},), one for each column, got {operands['bias'].shape}."
            )
    if input_scale is not None:
        if packed or not quantize_x:
            raise ValueError(
                "input_scale is the scale to quantize x under. It needs a dense x and quantize_x=True."
            )
        operands["input_scale"] = _scalar_scale(input_scale)

    dtype, precision = validation.result_dtype(x, preferred), _linear.default_precision()
    operation = Matmul(dtype, implementation, precision, quantize_x=bool(quantize_x) and not packed)
    if (packed or quantize_x) and _sm120.is_prepacked(w.block_scales, w.swizzled_scales, w.swizzled_for):
        operands["swizzled"] = w.swizzled_scales
        operation = dataclasses.replace(operation, swizzled_for=(n, w.block_scales.shape[1]))
    return operation, operands, operation.product(m, n, k, None if packed else np.dtype(x.dtype))


def check_weight(w: Any, rank: int, shape: str, advice: str = "") -> None:
    check_array("w", w)
    if w.ndim != rank:
        raise ValueError(f"w must have shape {shape}, got {w.shape}.{advice}")
    if w.axis != -2:
        raise ValueError(
            f"w must be {shape} and blocked along K, but {w!r} is blocked along its last axis. Pass w.T if "
            "it is [..., N, K], as checkpoints have it."
        )


def _scalar_scale(input_scale: Any) -> Any:
    scale = validation.as_array("input_scale", input_scale)
    if scale.size != 1:
        raise ValueError(f"input_scale must be a scalar, got shape {scale.shape}.")
    validation.check_given_scale("input_scale", scale)
    return scale.reshape(()).astype(np.float32)


def _weight_times(w: NVFP4Array, x: ArrayLike | NVFP4Array) -> jax.Array:
    """`w @ x`, for `w` `[N, K]`. If `x` is packed, it is the weight."""
    if isinstance(x, NVFP4Array):
        return matmul(w, x)
    if w.ndim != 2 or w.axis != -1:
        raise ValueError(f"w @ x needs w of shape [N, K] and blocked along K, got {w!r}.")
    x = validation.float_array("x", x)
    if x.ndim == 0 or x.shape[-min(x.ndim, 2)] != w.shape[1]:
        raise ValueError(f"w @ x with K = {w.shape[1]} needs x of shape [K] or [..., K, M], got {x.shape}.")
    return matmul(x, w.T) if x.ndim == 1 else jnp.swapaxes(matmul(jnp.swapaxes(x, -1, -2), w.T), -1, -2)


NVFP4Array.__matmul__ = _weight_times  # type: ignore[method-assign, assignment]
NVFP4Array.__rmatmul__ = lambda w, x: matmul(x, w)  # type: ignore[method-assign, assignment]
