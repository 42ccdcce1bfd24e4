"""Products with an FP8 weight, and activations that are not quantized.

A weight is two arrays: `values`, the uint8 bytes `[..., N, K]` of finite E4M3 numbers, and `scale_bits`, the
uint32 bits of float32 scales `[..., N, ceil(K / tile_k)]`. A `tile_k` of 0 means one scale a row.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.groups import for_each_group
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import (
    Operands,
    Operation,
    Results,
    Shape,
    Signature,
    max_k_shards,
    same_variance,
)
from jax_nvfp4._primitive.product import default_precision

# The limits of ffi/handlers/w8a16.cc.
_STEP_K, _TILE_K, _MOST_GROUPS, _MOST_ROWS = 16, 128, 1024, 2**18
# Past this many rows, Hopper's kernel is faster than the one for every GPU.
_FEW_ROWS = 8
# Past this many, widening the whole weight for XLA's GEMM is.
_MANY_ROWS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FP8Array:
    """A weight `[..., N, K]`, as the module's docstring describes it."""

    values: jax.Array
    scale_bits: jax.Array
    tile_k: int = dataclasses.field(metadata={"static": True})

    def __getitem__(self, index: Any) -> "FP8Array":
        """Takes one matrix of a stack."""
        return FP8Array(self.values[index], self.scale_bits[index], self.tile_k)

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def scales(self) -> jax.Array:
        return lax.bitcast_convert_type(self.scale_bits, jnp.float32)

    def unscaled(self, dtype: Any) -> jax.Array:
        return lax.bitcast_convert_type(self.values, jnp.float8_e4m3fn).astype(dtype)

    def dense(self, dtype: Any) -> jax.Array:
        scales = self.scales.repeat(self.tile_k, -1)[..., : self.shape[-1]] if self.tile_k else self.scales
        return (self.unscaled(jnp.float32) * scales).astype(dtype)


def w8a16_matmul(x: jax.Array, w: FP8Array, residual: jax.Array | None = None) -> jax.Array:
    """`x [..., K]` times `w.T`, plus `residual`, summed in float32. Gradients reach `x` and `residual`."""
    operands = {"x": x} | ({} if residual is None else {"residual": residual})
    return _apply(W8A16(w.tile_k, np.dtype(x.dtype), default_precision(), grouped=False), w, operands)


def w8a16_ragged_dot(x: jax.Array, w: FP8Array, group_sizes: jax.Array) -> jax.Array:
    """As `ragged_dot`, for `x [M, K]` and a stack `[groups, N, K]`."""
    operation = W8A16(w.tile_k, np.dtype(x.dtype), default_precision(), grouped=True)
    return _apply(operation, w, {"x": x, "group_sizes": group_sizes.astype(jnp.int32)})


