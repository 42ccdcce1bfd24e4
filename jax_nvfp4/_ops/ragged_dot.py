"""Products with a stack of NVFP4 experts."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.expanded import transposed_matmul
from jax_nvfp4._backends.common.groups import for_each_group
from jax_nvfp4._backends.common.interface import Gpu, Problem
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, without_swizzle
from jax_nvfp4._ops.matmul import check_weight
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Results, Shape
from jax_nvfp4._primitive.product import ProductOperation, apply_product, default_precision


@define("nvfp4_ragged_dot")
@dataclasses.dataclass(frozen=True)
class RaggedDot(ProductOperation):
    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        x, y = ("mn", "mk") if self.transposed else ("mk", "mn")
        return {"w": "gnk", "x": x, "group_sizes": "g"}, (y,)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [((operands["x"].shape[0], self.columns(operands["w"])), self.dtype)]

    def problem(self, x: Any, w: NVFP4Array) -> Problem:
        """Describes the product to the table."""
        groups, k, n = w.shape
        return Problem(
            x.shape[0], n, k, np.dtype(x.dtype), self.dtype, "ragged", groups, precision=self.precision_for(x)
        )

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, w, sizes = operands["x"], operands["w"], operands["group_sizes"]
        if self.transposed:
            codec = self.gradient_codec(gpu, operands)
            product = functools.partial(
                transposed_matmul, codec, dtype=self.dtype, precision=self.precision_for(x)
            )
            return [for_each_group(product, x, w, sizes, self.columns(w), self.dtype)]
        problem = self.problem(x, w)
        plan = table.plan(problem, gpu, self.implementation)
        return [table.BACKENDS[plan.implementation].matmul(plan, problem, x, w, {}, sizes)]


def ragged_dot(
    x: ArrayLike,
    w: NVFP4Array,
    group_sizes: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: consecutive groups of `x`'s rows, each times its own matrix. Gradients reach `x`.

    Args:
        x: `[M, K]` in bfloat16, float16 or float32.
        w: `[G, K, N]`, blocked along K.
        group_sizes: `[G]` integers. A negative one counts as 0, and the groups end at the last row.
        preferred_element_type: The result's dtype. By default it is that of `x`.
        implementation: The name of one to force, such as "mma" or "xla". See `explain`.

    Returns:
        `[M, N]`, with zeros in the rows after the last group.
    """
    operation, operands = prepare(x, w, preferred_element_type, implementation)
    return apply_product(operation, operands | {"group_sizes": _int32_sizes(group_sizes, w.shape[0])})


def prepare(x: Any, w: Any, preferred: Any, implementation: str | None) -> tuple[RaggedDot, Operands]:
    """Checks the arguments of `ragged_dot` but the sizes, and makes an operation and operands of them."""
    validation.check_option("implementation", implementation, (None, *table.names_for("ragged")))
    check_weight(w, 3, "[G, K, N]")
    x, (groups, k, n) = validation.float_array("x", x), w.shape
    if x.ndim != 2 or x.shape[1] != k:
        raise ValueError(f"x must have shape [M, {k}] to meet experts of shape {w.shape}, got {x.shape}.")
    validation.check_dimensions(M=x.shape[0], N=n, K=k, G=groups)
    operation = RaggedDot(validation.result_dtype(x, preferred), implementation, default_precision())
    table.check_shape(implementation, operation.problem(x, w))
    return operation, {"x": x, "w": without_swizzle(w)}


def _int32_sizes(group_sizes: Any, groups: int) -> Any:
    sizes = validation.as_array("group_sizes", group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, got {sizes.dtype}.")
    if sizes.shape != (groups,):
        raise ValueError(f"group_sizes must have shape ({groups},), one for each expert, got {sizes.shape}.")
    if not np.can_cast(sizes.dtype, np.int32):
        sizes = sizes.clip(0, validation.MAX_DIMENSION)
    return sizes.astype(np.int32)
