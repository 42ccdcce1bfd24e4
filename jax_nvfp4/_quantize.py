"""Into and out of NVFP4."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _dispatch, _kernels, _primitives, _reference, _sharding, _validation
from jax_nvfp4._array import NVFP4Array, block_count, check_array, scale_per_row, without_swizzle
from jax_nvfp4._extension import Gpu
from jax_nvfp4._linear import block_pieces, leaves
from jax_nvfp4._matmul import prepack
from jax_nvfp4._operation import Call, Operands, Operation, Results, Shape


def _matrix(axis: int) -> str:
    return "nk" if axis == -1 else "kn"


def _on_kernels(gpu: Gpu | None, implementation: str | None, array: jax.Array) -> bool:
    return _dispatch.uses_codec_kernels(gpu, implementation) and 0 not in array.shape


@_primitives.define("nvfp4_quantize")
@dataclasses.dataclass(frozen=True)
class Quantize(Operation):
    """Codes and block scales of `a` under `scale`. `flags_rows` adds `scale`, NaN in non-finite rows."""

    axis: int
    method: str
    implementation: str | None
    flags_rows: bool

    rows = ("a", "scale")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"a": _matrix(self.axis), "scale": "n"}, ("nk", "nk", "n")[: 2 + self.flags_rows]

    def result_types(self, shapes: Mapping[str, Shape]) -> Sequence[tuple[Shape, Any]]:
        (n,), k = shapes["scale"], shapes["a"][self.axis]
        return [((n, k // 2), np.uint8), ((n, block_count(k)), np.uint8), ((n,), np.float32)][
            : 2 + self.flags_rows
        ]

    def pieces(self, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        return {"n": shapes["scale"][0], "k": block_pieces(shapes["a"][self.axis])}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        a, scale = operands["a"], operands["scale"]
        if _on_kernels(gpu, self.implementation, a):
            results = _kernels.quantize(a, scale, axis=self.axis, method=self.method)
        else:
            results = _reference.quantize(a.swapaxes(self.axis, -1), scale, self.method)
        return results[: 2 + self.flags_rows]

    def reduce(self, call: Call, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        codes, block_scales, scale = call.bind(operands)
        return codes, block_scales, _reference.largest_magnitude(scale, (), mesh_axes)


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
        return [_reference.dequantize(*w, self.dtype).swapaxes(self.axis, -1)]


def quantize(
    a: ArrayLike,
    *,
    axis: int = -2,
    method: str = "mse",
    scale: ArrayLike | None = None,
    per_row: bool = False,
    implementation: str | None = None,
) -> NVFP4Array:
    """A matrix, or a stack of matrices, in NVFP4.

    Args:
        a: `[..., K, N]`, as Flax keeps a kernel, or `[..., N, K]` with `axis=-1`. K is even.
        axis: The axis that blocks of 16 run along: one of the last two.
        method: "mse" searches for each block's scale. "absmax" gives the bytes that ModelOpt does.
        scale: The second-level scale to use: a scalar, `[...]` or `[..., N]`. By default each matrix
            gets its own.
        per_row: Whether each of the N rows gets its own second-level scale.
        implementation: "xla" or "cuda", to force one. Both give the same bytes.
    """
    _validation.check_option("method", method, _reference.METHODS)
    _validation.check_option("implementation", implementation, (None, *_dispatch.CODECS))
    a = _validation.float_array("a", a)
    if a.ndim < 2:
        raise ValueError(f"a must be a matrix or a stack of matrices, got shape {a.shape}.")
    if axis not in (-2, -1, a.ndim - 2, a.ndim - 1):
        raise ValueError(f"axis must be one of the last two axes of shape {a.shape}, got {axis!r}.")
    axis = int(axis) - a.ndim if axis >= 0 else int(axis)
    if a.shape[axis] % 2:
        raise ValueError(
            f"K must be even, since a byte holds two codes, but axis {axis} of {a.shape} has {a.shape[axis]}."
        )
    _validation.check_dimensions(N=a.shape[-3 - axis], K=a.shape[axis])
    if scale is not None:
        if per_row:
            raise ValueError("Pass scale or per_row, not both: per_row derives the scales.")
        scale = _validation.as_array("scale", scale)
        _validation.check_given_scale("scale", scale)
    return _quantize(Quantize(axis, method, implementation, scale is not None), bool(per_row), a, scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _quantize(operation: Quantize, per_row: bool, a: jax.Array, scale: Any) -> NVFP4Array:
    a, scale = lax.stop_gradient((a, scale))
    largest = _reference.largest_magnitude(a, operation.axis)
    if scale is not None:
        scale = _reference.usable_scale(scale_per_row(scale, largest.shape))
    else:
        overall = largest if per_row else _reference.largest_magnitude(largest, -1)[..., None]
        scale = _reference.second_level_scale(overall, operation.method)
    # Under a mesh, this puts the scales where the rows are. Its values are never computed.
    scale = jnp.where(jnp.ones_like(largest, bool), scale, jnp.zeros_like(largest))

    operands = {"a": a, "scale": scale}
    codes, block_scales, *flagged = _sharding.apply(Call.of(operation, operands), operands)
    bits = lax.bitcast_convert_type(flagged[0] if flagged else scale, jnp.uint32)
    return NVFP4Array(codes, block_scales, bits, axis=operation.axis, dtype=a.dtype)


def dequantize(w: NVFP4Array, dtype: DTypeLike | None = None) -> jax.Array:
    """The dense array of `w.shape`, in `dtype` or else `w.dtype`."""
    check_array("w", w)
    operation = Dequantize(w.axis, _validation.float_dtype("dtype", w.dtype if dtype is None else dtype))
    if w.ndim == 1:  # One row of a matrix.
        return _dequantize(
            dataclasses.replace(operation, axis=-1), jax.tree.map(lambda leaf: leaf[None], leaves(w))
        )[0]
    return _dequantize(operation, leaves(w))


@functools.partial(jax.jit, static_argnums=0)
def _dequantize(operation: Dequantize, operands: Operands) -> jax.Array:
    return _sharding.apply(Call.of(operation, operands), operands)[0]


def fake_quantize(a: ArrayLike, **options: Any) -> jax.Array:
    """`dequantize(quantize(a, **options))` with the identity's gradient, for quantization-aware training."""
    a = _validation.float_array("a", a)
    return _straight_through(a, dequantize(quantize(a, **options)))


@jax.custom_jvp
def _straight_through(a: jax.Array, rounded: jax.Array) -> jax.Array:
    sharding = jax.typeof(a).sharding
    return jax.sharding.reshard(rounded, sharding) if sharding.mesh.explicit_axes else rounded


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))


def concatenate(ws: Sequence[NVFP4Array]) -> NVFP4Array:
    """Joins weights along N, such as q, k and v, so that one call multiplies by all. Each keeps its scale."""
    ws = list(ws)
    if not ws:
        raise ValueError("concatenate needs at least one array.")
    for i, w in enumerate(ws):
        check_array(f"ws[{i}]", w)
    if (
        ws[0].ndim < 2
        or len({(w.axis, w.dtype, w.codes.shape[:-2], w.codes.shape[-1], w.ndim) for w in ws}) > 1
    ):
        raise ValueError(f"The arrays must be matrices that agree in everything but N, got {ws}.")
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts, ws[0].ndim - 2), *map(without_swizzle, ws))
    return prepack(joined) if all(w.swizzled_scales is not None for w in ws) else joined