@define("nvfp4_w8a16")
@dataclasses.dataclass(frozen=True)
class W8A16(Operation):
    tile_k: int
    dtype: np.dtype
    precision: str | None
    grouped: bool

    @property
    def rows(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.grouped else ("x", "residual")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        g, m = ("g", "m") if self.grouped else ("", "")
        weight = {"values": f"{g}nk", "scale_bits": f"{g}n{'k' if self.tile_k else 'c'}"}
        return weight | {"x": f"{m}k", "residual": "n", "group_sizes": "g"}, (f"{m}n",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [((*operands["x"].shape[:-1], operands["values"].shape[-2]), self.dtype)]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        n, k = operands["values"].shape[-2:]
        if not self.tile_k:
            return {"n": n, "k": max_k_shards(k)}
        return {"n": n, "k": 1 if k % self.tile_k else k // self.tile_k}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, w = operands["x"], FP8Array(operands["values"], operands["scale_bits"], self.tile_k)
        optional = {name: operands.get(name) for name in ("residual", "group_sizes")}
        if kernel := self._kernel(gpu, x, w):
            result = jax.ShapeDtypeStruct((len(x), w.shape[-2]), self.dtype)
            return [extension.custom_call(kernel, result, (x, w.values, w.scale_bits), optional)]
        y = self.each_matrix(self._forward, x, w, optional["group_sizes"], w.shape[-2])
        return [_plus(y, optional["residual"]).astype(self.dtype)]

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        residual = operands.get("residual")
        if residual is not None:  # It is added once, and not on each device.
            operands = operands | {"residual": jnp.zeros_like(residual)}
            [present] = (leaf.batch_axes for leaf in signature.leaves if leaf.operand == "residual")
            residual = jnp.expand_dims(residual, [i for i in range(signature.batch_rank) if i not in present])
        [part] = signature.bind(jax.tree.leaves(operands))
        return [_plus(lax.psum(part.astype(jnp.float32), mesh_axes), residual).astype(self.dtype)]

    def each_matrix(self, product: Any, x: jax.Array, w: FP8Array, group_sizes: Any, width: int) -> jax.Array:
        """Returns float32 `product(rows, matrix)`, for the one matrix or for each group's."""
        if not self.grouped:
            return product(x, w)
        return for_each_group(product, x, w, group_sizes, width, np.dtype(np.float32))  # type: ignore[arg-type]

    def _forward(self, x: jax.Array, w: FP8Array) -> jax.Array:
        x, w = lax.optimization_barrier((x, w))  # Or XLA may widen every layer's weight before a loop.
        if self.tile_k:
            return self._dot(x, w.dense(x.dtype), 1)
        return self._dot(x, w.unscaled(x.dtype), 1) * w.scales.T

    def backward(self, cotangent: jax.Array, w: FP8Array) -> jax.Array:
        cotangent, w = lax.optimization_barrier((cotangent, w))  # Or XLA may keep what `_forward` widened.
        return self._dot(cotangent, w.dense(cotangent.dtype), 0)

    def _dot(self, x: jax.Array, w: jax.Array, w_axis: int) -> jax.Array:
        precision = self.precision if x.dtype == np.float32 else None
        dimensions = ((x.ndim - 1,), (w_axis,)), ((), ())
        return lax.dot_general(x, w, dimensions, precision or "default", preferred_element_type=jnp.float32)

    def _kernel(self, gpu: Gpu | None, x: jax.Array, w: FP8Array) -> str | None:
        (m, k), groups = x.shape, len(w.values) if self.grouped else 0
        if gpu is None or not (
            gpu.architecture >= 80
            and x.dtype in (jnp.bfloat16, jnp.float16)
            and isinstance(m, int)
            and 0 < m <= _MOST_ROWS
            and k % _STEP_K == 0
            and self.tile_k in (0, _TILE_K)
            and groups <= _MOST_GROUPS
        ):
            return None
        on_hopper = gpu.capability == gpu.architecture == 90 and extension.has_handler("w8a16_wgmma")
        if on_hopper and w.shape[-2] % 4 == 0 and m > _FEW_ROWS * max(groups // 4, 1):
            return "w8a16_wgmma"
        return "w8a16" if self.grouped or m <= _MANY_ROWS else None


def _plus(y: jax.Array, residual: jax.Array | None) -> jax.Array:
    return y if residual is None else y + residual.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _apply(operation: W8A16, w: FP8Array, operands: Operands) -> jax.Array:
    return _differentiable(operation, *same_variance((w, operands)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(operation: W8A16, w: FP8Array, operands: Operands) -> jax.Array:
    return sharding.apply(operation, operands | {"values": w.values, "scale_bits": w.scale_bits})[0]


def _save_weight(operation: W8A16, w: FP8Array, operands: Operands) -> tuple[jax.Array, Any]:
    return _differentiable(operation, w, operands), (w, operands.get("group_sizes"), dict.fromkeys(operands))


def _gradients(operation: W8A16, saved: Any, cotangent: jax.Array) -> Any:
    w, group_sizes, names = saved
    of_x = operation.each_matrix(operation.backward, cotangent, w, group_sizes, w.shape[-1])
    gradients = {"x": of_x.astype(operation.dtype), "residual": cotangent}
    return None, {name: gradients.get(name) for name in names}


_differentiable.defvjp(_save_weight, _gradients)
