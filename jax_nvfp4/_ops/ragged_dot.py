"""Products with a stack of NVFP4 experts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Problem
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, without_swizzle
from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._ops import forms
from jax_nvfp4._ops.adapted import MayBeAdapted, apply_adapted, separate
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Shape
from jax_nvfp4._primitive.product import ProductOperation, default_precision


@define("nvfp4_ragged_dot")
@dataclasses.dataclass(frozen=True)
class RaggedDot(ProductOperation):
    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        """m is the sorted rows, t those of x, r those of the results, and c what each of those combines."""
        others = {
            "x": "tn" if self.transposed else "tk",
            "group_sizes": "g",
            "input_scale": "m",
            "norm_gain": "k",
            "gather": "m",
            "combine_positions": "rc",
            "combine_weights": "rc",
            "residual": "rn",
        }
        return self.axes_of_weights("g") | others, tuple("r" + axis for axis in self.result_axes)

    def result_rows(self, operands: Operands) -> Shape:
        return next(
            operands[name] for name in ("combine_positions", "gather", "x") if name in operands
        ).shape[:1]

    def problem(self, operands: Operands) -> Problem:
        x = operands["x"]
        return dataclasses.replace(
            super().problem(operands),
            m=operands["gather" if "gather" in operands else "x"].shape[0],
            kind="ragged",
            groups=operands["w"].shape[0],
            gathered_rows=x.shape[0] if "gather" in operands else None,
            combined=operands["combine_positions"].shape if "combine_positions" in operands else (),
        )


def ragged_dot(
    x: ArrayLike,
    w: NVFP4Array | MayBeAdapted | Sequence[NVFP4Array | MayBeAdapted],
    group_sizes: ArrayLike,
    *,
    norm: RMSNorm | None = None,
    gated: str | None = None,
    residual: ArrayLike | None = None,
    gather: ArrayLike | None = None,
    combine: tuple[ArrayLike, ArrayLike] | None = None,
    quantize_x: bool | str = False,
    input_scale: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`jax.lax.ragged_dot`: consecutive groups of `x`'s rows, each times its own matrix.

    The steps run in this order: `norm`, `gather`, the products, `gated`, `combine`, `residual`, and one
    rounding. Gradients reach `x`, the norm's gain, the weights of `combine`, and `residual`.

    Args:
        x: `[M, K]` in bfloat16, float16 or float32. With `gather`, it has any number of rows.
        w: `[G, K, N]`, blocked along K, or a tuple of up to three that differ only in N. Each may carry
            an adapter from `apply_lora`.
        group_sizes: `[G]` integers. A negative one counts as 0, and the groups end at the last row.
        norm: As for `matmul`.
        gated: As for `matmul`.
        residual: As for `matmul`.
        gather: `[M]` integers, to multiply `x[gather]`. They are clamped to the rows of `x`.
        combine: Integer `positions` and floating-point `weights`, both `[T, k]`. Row `t` of the result is
            the sum over `j` of `weights[t, j] * y[positions[t, j]]`. Positions are clamped to the M rows.
        quantize_x: As for `matmul`.
        input_scale: As for `matmul`.
        preferred_element_type: The result's dtype. By default it is that of `x`.
        implementation: The name of one to force, such as "mma" or "xla". See `explain`.

    Returns:
        `[M, N]`, or `[T, N]` with `combine`, or a tuple of those. The rows after the last group multiply to
        zeros.
    """
    options = quantize_x, input_scale, preferred_element_type, implementation
    w, adapters = separate(w)
    operation, operands = prepare(x, w, norm, gated, residual, gather, combine, *options)
    sizes, groups = _int32("group_sizes", group_sizes), operands["w"].shape[0]
    if sizes.shape != (groups,):
        raise ValueError(f"group_sizes must have shape ({groups},), one for each expert, got {sizes.shape}.")
    results = apply_adapted(operation, operands | {"group_sizes": sizes}, adapters)
    return tuple(results) if forms.is_several(w) and not gated else results[0]


def prepare(
    x: Any,
    w: Any,
    norm: Any,
    gated: Any,
    residual: Any,
    gather: Any,
    combine: Any,
    quantize_x: Any,
    input_scale: Any,
    preferred: Any,
    implementation: str | None,
) -> tuple[RaggedDot, Operands]:
    """Checks the arguments of `ragged_dot` but the sizes, and makes an operation and operands of them."""
    scale = forms.check_quantize_x(quantize_x, input_scale)
    validation.check_option("implementation", implementation, (None, *table.names_for("ragged")))
    weights = [without_swizzle(one) for one in forms.check_weights(w, 3, "[G, K, N]")]
    x, (groups, k, _) = validation.float_array("x", x), weights[0].shape
    if x.ndim != 2 or x.shape[1] != k:
        raise ValueError(
            f"x must have shape [M, {k}] to meet experts of shape {weights[0].shape}, got {x.shape}."
        )
    operands = {"x": x, **forms.weight_operands(weights, forms.is_several(w), {})}
    if gather is not None:
        operands["gather"] = _indices("gather", gather, "[M]", 1, x.shape[0])
    m = rows = operands.get("gather", x).shape[0]
    if combine is not None:
        forms.check_one_result("combine", weights, gated)
        operands |= _combination(combine, m)
        rows = operands["combine_positions"].shape[0]
    n = sum(one.shape[-1] for one in weights)
    validation.check_dimensions(M=m, N=n, K=k, G=groups, T=jax.core.max_dim(rows, x.shape[0]))

    fusion, fused = forms.check_forms(weights, (rows,), norm, gated, residual)
    operands |= fused | {name: jnp.broadcast_to(one, (m,)) for name, one in scale.items()}
    quantize_x = quantize_x if isinstance(quantize_x, str) else bool(quantize_x)
    dtype = validation.result_dtype(x, preferred)
    operation = RaggedDot(dtype, implementation, default_precision(), False, quantize_x, fusion, len(weights))
    table.check_shape(implementation, operation.problem(operands))
    return operation, operands


def _combination(combine: Any, m: Any) -> Operands:
    if not isinstance(combine, tuple | list) or len(combine) != 2:
        raise TypeError("combine must be a pair (positions, weights), both [T, k].")
    positions = _indices("combine's positions", combine[0], "[T, k]", 2, m)
    weights = validation.float_array("combine's weights", combine[1])
    if weights.shape != positions.shape:
        raise ValueError(
            f"combine's weights must have its positions' shape {positions.shape}, got {weights.shape}."
        )
    return {"combine_positions": positions, "combine_weights": weights.astype(np.float32)}


def _indices(name: str, value: Any, shape: str, rank: int, rows: Any) -> Any:
    """Indices of some `rows`."""
    indices = _int32(name, value)
    if indices.ndim != rank:
        raise ValueError(f"{name} must have shape {shape}, got {indices.shape}.")
    if rows == 0 and 0 not in indices.shape:
        raise ValueError(f"There are no rows for {name} to index.")
    return indices


def _int32(name: str, value: Any) -> Any:
    """Sizes or indices, to which all negative values are alike, and all past the limit."""
    array = validation.as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}.")
    if not np.can_cast(array.dtype, np.int32):
        array = array.clip(0, validation.MAX_DIMENSION)
    return array.astype(np.int32)
