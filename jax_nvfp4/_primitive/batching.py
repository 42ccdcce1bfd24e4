"""Reduces an operation with batch axes to its core computation on one device.

| A batch axis that is on      | becomes                                       |
| ---------------------------- | --------------------------------------------- |
| the operation's `rows` alone | more rows                                     |
| else, any fused form         | plain JAX around plain products               |
| the weight                   | a stack of weights, for `compute_stack`       |
| else, the epilogue           | an epilogue in plain JAX, after the product   |
| anything else                | a loop, since the weight must not be copied   |
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive.operation import Leaf, Results, Signature


def compute_batched(gpu: Gpu | None, signature: Signature, *arrays: jax.Array) -> Results:
    operation, leaves = signature.operation, signature.leaves
    not_rows = {axis for leaf in leaves if leaf.operand not in operation.rows for axis in leaf.batch_axes}
    stack_axes = sorted(not_rows & set(leaves[signature.weights[0]].batch_axes))
    if not_rows and operation.unbatchable(signature, not_rows, set(stack_axes)):
        return operation.unfused(signature, signature.tree.unflatten(arrays))
    if looped := not_rows - set(stack_axes):
        return _loop(gpu, signature, arrays, min(looped))

    batch = signature.batch_shape([array.shape for array in arrays])
    row_axes = [axis for axis in range(signature.batch_rank) if axis not in not_rows]
    stacked = {leaf.operand for leaf in leaves if not_rows & set(leaf.batch_axes)}

    def fold(leaf: Leaf, array: jax.Array) -> jax.Array:
        """The array as `[stack, rows, *core]`, without those of the two that its operand does not take."""
        has_rows = leaf.operand in operation.rows and bool(
            leaf.batch_axes or leaf.operand not in operation.shared_rows
        )
        groups = [stack_axes] * (leaf.operand in stacked) + [row_axes] * has_rows
        order, core = [axis for group in groups for axis in group], array.shape[len(leaf.batch_axes) :]
        own = [leaf.batch_axes.index(axis) for axis in order if axis in leaf.batch_axes]
        array = array.transpose(*own, *range(len(own), array.ndim))
        array = jnp.expand_dims(array, [i for i, axis in enumerate(order) if axis not in leaf.batch_axes])
        array = jnp.broadcast_to(array, (*(batch[axis] for axis in order), *core))
        return array.reshape((*(math.prod(batch[axis] for axis in group) for group in groups), *core))

    operands = signature.tree.unflatten(list(map(fold, leaves, arrays)))
    if stack_axes:
        shared = {name: operands.pop(name) for name in set(operands) - stacked}
        results = operation.compute_stack(gpu, operands, shared)
    else:
        results = operation.compute(gpu, operands)

    order, folded = [*stack_axes, *row_axes], bool(stack_axes) + bool(operation.rows)
    unfolded = [
        result.reshape((*(batch[axis] for axis in order), *result.shape[folded:])) for result in results
    ]
    return [jnp.moveaxis(result, range(len(order)), order) for result in unfolded]


def _loop(gpu: Gpu | None, signature: Signature, arrays: Sequence[jax.Array], axis: int) -> Results:
    def without_axis(leaf: Leaf) -> Leaf:
        return dataclasses.replace(
            leaf, batch_axes=tuple(a - (a > axis) for a in leaf.batch_axes if a != axis)
        )

    inner = dataclasses.replace(
        signature, leaves=tuple(map(without_axis, signature.leaves)), batch_rank=signature.batch_rank - 1
    )
    mapped = {
        i: jnp.moveaxis(arrays[i], leaf.batch_axes.index(axis), 0)
        for i, leaf in enumerate(signature.leaves)
        if axis in leaf.batch_axes
    }
    results = lax.map(
        lambda one: compute_batched(gpu, inner, *(dict(enumerate(arrays)) | one).values()), mapped
    )
    return [jnp.moveaxis(result, 0, axis) for result in results]
