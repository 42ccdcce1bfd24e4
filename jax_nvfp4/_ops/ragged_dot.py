"""Products with a stack of NVFP4 experts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _dispatch, _kernels, _linear, _primitives, _products
from jax_nvfp4._backends.extension import Gpu
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._groups import for_each_group
from jax_nvfp4._kernels import Weight
from jax_nvfp4._operation import Operands, Results, Shape
from jax_nvfp4._ops.matmul import check_weight


@_primitives.define("nvfp4_ragged_dot")
@dataclasses.dataclass(frozen=True)
class RaggedDot(_linear.Linear):
    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        x, y = ("mn", "mk") if self.transposed else ("mk", "mn")
        return {"codes": "gnk", "block_scales": "gnk", "scale_bits": "gn", "x": x, "group_sizes": "g"}, (y,)

    def result_types(self, shapes: Mapping[str, Shape]) -> Sequence[tuple[Shape, Any]]:
        return [((shapes["x"][0], self.columns(shapes["codes"])), self.dtype)]

    def product(self, x: Any, codes: Any) -> _dispatch.Product:
        groups, n, half_k = codes.shape
        precision = self.precision if x.dtype == np.float32 else None
        return _dispatch.Product(
            x.shape[0], n, 2 * half_k, np.dtype(x.dtype), self.dtype, groups, False, precision
        )

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, w, sizes = operands["x"], _linear.weight_in(operands), operands["group_sizes"]
        product = self.product(x, w.codes)
        plan = _dispatch.plan_product(product, gpu, self.implementation)
        if plan.tiling and not self.transposed:
            return [
                _kernels.tensor_core_ragged_dot(plan.implementation, plan.tiling, x, w, sizes, self.dtype)
            ]

        def one_expert(rows: jax.Array, expert: Weight) -> jax.Array:
            if self.transposed:
                on_kernels = plan.implementation != "xla"
                return _products.transposed_matmul(rows, expert, self.dtype, product.precision, on_kernels)
            return _products.matmul(plan, dataclasses.replace(product, m=rows.shape[0]), rows, expert, None)

        return [for_each_group(one_expert, x, w, sizes, self.columns(w.codes.shape), self.dtype)]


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
        implementation: "xla", "mma", "wgmma" or "dequantize", to force one. See `explain`.

    Returns:
        `[M, N]`, with zeros in the rows after the last group.
    """
    operation, operands, product = prepare(x, w, preferred_element_type, implementation)
    if implementation is not None:
        _dispatch.check_forced(implementation, _dispatch.shape_obstacle(implementation, product))
    return _linear.apply(operation, operands | {"group_sizes": _int32_sizes(group_sizes, w.shape[0])})


def prepare(
    x: Any, w: Any, preferred: Any, implementation: str | None
) -> tuple[RaggedDot, Operands, _dispatch.Product]:
    """Checks the arguments of `ragged_dot` but the sizes, and describes the call."""
    validation.check_option("implementation", implementation, (None, *_dispatch.RAGGED_DOTS))
    check_weight(w, 3, "[G, K, N]")
    x, (groups, k, n) = validation.float_array("x", x), w.shape
    if x.ndim != 2 or x.shape[1] != k:
        raise ValueError(f"x must have shape [M, {k}] to meet experts of shape {w.shape}, got {x.shape}.")
    validation.check_dimensions(M=x.shape[0], N=n, K=k, G=groups)
    operation = RaggedDot(validation.result_dtype(x, preferred), implementation, _linear.default_precision())
    return operation, _linear.leaves(w) | {"x": x}, operation.product(x, w.codes)


def _int32_sizes(group_sizes: Any, groups: int) -> Any:
    sizes = validation.as_array("group_sizes", group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, got {sizes.dtype}.")
    if sizes.shape != (groups,):
        raise ValueError(f"group_sizes must have shape ({groups},), one for each expert, got {sizes.shape}.")
    if not np.can_cast(sizes.dtype, np.int32):
        sizes = sizes.clip(0, validation.MAX_DIMENSION)
    return sizes.astype(np.int32)
