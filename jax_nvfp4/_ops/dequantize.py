"""Expands NVFP4 arrays to dense ones."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._format import validation
from jax_nvfp4._format.array import NVFP4Array, check_array, without_swizzle
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape, max_k_shards


@define("nvfp4_dequantize")
@dataclasses.dataclass(frozen=True)
class Dequantize(Operation):
    axis: int  # That of the operand `w`.
    dtype: np.dtype

    rows = ("w",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"w": "nk"}, ("nk" if self.axis == -1 else "kn",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [(operands["w"].shape, self.dtype)]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        shape = operands["w"].shape
        return {"n": shape[-3 - self.axis], "k": max_k_shards(shape[self.axis])}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        w = operands["w"]
        return [table.codec_for(gpu, None, empty=0 in w.shape).dequantize(w, self.dtype)]


def dequantize(w: NVFP4Array, dtype: DTypeLike | None = None) -> jax.Array:
    """The dense array of `w.shape`, in `dtype` or else `w.dtype`."""
    check_array("w", w)
    return _dequantize(
        without_swizzle(w), validation.float_dtype("dtype", w.dtype if dtype is None else dtype)
    )


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(w: NVFP4Array, dtype: np.dtype) -> jax.Array:
    if w.ndim == 1:  # One row of a matrix.
        return _dequantize(jax.tree.map(lambda leaf: leaf[None], dataclasses.replace(w, axis=-1)), dtype)[0]
    return sharding.apply(Dequantize(w.axis, dtype), {"w": w})[0]
