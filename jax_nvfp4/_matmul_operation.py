"""The primitive of `matmul`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import _dispatch, _kernels, _primitives, _products, _sm120
from jax_nvfp4._backends.extension import Gpu
from jax_nvfp4._format import specification
from jax_nvfp4._kernels import Weight
from jax_nvfp4._linear import Linear, weight_in
from jax_nvfp4._operation import Call, Operands, Results, Shape

_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


@_primitives.define("nvfp4_matmul")
@dataclasses.dataclass(frozen=True)
class Matmul(Linear):
    """`x` is dense, or packed as the operands `x_codes`, `x_block_scales` and `x_scale_bits`."""

    quantize_x: bool = False
    swizzled_for: tuple[int, int] | None = None  # If there is an operand `swizzled`.

    rows = ("x", "x_codes", "x_block_scales", "x_scale_bits", "input_scale")
    shared_rows = ("input_scale",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        whole_tiles = (
            self.swizzled_for is not None
            and _sm120.swizzled_shape(*self.swizzled_for)[0] == self.swizzled_for[0]
        )
        operands = {"codes": "nk", "block_scales": "nk", "scale_bits": "n", "bias": "n", "input_scale": ""}
        operands |= {
            "x": "n" if self.transposed else "k",
            "x_codes": "k",
            "x_block_scales": "k",
            "x_scale_bits": "",
        }
        return operands | {"swizzled": "nc" if whole_tiles else "rc"}, ("k" if self.transposed else "n",)

    def result_types(self, shapes: Mapping[str, Shape]) -> Sequence[tuple[Shape, Any]]:
        return [((self.columns(shapes["codes"]),), self.dtype)]

    def product(self, m: Any, n: Any, k: Any, x_dtype: np.dtype | None) -> _dispatch.Product:
        """What the dispatcher needs to know. `x_dtype` is None for a packed `x`."""
        quantized = self.quantize_x or x_dtype is None
        precision = self.precision if x_dtype == _F32 and not quantized else None
        return _dispatch.Product(
            m, n, k, _BF16 if x_dtype is None else x_dtype, self.dtype, None, quantized, precision
        )

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        w, x, bias = weight_in(operands), operands.get("x"), operands.get("bias")
        on_kernels = _dispatch.uses_codec_kernels(gpu, "xla" if self.implementation == "xla" else None)
        on_kernels &= all(0 not in operand.shape for operand in operands.values())
        if x is not None and self.transposed:
            precision = self.precision if x.dtype == _F32 else None
            return [_products.transposed_matmul(x, w, self.dtype, precision, on_kernels)]

        m, (n, half_k) = operands["x_codes" if x is None else "x"].shape[0], w.codes.shape
        product = self.product(m, n, 2 * half_k, None if x is None else x.dtype)
        plan = _dispatch.plan_product(product, gpu, self.implementation)
        if x is not None and not self.quantize_x:
            return [_products.matmul(plan, product, x, w, bias)]

        scale = operands.get("input_scale")
        if plan.implementation == "sm120":
            swizzled = operands.get("swizzled")
            cached = swizzled if _sm120.is_prepacked(w.block_scales, swizzled, self.swizzled_for) else None
            rows = _sm120.operand(weight_in(operands, "x_")) if x is None else _sm120.quantize_rows(x, scale)
            return [_sm120.gemm(rows, _sm120.operand(w, cached), bias, self.dtype)]

        # Code x block scale is exact in bfloat16, so this is the product that SM120 computes.
        packed = weight_in(operands, "x_") if x is None else _quantize_rows(x, scale, on_kernels)
        exact = _products.expand(packed, _BF16, on_kernels=on_kernels, scaled=False)
        sums = _products.matmul(plan, dataclasses.replace(product, out_dtype=_F32), exact, w, None)
        return [_products.finish(sums * packed.scale[:, None], bias, self.dtype)]

    def reduce(self, call: Call, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        if self.quantize_x and "input_scale" not in operands:  # A row's scale depends on all of the row.
            largest = specification.largest_magnitude(operands["x"], -1, mesh_axes)
            operands = operands | {"input_scale": specification.second_level_scale(largest, "absmax")}
            leading = tuple((*owners, "input_scale") if "x" in owners else owners for owners in call.leading)
            call = dataclasses.replace(call, names=tuple(operands), leading=leading)
        return super().reduce(call, operands, mesh_axes)


def _quantize_rows(x: jax.Array, given: jax.Array | None, on_kernels: bool) -> Weight:
    if given is None:
        scale = specification.second_level_scale(specification.largest_magnitude(x, -1), "absmax")
    else:
        scale = jnp.broadcast_to(specification.usable_scale(given), x.shape[:1])
    if on_kernels:
        codes, block_scales, scale = (
            a[0] for a in _kernels.quantize(x[None], scale[None], axis=-1, method="absmax")
        )
    else:
        codes, block_scales, scale = specification.quantize(x, scale, "absmax")
    return Weight(codes, block_scales, scale.view(jnp.uint32))
