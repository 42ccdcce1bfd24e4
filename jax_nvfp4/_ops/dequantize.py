"""Expands NVFP4 arrays to dense ones."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4 import _dispatch, _kernels, _primitives, _sharding
from jax_nvfp4._backends.extension import Gpu
from jax_nvfp4._format import specification, validation
from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._linear import block_pieces, leaves
from jax_nvfp4._operation import Call, Operands, Operation, Results, Shape


def _matrix(axis: int) -> str:
    return "nk" if axis == -1 else "kn"


def _on_kernels(gpu: Gpu | None, implementation: str | None, array: jax.Array) -> bool:
    return _dispatch.uses_codec_kernels(gpu, implementation) and 0 not in array.shape


@_primitives.define("nvfp4_dequantize")
@dataclasses.dataclass(frozen=True)
class Dequantize(Operation):
    axis: int
    dtype: np.dtype

    rows = ("codes", "block_scales", "scale_bits")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"codes": "nk", "block_scales": "nk", "scale_bits": "n"}, (_matrix(self.axis),)

    def result_types(self, shapes: Mapping[str, Shape]) -> Sequence[tuple[Shape, Any]]:
        n, half_k = shapes["codes"]
        return [((n, 2 * half_k) if self.axis == -1 else (2 * half_k, n), self.dtype)]

    def pieces(self, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        return {"n": shapes["codes"][0], "k": block_pieces(2 * shapes["codes"][1])}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        w = _kernels.Weight(*(operands[name] for name in self.rows))
        if _on_kernels(gpu, None, w.codes):
            return [_kernels.dequantize(w, self.dtype, axis=self.axis)]
        return [specification.dequantize(*w, self.dtype).swapaxes(self.axis, -1)]


def dequantize(w: NVFP4Array, dtype: DTypeLike | None = None) -> jax.Array:
    """The dense array of `w.shape`, in `dtype` or else `w.dtype`."""
    check_array("w", w)
    operation = Dequantize(w.axis, validation.float_dtype("dtype", w.dtype if dtype is None else dtype))
    if w.ndim == 1:  # One row of a matrix.
        return _dequantize(
            dataclasses.replace(operation, axis=-1), jax.tree.map(lambda leaf: leaf[None], leaves(w))
        )[0]
    return _dequantize(operation, leaves(w))


@functools.partial(jax.jit, static_argnums=0)
def _dequantize(operation: Dequantize, operands: Operands) -> jax.Array:
    return _sharding.apply(Call.of(operation, operands), operands)[0]
