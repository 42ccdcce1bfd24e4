"""Products with an NVFP4 weight."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu, Problem
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, check_array, without_swizzle
from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._format.swizzle import is_prepacked
from jax_nvfp4._ops import forms
from jax_nvfp4._ops.adapted import MayBeAdapted, apply_adapted, separate
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Results, Shape
from jax_nvfp4._primitive.product import ProductOperation, default_precision


@define("nvfp4_matmul")
@dataclasses.dataclass(frozen=True)
class Matmul(ProductOperation):
    """`x` is dense or an NVFP4Array."""

    rows = ("x", "input_scale", "residual")
    shared_rows = ("input_scale",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        x = "n" if self.transposed else "k"
        others = {"x": x, "input_scale": "", "norm_gain": "k", "residual": "n"}
        return self.axes_of_weights() | others, tuple(self.result_axes)

    def result_rows(self, operands: Operands) -> Shape:
        return ()

    def problem(self, operands: Operands) -> Problem:
        """A `w` of rank 3 is a stack, which divides the rows equally."""
        problem = dataclasses.replace(super().problem(operands), m=math.prod(operands["x"].shape[:-1]))
        stack = operands["w"].shape[:-2]
        return dataclasses.replace(problem, kind="stacked", groups=stack[0]) if stack else problem

    def compute_stack(self, gpu: Gpu | None, stacked: Operands, shared: Operands) -> Results:
        """Makes one grouped product of the stack, where a kernel takes it. Otherwise it is a loop."""
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), stacked) | shared
        count, m = stacked["w"].shape[0], one["x"].shape[0]
        if not self.transposed and not table.fuses_stack(self.problem(one), count, gpu, self.implementation):
            return super().compute_stack(gpu, stacked, shared)

        operands = stacked | jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), shared)
        operands["x"] = jax.tree.map(lambda a: a.reshape(count * m, *a.shape[2:]), operands["x"])
        if "input_scale" in operands:
            operands["input_scale"] = jnp.broadcast_to(
                operands["input_scale"].reshape(count, -1), (count, m)
            ).ravel()
        return [y.reshape(count, m, y.shape[1]) for y in self.compute(gpu, operands)]


def matmul(
    x: ArrayLike | NVFP4Array,
    w: NVFP4Array | MayBeAdapted | Sequence[NVFP4Array | MayBeAdapted],
    bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    *,
    norm: RMSNorm | None = None,
    gated: str | None = None,
    residual: ArrayLike | None = None,
    quantize_x: bool | str = False,
    input_scale: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`x @ dequantize(w) + bias`, summed in float32 and rounded once.

    `norm`, `gated`, `residual` and several weights become one kernel where the implementation can fuse them,
    and plain JAX around it elsewhere. Gradients reach `x`, `bias`, the norm's gain and `residual`.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32, or an `NVFP4Array` blocked along K.
        w: `[K, N]`, blocked along K. Or a tuple of up to three with one K, which gives a tuple of results.
            Each may carry an adapter from `apply_lora`.
        bias: `[N]`. For a tuple of weights, a tuple with an array or None for each.
        norm: An `RMSNorm` to apply to `x` first.
        gated: "silu", "gelu" or "gelu_tanh", for the one result `activation(gate) * up`. The gate and the up
            are a tuple of two weights, or the first and the second half of one weight's N.
        residual: An array of the result's shape, which is added last.
        quantize_x: True quantizes `x` to NVFP4 first, by absmax. "fp8" rounds `x` and the weight to E4M3,
            which is faster on Hopper for many rows. Either holds on every device and at every size.
        input_scale: The scalar to quantize `x` to NVFP4 under. Without it, each row gets its own.
        preferred_element_type: The result's dtype. By default it is that of `x`.
        implementation: The name of one to force, such as "mma" or "xla". See `explain`.

    Returns:
        `[..., N]`, or a tuple of those.
    """
    options = norm, gated, residual, quantize_x, input_scale, preferred_element_type, implementation
    w, adapters = separate(w)
    results = apply_adapted(*prepare(x, w, {"bias": bias}, *options), adapters)
    return tuple(results) if forms.is_several(w) and not gated else results[0]


def prepare(
    x: Any,
    w: Any,
    epilogue: Mapping[str, Any],
    norm: Any,
    gated: Any,
    residual: Any,
    quantize_x: Any,
    input_scale: Any,
    preferred: Any,
    implementation: str | None,
) -> tuple[Matmul, Operands]:
    """Checks the arguments of `matmul`, and makes an operation and operands of them."""
    packed = isinstance(x, NVFP4Array)
    scale = forms.check_quantize_x(quantize_x, input_scale, packed)
    validation.check_option("implementation", implementation, (None, *table.names_for("dense")))
    advice = " To multiply by a stack, use jax.vmap, jax.lax.scan or ragged_dot."
    weights = forms.check_weights(w, 2, "[K, N]", advice)
    if packed:
        check_array("x", x)
        if x.axis != -1:
            raise ValueError(
                f"A packed x must be blocked along its last axis, got {x!r}. Quantize it with axis=-1."
            )
        if norm is not None:
            raise ValueError("norm needs a dense x. To normalize and then quantize it, pass quantize_x=True.")
    x = without_swizzle(x) if packed else validation.float_array("x", x)
    k, shape = weights[0].shape[0], weights[0].shape
    if x.shape[-1:] != (k,):
        raise ValueError(f"x must have shape [..., {k}] to meet a weight of shape {shape}, got {x.shape}.")
    validation.check_dimensions(M=math.prod(x.shape[:-1]), N=sum(one.shape[1] for one in weights), K=k)

    quantize_x = not packed and (quantize_x if isinstance(quantize_x, str) else bool(quantize_x))
    uses_swizzle = packed or quantize_x is True
    weights = [one if uses_swizzle and is_prepacked(one) else without_swizzle(one) for one in weights]
    fusion, operands = forms.check_forms(weights, x.shape[:-1], norm, gated, residual)
    operands |= {"x": x, **scale, **forms.weight_operands(weights, forms.is_several(w), epilogue)}

    dtype = validation.result_dtype(x, preferred)
    operation = Matmul(dtype, implementation, default_precision(), False, quantize_x, fusion, len(weights))
    table.check_shape(implementation, operation.problem(operands))
    return operation, operands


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
