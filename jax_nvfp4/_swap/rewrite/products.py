"""`dot_general` and `ragged_dot_general` with a view as one operand."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.reshaping import rearrange, resharded
from jax_nvfp4._swap.rewrite.factors import Axis, NeedsDenseError, size_of, sizes_of
from jax_nvfp4._swap.rewrite.view import View
from jax_nvfp4._swap.walker import Equation

PRODUCTS = ("dot_general", "ragged_dot_general")


@dataclasses.dataclass(frozen=True)
class Roles:
    """The roles of one operand's axes in a product. The groups of `ragged_dot` count as batch axes."""

    contracting: tuple[int, ...]
    batch: tuple[int, ...]
    free: tuple[int, ...]

    @classmethod
    def of(cls, eqn: Equation, side: int) -> "Roles":
        ragged = eqn.params.get("ragged_dot_dimension_numbers")
        numbers = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
        contracting, batch = (tuple(axes[side]) for axes in numbers)
        if ragged and side == 1:
            batch += tuple(ragged.rhs_group_dimensions)
        free = tuple(i for i in range(eqn.invars[side].aval.ndim) if i not in contracting + batch)
        return cls(contracting, batch, free)


def factors_of(view: View, axes: Sequence[int]) -> Axis:
    return tuple(factor for axis in axes for factor in view.axes[axis])


def check(eqn: Equation, view: View, side: int) -> None:
    """Raises `NeedsDenseError` unless the kernels can take the view as operand `side` of this product."""
    roles, other = Roles.of(eqn, side), eqn.invars[1 - side].aval
    summed = factors_of(view, roles.contracting)
    possible = eqn.outvars[0].aval.dtype in FLOAT_DTYPES and other.dtype != np.float64
    possible &= not eqn.outvars[0].aval.sharding.spec.unreduced
    if ragged := eqn.params.get("ragged_dot_dimension_numbers"):
        rows = Roles.of(eqn, 0)
        possible &= side == 1 and eqn.params["group_offset"] is None and len(roles.batch) == 1
        possible &= not rows.batch and rows.free == tuple(ragged.lhs_ragged_dimensions)
        possible &= view.stored is None or set(summed) == set(view.k_factors)
    possible &= set(view.repeats) <= set(factors_of(view, () if ragged else roles.batch + roles.free))
    if not possible or not set(view.k_factors) <= set(summed):
        raise NeedsDenseError


def takes_bias(eqn: Equation, view: View, side: int) -> bool:
    """Says whether one call gives the whole sum, so that a bias can go into it."""
    summed = factors_of(view, Roles.of(eqn, side).contracting)
    return eqn.primitive.name == "dot_general" and set(summed) == set(view.k_factors) and not view.repeats


def row_axes(eqn: Equation, side: int) -> range:
    """Returns the axes of a `dot_general`'s result that come from the other operand alone."""
    weight, other = Roles.of(eqn, side), Roles.of(eqn, 1 - side)
    first = len(weight.batch) + (0 if side else len(weight.free))
    return range(first, first + len(other.free))


def multiply(
    eqn: Equation, operands: Sequence[Any], side: int, bias: Any = None, dtype: Any = None
) -> jax.Array:
    """Computes a product that `check` has passed.

    Args:
        bias: Of the result's rank, with size 1 along `row_axes`.
        dtype: That of the result, if it is not the equation's.
    """
    view, x, result = operands[side], jnp.asarray(operands[1 - side]), eqn.outvars[0].aval
    ours, theirs, dtype = Roles.of(eqn, side), Roles.of(eqn, 1 - side), dtype or result.dtype
    x = x if x.dtype in FLOAT_DTYPES else x.astype(result.dtype)

    # An axis of x that pairs with one of the weight's is labelled by its factors, any other by its number.
    paired = dict(zip(theirs.contracting + theirs.batch, ours.contracting + ours.batch, strict=False))
    x_labels = [view.axes[paired[axis]] if axis in paired else (axis,) for axis in range(x.ndim)]
    sizes = sizes_of(view.factors) | dict(enumerate(x.shape))
    rows: list[Any] = [(axis,) for axis in theirs.free]
    n = tuple(factor for factor in view.row_factors if factor in factors_of(view, ours.free))
    columns = [view.axes[axis] for axis in ours.free]

    with _precision(eqn.params["precision"]):
        if eqn.primitive.name == "ragged_dot_general":
            groups = factors_of(view, ours.batch)
            experts = _matrices(view, groups, [size_of(groups)], size_of(n))
            x = rearrange(x, x_labels, [*rows, view.k_factors], sizes)
            y = experts.ragged_dot(x, operands[2], dtype)
            if view.adapter:
                y = view.adapter.add_to_product(y, x, experts.numbers, n, operands[2])
            return resharded(rearrange(y, [*rows, n], [*rows, *columns], sizes), result)

        # A contracted axis that the blocks do not run along is a batch axis, and summed afterwards.
        stack = [(factor,) for factor in view.row_factors if factor not in n]
        summed = [i for i, (factor,) in enumerate(stack) if factor in factors_of(view, ours.contracting)]
        batch = [view.axes[axis] for axis in ours.batch]
        y_labels = [*batch, *rows, *columns] if side else [*batch, *columns, *rows]
        if bias is not None:
            kept = [label for label in y_labels if label not in rows]
            shape = [1 if axis in row_axes(eqn, side) else size for axis, size in enumerate(result.shape)]
            bias = rearrange(jnp.broadcast_to(bias, shape), kept, [*stack, n], sizes)

        # Where the weight was broadcast along a batch axis, that axis holds more rows for one matrix.
        repeated_columns = [(factor,) for factor in view.repeats if factor in factors_of(view, ours.free)]
        rows = [(factor,) for factor in view.repeats if (factor,) not in repeated_columns] + rows
        matrices = _matrices(view, [factor for (factor,) in stack], list(map(size_of, stack)), size_of(n))
        x = rearrange(x, x_labels, [*stack, *rows, view.k_factors], sizes)
        y = matrices.matmul(x, bias, np.dtype(np.float32) if summed else dtype, n)
        if view.adapter:
            y = view.adapter.add_to_product(y, x, matrices.numbers, n)
    if summed:
        y, stack = y.sum(summed).astype(dtype), [label for i, label in enumerate(stack) if i not in summed]
    y = lax.broadcast(y, list(map(size_of, repeated_columns)))
    return resharded(rearrange(y, [*repeated_columns, *stack, *rows, n], y_labels, sizes), result)


def _matrices(view: View, factors: Sequence[Any], shape: Sequence[int], n: int) -> Any:
    """Returns the stored rows as `[*shape, n]`, where `shape` counts `factors`."""
    stored = view.fronted(factors, shape) if factors else view.stored
    return view.replace(stored=stored).with_rows_shape((*shape, n)).stored


def _precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes a product's precision the default, which is where `matmul` reads it."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, tuple):
        return jax.default_matmul_precision(max(precision, key=lambda p: p.value).name.lower())
    # The kernels' own sums are at least as exact as an algorithm that starts from 16 bits or fewer.
    narrow = precision in (
        lax.DotAlgorithmPreset.DEFAULT,
        lax.DotAlgorithmPreset.BF16_BF16_F32,
        lax.DotAlgorithmPreset.TF32_TF32_F32,
    )
    return jax.default_matmul_precision("default" if narrow else "highest")
