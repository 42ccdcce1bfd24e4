"""Makes a JAX primitive of an operation: abstract evaluation, batching, and lowering for each platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jax_nvfp4._primitive import devices, sharding
from jax_nvfp4._primitive.batching import compute_batched
from jax_nvfp4._primitive.operation import Operation, Results, Signature

OperationType = TypeVar("OperationType", bound=type[Operation])


def _abstract_eval(*avals: Any, signature: Signature, partitioning: Any) -> list[Any]:
    # Updating an operand's type keeps its mesh and the manual axes that it varies over.
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    whole = like.sharding.update(spec=PartitionSpec())
    types = signature.result_types([aval.shape for aval in avals])
    return [like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in types]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, signature: Signature, partitioning: Any
) -> tuple[Results, list[int]]:
    fronted = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    results = sharding.bind_sharded(signature.batched([axis is not None for axis in axes]), fronted)
    return results, [0] * len(results)


def _is_partitioned(axis_context: Any) -> bool:
    """Whether XLA's partitioner will split this part of the program over several devices."""
    return not isinstance(axis_context, mlir.SPMDAxisContext) and axis_context.num_devices > 1


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, signature: Signature, partitioning: Any, platform: str | None
) -> Any:
    if partitioning is not None and _is_partitioned(ctx.module_context.axis_context):
        function = functools.partial(sharding.partitioned, signature)
    else:
        function = functools.partial(
            compute_batched, devices.device_for(platform, ctx.module_context), signature
        )
    # From here on the arrays are plain ones, whatever mesh they are shards of.
    avals: Any = ctx.avals_in
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
    return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *values)


def define(name: str) -> Callable[[OperationType], OperationType]:
    """A class decorator that gives an operation its primitive."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames=("signature", "partitioning"))

    def evaluate(*arrays: jax.Array, **parameters: Any) -> Results:
        with jax.disable_jit(False):
            return compiled(*arrays, **parameters)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform=platform), platform=platform)

    def attach(operation: OperationType) -> OperationType:
        operation.primitive = primitive
        return operation

    return attach
