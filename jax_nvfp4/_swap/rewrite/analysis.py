"""Reads from a jaxpr how a function uses each of its dense arrays. Nothing is computed or traced."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_nvfp4._swap import walker
from jax_nvfp4._swap.rewrite import products, sharding
from jax_nvfp4._swap.rewrite.control_flow import scanned
from jax_nvfp4._swap.rewrite.factors import NeedsDenseError
from jax_nvfp4._swap.rewrite.following import follow, is_lookup
from jax_nvfp4._swap.rewrite.uses import Use, Uses
from jax_nvfp4._swap.rewrite.view import View, is_view
from jax_nvfp4._swap.walker import Equation

_TOP_K = ("top_k", "approx_top_k", "nvfp4_route")


def find_uses(jaxpr: Any, weights: Iterable[int]) -> dict[int, Uses]:
    """Returns the uses of the jaxpr's inputs at these positions."""
    uses = {i: Uses() for i in weights}
    inputs = enumerate(walker.unclosed(jaxpr).invars)
    _Analysis(uses).run(jaxpr, [View.of_dense(v.aval.shape, i) if i in uses else None for i, v in inputs])
    return uses


def returns_unchanged(jaxpr: Any, inputs: Sequence[int]) -> list[bool]:
    """Says for each output whether it is the input at the given position, however it was passed around."""
    variables = walker.unclosed(jaxpr).invars
    views = [View.of_dense(v.aval.shape, i) if i in inputs else None for i, v in enumerate(variables)]
    results = _Analysis({i: Uses() for i in inputs}).run(jaxpr, views)
    return [views[i].is_same(result) for i, result in zip(inputs, results, strict=True)]  # type: ignore[union-attr]


class _Analysis:
    """Each value is a view, or the set of the weights whose products it was computed from."""

    def __init__(self, uses: dict[int, Uses]):
        self._uses = uses

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return walker.evaluate(jaxpr, args, self._apply)

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in products.PRODUCTS:
            return [frozenset(self._multiply(eqn, operands))]
        if name in ("device_put", "optimization_barrier"):
            return operands
        if name in walker.CALLS:
            return self.run(walker.body_of(eqn), operands)
        if name in ("scan", "while", "cond", "shard_map"):
            return getattr(self, f"_{name}")(eqn, operands)
        with contextlib.suppress(NeedsDenseError):
            views = follow(eqn, [value if is_view(value) else None for value in operands])
            if name == "gather":
                self._record_gather(eqn, operands[0])
            return [None] if is_lookup(eqn) else views
        sources = self._read(name, operands)
        for source in sources if name in _TOP_K else ():
            self._uses[source].feeds_top_k = True
        return [None if name in (*_TOP_K, "conv_general_dilated") else sources] * len(eqn.outvars)

    def _read(self, operation: str, values: Sequence[Any]) -> frozenset[int]:
        for uses in (self._uses[source] for view in filter(is_view, values) for source in view.sources):
            uses.other = uses.other or operation
        return frozenset().union(*(value for value in values if isinstance(value, frozenset)))

    def _multiply(self, eqn: Equation, operands: list[Any]) -> Iterable[int]:
        for side, view in enumerate(operands[:2]):
            if is_view(view):
                try:
                    products.check(eqn, view, side)
                except NeedsDenseError:
                    self._read(f"a {eqn.primitive.name} that the kernels cannot compute", [view])
                    continue
                for source in view.sources:
                    _record_product(self._uses[source], eqn, view, side)
                    yield source

    def _record_gather(self, eqn: Equation, view: View) -> None:
        sizes = eqn.params["slice_sizes"]
        *others, row = (), *(axis for axis, size in zip(view.axes, sizes, strict=True) if size != 1)
        indexed = products.factors_of(view, [axis for axis, size in enumerate(sizes) if size == 1])
        for source in view.sources:
            self._uses[source].gathers.append(Use(row, indexed, sum(others, ())))
            self._uses[source].has_row_lookups |= is_lookup(eqn)

    def _entering(self, operation: str, value: Any, enter: Callable[[View], View]) -> Any:
        """Returns an operand as the body of a loop or a map sees it."""
        with contextlib.suppress(NeedsDenseError):
            return enter(value) if is_view(value) else value
        return self._read(operation, [value])

    def _scan(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        constants, carry, xs = walker.scan_operands(eqn, operands)
        steps = [self._entering("scan", x, scanned) for x in xs]
        results = self.run(eqn.params["jaxpr"], [*constants, *carry, *steps])
        ys = results[len(carry) :]
        for i, y in enumerate(ys):
            same = (x for x, step in zip(xs, steps, strict=True) if is_view(step) and step.is_same(y))
            ys[i] = next(same, None) or self._read("scan", [y])
        return [*self._carried("scan", carry, results[: len(carry)]), *ys]

    def _while(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        test_constants, body_constants, carry = walker.while_operands(eqn, operands)
        self.run(eqn.params["cond_jaxpr"], [*test_constants, *carry])
        return self._carried("while", carry, self.run(eqn.params["body_jaxpr"], [*body_constants, *carry]))

    def _carried(self, operation: str, first: Sequence[Any], last: Sequence[Any]) -> list[Any]:
        pairs = zip(first, last, strict=True)
        return [a if is_view(a) and a.is_same(b) else self._read(operation, [a, b]) for a, b in pairs]

    def _cond(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        results = [self.run(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [self._read("cond", values) for values in zip(*results, strict=True)]

    def _shard_map(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        body = walker.unclosed(eqn.params["jaxpr"])
        for i, spec in enumerate(eqn.params["in_specs"]):
            shard = functools.partial(_shard, spec, body.invars[i].aval, eqn.params["mesh"])
            operands[i] = self._entering("shard_map", operands[i], shard)
        return [self._read("shard_map", [value]) for value in self.run(eqn.params["jaxpr"], operands)]


def _shard(spec: Any, aval: Any, mesh: Any, view: View) -> View:
    return sharding.sharded(view, spec, aval.shape, mesh)[0]


def _record_product(uses: Uses, eqn: Equation, view: View, side: int) -> None:
    roles = products.Roles.of(eqn, side)
    contracting, batch, free = (products.factors_of(view, axes) for axes in dataclasses.astuple(roles))
    if view.gathered:
        batch += tuple({factor for gather in uses.gathers for factor in gather.batch})
    uses.products.append(Use(contracting, batch, free))
    uses.has_experts |= view.gathered or eqn.primitive.name == "ragged_dot_general"
    uses.joined |= len(view.sources) > 1
    is_wide = eqn.outvars[0].aval.dtype.itemsize == 4
    uses.narrowed |= is_wide and any(dtype.itemsize == 2 for dtype in view.casts)
