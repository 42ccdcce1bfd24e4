"""Makes a JAX primitive of an operation: abstract evaluation, batching, and lowering for each platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jax_nvfp4 import _dispatch, _sharding
from jax_nvfp4._operation import Call, Operation, Results, run

OperationType = TypeVar("OperationType", bound=type[Operation])


def _abstract_eval(*avals: Any, call: Call, partitioning: Any) -> list[Any]:
    # Updating an operand's type keeps its mesh and the manual axes that it varies over.
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    whole = like.sharding.update(spec=PartitionSpec())
    types = call.result_types([aval.shape for aval in avals])
    return [like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in types]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call, partitioning: Any
) -> tuple[Results, list[int]]:
    fronted = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    results = _sharding.apply(call.batched([axis is not None for axis in axes]), call.named(fronted))
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call, partitioning: Any, cuda: bool) -> Any:
    if partitioning is not None and getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
        function = functools.partial(_sharding.partitioned, call)
    else:
        compute = functools.partial(call.operation.compute, _dispatch.gpu_for(ctx) if cuda else None)
        function = functools.partial(run, compute, call)
    # From here on the arrays are plain ones, whatever mesh they are shards of.
    avals: Any = ctx.avals_in
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
    return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *values)


def define(name: str) -> Callable[[OperationType], OperationType]:
    """A class decorator that gives an operation its primitive."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames=("call", "partitioning"))

    def evaluate(*arrays: jax.Array, **parameters: Any) -> Results:
        with jax.disable_jit(False):
            return compiled(*arrays, **parameters)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, functools.partial(_lower, cuda=False))
    mlir.register_lowering(primitive, functools.partial(_lower, cuda=True), platform="cuda")

    def attach(operation: OperationType) -> OperationType:
        operation.primitive = primitive
        return operation

    return attach
