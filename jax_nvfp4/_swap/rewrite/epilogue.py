"""Finds what follows a `dot_general` that `matmul` can do in the same call: a bias, and a rounding cast."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.reshaping import explicit_spec, reshape
from jax_nvfp4._swap.walker import Equation, variables_in

# These select or repeat the values of their first operand.
_SELECTIONS = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "split", "unstack"),
    *("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint"),
)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The equations after a product, each the only reader of the one before.

    Attributes:
        moves: Transposes and reshapes, which are applied to the fused result.
        last: The last equation: an `add` of the bias, or a cast.
        bias_shape: The bias's shape in that `add`, with 1 along the axes where it repeats.
        bias_side: Which operand of the `add` it is.
    """

    moves: tuple[Equation, ...]
    last: Equation
    bias_shape: tuple[int, ...] | None = None
    bias_side: int = 0

    def bias(self, operands: Sequence[Any]) -> jax.Array | None:
        """Returns the bias along the product's own axes, given the operands of `last`."""
        if self.bias_shape is None:
            return None
        bias = lax.slice(operands[self.bias_side], (0,) * len(self.bias_shape), self.bias_shape)
        for move in reversed(self.moves):
            if move.primitive.name == "transpose":
                bias = bias.transpose(np.argsort(move.params["permutation"]).tolist())
            else:
                bias = reshape(bias, _shape_before(move, bias.shape))
        return bias


class Dataflow:
    """Who computes and who reads each variable of a jaxpr."""

    def __init__(self, jaxpr: core.Jaxpr):
        self._producers: dict[Any, Equation] = {
            variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars
        }
        self._readers: dict[Any, list[Any]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            for variable in variables_in(eqn.invars):
                self._readers[variable].append(eqn)
        self._results = set(variables_in(jaxpr.outvars))

    def epilogue(self, product: Equation, row_axes: Sequence[int] | None) -> Epilogue | None:
        """Returns what can be fused into a product. A bias must repeat along `row_axes`, if any can be."""
        moves: list[Equation] = []
        found, (variable,) = None, product.outvars
        while len(self._readers[variable]) == 1 and variable not in self._results:
            (eqn,) = self._readers[variable]
            name, result = eqn.primitive.name, eqn.outvars[0] if eqn.outvars else variable
            if name == "add" and row_axes is not None:
                side = int(eqn.invars[0] is variable)
                shape = self._bias_shape(eqn.invars[side])
                keeps_shape = result.aval.shape == variable.aval.shape
                if shape is not None and keeps_shape and _repeats_along(row_axes, moves, shape):
                    return Epilogue(tuple(moves), eqn, shape, side)
            if name == "transpose" or (name == "reshape" and eqn.params["dimensions"] is None):
                moves.append(eqn)
            elif name == "convert_element_type" and not found and _rounds(variable, result):
                found = Epilogue(tuple(moves), eqn)
            else:
                break
            variable = result
        return found

    def _bias_shape(self, atom: Any) -> tuple[int, ...] | None:
        """Returns `None` unless the atom is an input that is only ever added.

        A residual is no bias, even where it has one row: its values would differ along an outer `vmap`.
        """
        if not atom.aval.ndim or isinstance(atom, core.Literal):
            return None
        root = atom
        while (eqn := self._producers.get(root)) and eqn.primitive.name in _SELECTIONS:
            root = eqn.invars[0]
            if isinstance(root, core.Literal):
                return None
        if eqn or not self._is_only_added(root):
            return None
        shape, eqn = atom.aval.shape, self._producers.get(atom)
        if eqn and eqn.primitive.name == "broadcast_in_dim" and not any(explicit_spec(atom.aval)):
            sizes = dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        return shape

    def _is_only_added(self, variable: Any) -> bool:
        return all(
            eqn.primitive.name == "add"
            or (eqn.primitive.name in _SELECTIONS and all(map(self._is_only_added, eqn.outvars)))
            for eqn in self._readers[variable]
        )


def _rounds(variable: Any, result: Any) -> bool:
    return variable.aval.dtype == np.float32 and result.aval.dtype in FLOAT_DTYPES


def _repeats_along(axes: Sequence[int], moves: Sequence[Equation], shape: Any) -> bool:
    for move in reversed(moves):
        if move.primitive.name == "transpose":
            shape = [shape[i] for i in np.argsort(move.params["permutation"])]
        elif (shape := _shape_before(move, shape)) is None:
            return False
    return all(shape[axis] == 1 for axis in axes)


def _shape_before(move: Equation, shape: Sequence[int]) -> Any:
    """Takes a bias's shape back through a reshape, if it fills the last axes on both sides."""
    before, after, size = move.invars[0].aval.shape, move.outvars[0].aval.shape, math.prod(shape)

    def filling(full: Sequence[int]) -> tuple[int, ...] | None:
        fits = (i for i in range(len(full), -1, -1) if math.prod(full[i:]) == size)
        return next(((1,) * i + tuple(full[i:]) for i in fits), None)

    return filling(before) if filling(after) == tuple(shape) else None
