"""Products with an NVFP4 weight."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.expanded import transposed_matmul
from jax_nvfp4._backends.common.interface import Gpu, Problem
from jax_nvfp4._format import specification, validation
from jax_nvfp4._format.array import NVFP4Array, check_array, without_swizzle
from jax_nvfp4._format.epilogue import EPILOGUE_AXES, check_epilogue, epilogue_in
from jax_nvfp4._format.swizzle import is_prepacked
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Leaf, Operands, Results, Shape, Signature
from jax_nvfp4._primitive.product import ProductOperation, apply_product, default_precision


@define("nvfp4_matmul")
@dataclasses.dataclass(frozen=True)
class Matmul(ProductOperation):
    """`x` is dense or an NVFP4Array."""

    quantize_x: bool = False

    rows = ("x", "input_scale")
    shared_rows = ("input_scale",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        x, y = "nk" if self.transposed else "kn"
        return {"w": "nk", "x": x, "input_scale": "", **EPILOGUE_AXES}, (y,)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [((self.columns(operands["w"]),), self.dtype)]

    def problem(self, x: Any, w: NVFP4Array) -> Problem:
        """Describes the product to the table. A `w` of rank 3 is a stack, which divides the rows equally."""
        quantized = self.quantize_x or isinstance(x, NVFP4Array)
        precision = None if quantized else self.precision_for(x)
        *stack, k, n = w.shape
        problem = Problem(
            math.prod(x.shape[:-1]), n, k, np.dtype(x.dtype), self.dtype, "dense", 1, quantized, precision
        )
        return dataclasses.replace(problem, kind="stacked", groups=stack[0]) if stack else problem

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, w = operands["x"], operands["w"]
        if self.transposed:
            return [
                transposed_matmul(self.gradient_codec(gpu, operands), x, w, self.dtype, self.precision_for(x))
            ]
        problem = self.problem(x, w)
        plan = table.plan(problem, gpu, self.implementation)
        backend, epilogue = table.BACKENDS[plan.implementation], epilogue_in(operands)
        if problem.quantized_x:
            return [backend.matmul_4_bit(plan, problem, x, w, epilogue, operands.get("input_scale"))]
        return [backend.matmul(plan, problem, x, w, epilogue)]

    def compute_stack(self, gpu: Gpu | None, stacked: Operands, shared: Operands) -> Results:
        """Makes one grouped product of the stack, where a kernel takes it. Otherwise it is a loop."""
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), stacked) | shared
        count, m = stacked["w"].shape[0], one["x"].shape[0]
        if self.transposed or not table.fuses_stack(
            self.problem(one["x"], one["w"]), count, gpu, self.implementation
        ):
            return super().compute_stack(gpu, stacked, shared)

        operands = stacked | jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), shared)
        operands["x"] = jax.tree.map(lambda a: a.reshape(count * m, *a.shape[2:]), operands["x"])
        if "input_scale" in operands:
            operands["input_scale"] = jnp.broadcast_to(
                operands["input_scale"].reshape(count, -1), (count, m)
            ).ravel()
        return [y.reshape(count, m, -1) for y in self.compute(gpu, operands)]

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        if self.quantize_x and "input_scale" not in operands:  # A row's scale depends on all of the row.
            largest = specification.largest_magnitude(operands["x"], -1, mesh_axes)
            operands = operands | {"input_scale": specification.second_level_scale(largest, "absmax")}
            signature = signature.with_operands(
                operands, [Leaf("input_scale", "", signature.leaf_of("x").batch_axes)]
            )
        return super().reduce(signature, operands, mesh_axes)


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
        implementation: The name of one to force, such as "mma" or "xla". See `explain`.

    Returns:
        `[..., N]`.
    """
    options = quantize_x, input_scale, preferred_element_type, implementation
    return apply_product(*prepare(x, w, {"bias": bias}, *options))


def prepare(
    x: Any,
    w: Any,
    epilogue: Mapping[str, Any],
    quantize_x: bool,
    input_scale: Any,
    preferred: Any,
    implementation: str | None,
) -> tuple[Matmul, Operands]:
    """Checks the arguments of `matmul`, and makes an operation and operands of them."""
    validation.check_option("quantize_x", quantize_x, (False, True))
    validation.check_option("implementation", implementation, (None, *table.names_for("dense")))
    check_weight(w, 2, "[K, N]", " To multiply by a stack, use jax.vmap, jax.lax.scan or ragged_dot.")
    k, n = w.shape
    packed = isinstance(x, NVFP4Array)
    if packed:
        check_array("x", x)
        if x.axis != -1:
            raise ValueError(
                f"A packed x must be blocked along its last axis, got {x!r}. Quantize it with axis=-1."
            )
    x = without_swizzle(x) if packed else validation.float_array("x", x)
    if x.shape[-1:] != (k,):
        raise ValueError(f"x must have shape [..., {k}] to meet a weight of shape {w.shape}, got {x.shape}.")
    validation.check_dimensions(M=math.prod(x.shape[:-1]), N=n, K=k)

    uses_swizzle = (packed or quantize_x) and is_prepacked(w)
    operands = {"x": x, "w": w if uses_swizzle else without_swizzle(w), **check_epilogue(n, **epilogue)}
    if input_scale is not None:
        if packed or not quantize_x:
            raise ValueError(
                "input_scale is the scale to quantize x under. It needs a dense x and quantize_x=True."
            )
        operands["input_scale"] = _scalar_scale(input_scale)

    dtype = validation.result_dtype(x, preferred)
    operation = Matmul(dtype, implementation, default_precision(), quantize_x=bool(quantize_x) and not packed)
    table.check_shape(implementation, operation.problem(x, w))
    return operation, operands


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
    return validation.on_device(scale.reshape(()).astype(np.float32))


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
