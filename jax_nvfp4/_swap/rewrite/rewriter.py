"""Evaluates a jaxpr that was traced on dense weights, with views of packed ones in their places."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_nvfp4._swap import walker
from jax_nvfp4._swap.fusing.passes import call_fused
from jax_nvfp4._swap.reshaping import resharded
from jax_nvfp4._swap.rewrite import control_flow, derivatives, products
from jax_nvfp4._swap.rewrite.epilogue import Dataflow, Epilogue
from jax_nvfp4._swap.rewrite.factors import NeedsDenseError
from jax_nvfp4._swap.rewrite.following import follow, is_lookup
from jax_nvfp4._swap.rewrite.rows import PackedRows
from jax_nvfp4._swap.rewrite.view import View, is_view
from jax_nvfp4._swap.walker import Equation

TWO_WEIGHTS = "a dot_general with another packed weight"

_CALL_RULES = control_flow.RULES | derivatives.RULES


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """A product that waits for the last equation of its epilogue."""

    eqn: Equation
    operands: list[Any]
    side: int
    epilogue: Epilogue

    def finish(self, last_operands: Sequence[Any]) -> jax.Array:
        bias, dtype = self.epilogue.bias(last_operands), self.epilogue.last.outvars[0].aval.dtype
        with walker.context_of(self.eqn):
            y = products.multiply(self.eqn, self.operands, self.side, bias, dtype)
        for move in self.epilogue.moves:
            (y,) = walker.bind(move, [y])
        return resharded(y, self.epilogue.last.outvars[0].aval)


class Rewriter:
    """Evaluates jaxprs whose operands may be views.

    Attributes:
        expanded: For each source that had to be dequantized, the first operation that forced it.
    """

    def __init__(self) -> None:
        self.expanded: dict[int, str] = {}

    def evaluate(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """Returns the jaxpr's results, which may be views."""
        dataflow = functools.cache(lambda: Dataflow(walker.unclosed(jaxpr)))
        evaluate = functools.partial(walker.evaluate, jaxpr, args, functools.partial(self._apply, dataflow))
        # A layer that is being calibrated must see its input, even if nothing reads its output.
        is_packed = all(isinstance(view.stored, PackedRows) for view in filter(is_view, args))
        return call_fused(evaluate) if is_packed else evaluate()

    def evaluate_densely(self, jaxpr: Any, args: Sequence[Any], operation: str) -> list[Any]:
        """Returns the jaxpr's results as arrays, for an operation that can return no view."""
        return self.expand(self.evaluate(jaxpr, args), walker.unclosed(jaxpr).outvars, operation)

    def expand(self, values: Sequence[Any], atoms: Sequence[Any], operation: str) -> list[Any]:
        """Dequantizes the views among `values`, to the types of `atoms`."""
        for view in filter(is_view, values):
            if view.row_factors and not view.gathered:  # A single row is a lookup too.
                self._record(view, operation)
        pairs = zip(values, atoms, strict=True)
        return [resharded(value.dense(), atom.aval) if is_view(value) else value for value, atom in pairs]

    def _apply(self, dataflow: Any, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if deferred := next((value for value in operands if isinstance(value, _Deferred)), None):
            if eqn is not deferred.epilogue.last:
                return [deferred]
            return [deferred.finish(self.expand(operands, eqn.invars, name))]
        with walker.context_of(eqn):
            if any(map(is_view, operands)):
                if name in products.PRODUCTS:
                    return self._multiply(dataflow(), eqn, operands)
                if name in _CALL_RULES:
                    return self._call(eqn, operands)
                with contextlib.suppress(NeedsDenseError):
                    views = follow(eqn, operands)
                    return self.expand(views, eqn.outvars, name) if is_lookup(eqn) else views
            return walker.bind(eqn, self.expand(operands, eqn.invars, name))

    def _multiply(self, dataflow: Dataflow, eqn: Equation, operands: list[Any]) -> list[Any]:
        sides = []
        for side in (1, 0):
            if is_view(operands[side]):
                with contextlib.suppress(NeedsDenseError):
                    products.check(eqn, operands[side], side)
                    sides.append(side)
        if not sides:
            return walker.bind(eqn, self.expand(operands, eqn.invars, eqn.primitive.name))
        side = max(sides, key=lambda i: (not operands[i].gathered, math.prod(operands[i].shape)))
        other, operation = slice(1 - side, 2 - side), TWO_WEIGHTS if sides[1:] else eqn.primitive.name
        operands[other] = self.expand(operands[other], eqn.invars[other], operation)
        row_axes = products.row_axes(eqn, side) if products.takes_bias(eqn, operands[side], side) else None
        if epilogue := dataflow.epilogue(eqn, row_axes):
            return [_Deferred(eqn, operands, side, epilogue)]
        return [products.multiply(eqn, operands, side)]

    def _call(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        """Numbers the views by their position, so that layers that share a `jit` still share its trace."""
        inner = Rewriter()
        numbered = [
            value.replace(sources=(i,)) if is_view(value) else value for i, value in enumerate(operands)
        ]
        results = _CALL_RULES[eqn.primitive.name](inner, eqn, numbered)
        for position, operation in inner.expanded.items():
            self._record(operands[position], operation)

        def restored(view: View) -> View:
            return view.replace(sources=tuple(source for i in view.sources for source in operands[i].sources))

        return [restored(value) if is_view(value) else value for value in results]

    def _record(self, view: View, operation: str) -> None:
        for source in view.sources:
            self.expanded.setdefault(source, operation)
