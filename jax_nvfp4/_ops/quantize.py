"""Quantizes dense matrices to NVFP4."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._format import specification, validation
from jax_nvfp4._format.array import NVFP4Array, block_count, scale_per_row
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape, Signature, max_k_shards


@define("nvfp4_quantize")
@dataclasses.dataclass(frozen=True)
class Quantize(Operation):
    """Codes and block scales of `a` under `scale`. `flags_rows` adds `scale`, NaN in non-finite rows."""

    axis: int
    method: str
    implementation: str | None
    flags_rows: bool

    rows = ("a", "scale")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        results = ("nk", "nk", "n")[: 2 + self.flags_rows]
        return {"a": "nk" if self.axis == -1 else "kn", "scale": "n"}, results

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        (n,), k = operands["scale"].shape, operands["a"].shape[self.axis]
        types = [((n, k // 2), np.uint8), ((n, block_count(k)), np.uint8), ((n,), np.float32)]
        return types[: 2 + self.flags_rows]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        return {"n": operands["scale"].shape[0], "k": max_k_shards(operands["a"].shape[self.axis])}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        codec = table.codec_for(gpu, self.implementation, empty=0 in operands["a"].shape)
        return codec.quantize(operands["a"], operands["scale"], self.axis, self.method)[: 2 + self.flags_rows]

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        codes, block_scales, scale = signature.bind(jax.tree.leaves(operands))
        return codes, block_scales, specification.largest_magnitude(scale, (), mesh_axes)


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
    validation.check_option("method", method, specification.METHODS)
    validation.check_option("implementation", implementation, (None, *reversed(table.CODECS)))
    validation.check_option("per_row", per_row, (False, True))
    a = validation.float_array("a", a)
    if a.ndim < 2:
        raise ValueError(f"a must be a matrix or a stack of matrices, got shape {a.shape}.")
    if axis not in (-2, -1, a.ndim - 2, a.ndim - 1):
        raise ValueError(f"axis must be one of the last two axes of shape {a.shape}, got {axis!r}.")
    axis = int(axis) - a.ndim if axis >= 0 else int(axis)
    if a.shape[axis] % 2:
        raise ValueError(
            f"K must be even, since a byte holds two codes, but axis {axis} of {a.shape} has {a.shape[axis]}."
        )
    validation.check_dimensions(N=a.shape[-3 - axis], K=a.shape[axis])
    if scale is not None:
        if per_row:
            raise ValueError("Pass scale or per_row, not both: per_row derives the scales.")
        scale = validation.as_array("scale", scale)
        validation.check_given_scale("scale", scale)
        scale = validation.on_device(scale)
    return _quantize(Quantize(axis, method, implementation, scale is not None), bool(per_row), a, scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _quantize(operation: Quantize, per_row: bool, a: jax.Array, scale: Any) -> NVFP4Array:
    a, scale = lax.stop_gradient((a, scale))
    largest = specification.largest_magnitude(a, operation.axis)
    if scale is not None:
        scale = specification.usable_scale(scale_per_row(scale, largest.shape))
    else:
        overall = largest if per_row else specification.largest_magnitude(largest, -1)[..., None]
        scale = specification.second_level_scale(overall, operation.method)
    # Under a mesh, this puts the scales where the rows are. Its values are never computed.
    scale = jnp.where(jnp.ones_like(largest, bool), scale, jnp.zeros_like(largest))

    codes, block_scales, *flagged = sharding.apply(operation, {"a": a, "scale": scale})
    bits = lax.bitcast_convert_type(flagged[0] if flagged else scale, jnp.uint32)
    return NVFP4Array(codes, block_scales, bits, axis=operation.axis, dtype=a.dtype)
