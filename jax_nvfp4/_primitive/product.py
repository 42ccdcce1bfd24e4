"""What `matmul` and `ragged_dot` share: both are linear in `x`, and their gradients dequantize."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Codec, Gpu
from jax_nvfp4._format.array import NVFP4Array, without_swizzle
from jax_nvfp4._format.epilogue import apply_epilogue, epilogue_gradient, epilogue_in
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.operation import (
    Operands,
    Operation,
    Results,
    Signature,
    max_k_shards,
    same_variance,
)


@dataclasses.dataclass(frozen=True)
class ProductOperation(Operation):
    """The operand `x` times the NVFP4Array `w` `[..., K, N]`, or with `transposed`, times its transpose."""

    dtype: np.dtype  # Of the result.
    implementation: str | None
    precision: str | None
    transposed: bool = False

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        *_, k, n = operands["w"].shape
        return {"n": n, "k": max_k_shards(k)}

    def columns(self, w: NVFP4Array) -> int:
        """The size of the result's last axis."""
        return w.shape[-2 if self.transposed else -1]

    def precision_for(self, x: Any) -> str | None:
        """XLA's precision, where it applies: to a dense float32 `x`."""
        return self.precision if not isinstance(x, NVFP4Array) and x.dtype == np.float32 else None

    def gradient_codec(self, gpu: Gpu | None, operands: Operands) -> Codec:
        """What expands the weight for the transposed product."""
        forced = self.implementation and table.BACKENDS[self.implementation].codec.name
        return table.codec_for(
            gpu, forced, empty=any(0 in array.shape for array in jax.tree.leaves(operands))
        )

    def transpose(self, dtype: np.dtype) -> ProductOperation:
        """The operation that takes this one's cotangent to that of `x`, which has this dtype.

        A forced kernel may not fit the products that follow from it. What runs on any device stays forced.
        """
        stays_forced = self.implementation is not None and table.BACKENDS[self.implementation].handler is None
        return type(self)(
            dtype, self.implementation if stays_forced else None, self.precision, not self.transposed
        )

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        """Sums in float32 across devices too, before the epilogue, so that the result is rounded once."""
        return self.unfused(
            signature, operands, lambda product, arrays: lax.psum(product.bind(arrays), mesh_axes)
        )

    def unfused(self, signature: Signature, operands: Operands, compute: Callable[..., Results]) -> Results:
        epilogue = epilogue_in(operands)
        factors = {name: operand for name, operand in operands.items() if name not in epilogue}
        in_float32 = dataclasses.replace(self, dtype=np.dtype(np.float32))
        product = dataclasses.replace(signature.with_operands(factors), operation=in_float32)
        (accumulators,) = compute(product, jax.tree.leaves(factors))
        batch = signature.batch_shape([array.shape for array in jax.tree.leaves(operands)])
        accumulators = jnp.broadcast_to(accumulators, (*batch, *accumulators.shape[len(batch) :]))
        epilogue = {name: signature.broadcastable(signature.leaf_of(name), a) for name, a in epilogue.items()}
        return [apply_epilogue(epilogue, accumulators, self.dtype)]


def default_precision() -> str | None:
    """What `jax.default_matmul_precision` asks of float32 products here."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnums=0)
def apply_product(operation: ProductOperation, operands: Operands) -> jax.Array:
    """The operation's result. Gradients reach a dense `x` and the epilogue's operands."""
    # Inside shard_map, the transpose of this step sums gradients over the axes that an operand lacked.
    operands = same_variance(operands)
    differentiable = {*epilogue_in(operands), *([] if isinstance(operands["x"], NVFP4Array) else ["x"])}
    types = tuple((name, jax.typeof(a) if name in differentiable else None) for name, a in operands.items())
    return _differentiable(operation, types, operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(operation: ProductOperation, types: Any, operands: Operands) -> jax.Array:
    """`types` pairs each operand's name with its type if it gets a gradient, or else with None."""
    return sharding.apply(operation, operands)[0]


def _forward(operation: ProductOperation, types: Any, operands: Operands) -> tuple[jax.Array, Operands]:
    saved = {"w": without_swizzle(operands["w"])}
    if "group_sizes" in operands:
        saved["group_sizes"] = operands["group_sizes"]
    return _differentiable(operation, types, operands), saved


def _backward(operation: ProductOperation, types: Any, saved: Operands, cotangent: jax.Array) -> Any:
    def gradient(name: str, aval: Any) -> jax.Array:
        if name == "x":
            array = apply_product(operation.transpose(aval.dtype), saved | {"x": cotangent})
        else:
            array = epilogue_gradient(name, cotangent)
        explicit = jax.typeof(array).sharding.mesh.explicit_axes and not aval.sharding.mesh.empty
        return (jax.sharding.reshard(array, aval.sharding) if explicit else array).astype(aval.dtype)

    return ({name: None if aval is None else gradient(name, aval) for name, aval in types},)


_differentiable.defvjp(_forward, _backward)
