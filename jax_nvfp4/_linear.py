"""What `matmul` and `ragged_dot` share: both are linear in `x`, and their gradients dequantize."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4 import _sharding
from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._kernels import Weight
from jax_nvfp4._operation import Call, Operands, Operation, Results, Shape, same_variance
from jax_nvfp4._products import finish

# All that the backward pass keeps.
_SAVED = (*Weight._fields, "group_sizes")


@dataclasses.dataclass(frozen=True)
class Linear(Operation):
    """`x` times a packed weight, or with `transposed`, times its transpose."""

    dtype: np.dtype  # Of the result.
    implementation: str | None
    precision: str | None
    transposed: bool = False

    def pieces(self, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        *_, n, half_k = shapes["codes"]
        return {"n": n, "k": block_pieces(2 * half_k)}

    def columns(self, codes_shape: Shape) -> int:
        return 2 * codes_shape[-1] if self.transposed else codes_shape[-2]

    def transpose(self, dtype: np.dtype) -> Linear:
        """The operation that takes this one's cotangent to that of `x`, which has this dtype."""
        implementation = "xla" if self.implementation == "xla" else None
        return type(self)(dtype, implementation, self.precision, not self.transposed)

    def reduce(self, call: Call, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        """Sums in float32 across devices too, so that the result is still rounded once."""
        partial = dataclasses.replace(call, operation=dataclasses.replace(self, dtype=np.dtype(np.float32)))
        if any(owners == ("bias",) for owners in call.leading):  # No other operand would keep that axis.
            terms = partial.bind(operands | {"bias": jnp.zeros_like(operands["bias"])})
        else:
            terms = partial.bind({name: operand for name, operand in operands.items() if name != "bias"})
        bias = call.aligned("bias", operands["bias"]) if "bias" in operands else None
        return [finish(lax.psum(terms[0], mesh_axes), bias, self.dtype)]


def block_pieces(k: Any) -> int:
    """Into how many equal pieces K can be split without cutting a block."""
    return k // BLOCK_SIZE if isinstance(k, int) and k % BLOCK_SIZE == 0 else 1


def leaves(w: NVFP4Array, prefix: str = "") -> Operands:
    return {prefix + name: getattr(w, name) for name in Weight._fields}


def weight_in(operands: Operands, prefix: str = "") -> Weight:
    return Weight(*(operands[prefix + name] for name in Weight._fields))


def default_precision() -> str | None:
    """What `jax.default_matmul_precision` asks of float32 products here."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def apply(operation: Linear, operands: Operands) -> jax.Array:
    """The operation's result. Gradients reach the operands `x` and `bias`."""
    # Inside shard_map, the transpose of this step sums gradients over the axes that an operand lacked.
    operands = same_variance(operands)
    types = tuple(jax.typeof(operands[name]) if name in operands else None for name in ("x", "bias"))
    return _differentiable(operation, types, tuple(operands), operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(operation: Linear, types: Any, names: tuple[str, ...], operands: Operands) -> jax.Array:
    return _sharding.apply(Call.of(operation, operands), operands)[0]


def _forward(
    operation: Linear, types: Any, names: tuple[str, ...], operands: Operands
) -> tuple[jax.Array, Operands]:
    saved = {name: operand for name, operand in operands.items() if name in _SAVED}
    return _differentiable(operation, types, names, operands), saved


def _backward(
    operation: Linear, types: Any, names: tuple[str, ...], saved: Operands, cotangent: jax.Array
) -> Any:
    def like(aval: Any, array: jax.Array) -> jax.Array:
        explicit = jax.typeof(array).sharding.mesh.explicit_axes and not aval.sharding.mesh.empty
        return (jax.sharding.reshard(array, aval.sharding) if explicit else array).astype(aval.dtype)

    x, bias = types
    gradients: dict[str, Any] = dict.fromkeys(names)
    if x is not None:
        gradients["x"] = like(x, apply(operation.transpose(x.dtype), saved | {"x": cotangent}))
    if bias is not None:
        gradients["bias"] = like(bias, cotangent.sum(range(cotangent.ndim - 1), dtype=jnp.float32))
    return (gradients,)


_differentiable.defvjp(_forward, _backward)
