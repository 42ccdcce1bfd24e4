"""The norm before a mixture of experts, and its router's logits, as one operation."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._ops.route import has_routing_kernels
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape, same_variance
from jax_nvfp4._primitive.product import default_precision

# The kernel reads the weight from L2 once for each token. Beyond this many products, a GEMM is faster.
_MAX_PRODUCTS = 2**23
_MAX_TOKENS, _STEP_K = 65535, 8  # From ffi/kernels/routing_sm80/routing.h.


@define("nvfp4_router")
@dataclasses.dataclass(frozen=True)
class RouterLogits(Operation):
    """The norm's gain is `scale * multiplier + offset`."""

    dtype: np.dtype  # Of `x`.
    epsilon: float
    multiplier: float
    offset: float
    precision: str | None = dataclasses.field(default_factory=default_precision)

    rows = ("x",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"weight": "gk", "x": "k", "scale": "k"}, ("k", "g")

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        experts, k = operands["weight"].shape
        return [((k,), self.dtype), ((experts,), np.float32)]

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, scale, weight = operands["x"], operands["scale"], operands["weight"]
        (tokens, k), experts = x.shape, weight.shape[0]
        is_16_bit = x.dtype == scale.dtype == weight.dtype and x.dtype.itemsize == 2
        if not (has_routing_kernels(gpu) and is_16_bit and k % _STEP_K == 0):
            return self.specification(operands)
        if not 0 < tokens <= min(_MAX_TOKENS, _MAX_PRODUCTS // weight.size):
            return self.specification(operands)
        types = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((tokens, experts), np.float32)
        factors = {name: np.float32(getattr(self, name)) for name in ("epsilon", "multiplier", "offset")}
        return jax.ffi.ffi_call("nvfp4_router", types)(x, scale, weight, **factors)

    def specification(self, operands: Operands) -> tuple[jax.Array, jax.Array]:
        gain = operands["scale"].astype(jnp.float32) * self.multiplier
        normalized = RMSNorm(gain, self.epsilon, self.offset)(operands["x"])
        weight, precision = operands["weight"].T, self.precision or "default"
        return normalized, jnp.dot(
            normalized, weight, precision=precision, preferred_element_type=jnp.float32
        )


def router_logits(
    x: jax.Array, norm: RMSNorm, weight: jax.Array, multiplier: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """Returns `x [T, K]` after `norm`, and float32 `[T, G]`: that times a router's `weight [G, K]`."""
    operation = RouterLogits(np.dtype(x.dtype), norm.epsilon, multiplier, norm.offset)
    return _compiled(operation, same_variance({"weight": weight, "x": x, "scale": norm.gain}))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(operation: RouterLogits, operands: Operands) -> tuple[jax.Array, ...]:
    return tuple(sharding.apply(operation, operands))


@_differentiable.defjvp
def _derivative(operation: RouterLogits, primals: Any, tangents: Any) -> Any:
    return jax.jvp(operation.specification, primals, tangents)


_compiled = jax.jit(_differentiable, static_argnums=0)
