"""Rebuilds calls, loops and branches around their rewritten bodies.

Each rule takes a fresh `Rewriter`, the equation, and its operands with each view numbered by its position.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax

from jax_nvfp4._swap import walker
from jax_nvfp4._swap.arguments import split
from jax_nvfp4._swap.rewrite import sharding
from jax_nvfp4._swap.rewrite.factors import NeedsDenseError
from jax_nvfp4._swap.rewrite.view import View, is_view
from jax_nvfp4._swap.walker import Equation

if TYPE_CHECKING:
    from jax_nvfp4._swap.rewrite.rewriter import Rewriter

_jitted: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class _CarryChanges(Exception):
    """A loop's body returns something else in the place of these views."""


def _inline(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    return rewriter.evaluate(walker.body_of(eqn), operands)


def _jit(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    params, reference, make_rewriter = eqn.params, weakref.ref(eqn.params["jaxpr"]), type(rewriter)
    shardings = params["in_shardings"], params["out_shardings"]

    def call(*args: Any) -> tuple[list[Any], Any]:
        inner = make_rewriter()
        results = inner.evaluate(reference(), list(map(_constrained, args, shardings[0])))
        # A later call may not trace this again, so what it expanded is part of its result.
        return list(map(_constrained, results, shardings[1])), split(inner.expanded)[1]

    call.__name__ = call.__qualname__ = params["name"]
    versions = _jitted.setdefault(params["jaxpr"], {})
    key = params["name"], params["inline"], shardings
    results, expanded = versions.setdefault(key, jax.jit(call, inline=params["inline"]))(*operands)
    rewriter.expanded |= expanded.filled(())
    return results


def _constrained(value: Any, target: Any) -> Any:
    if not isinstance(target, jax.sharding.Sharding):
        return value
    explicit = isinstance(target, jax.NamedSharding) and target.mesh.explicit_axes
    place = jax.sharding.reshard if explicit else lax.with_sharding_constraint
    return sharding.placed(value, target, place) if is_view(value) else place(value, target)


def _remat(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if prevent_cse and eqn.params["differentiated"]:  # It is a recomputation, which XLA must not merge away.
        operands = lax.optimization_barrier(operands)
    body = functools.partial(_inline, rewriter, eqn)
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(operands)


def _loop(rule: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Tries a loop again with the views expanded that its body turns out to change."""

    def retrying(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
        while True:
            try:
                return rule(rewriter, eqn, operands)
            except _CarryChanges as changes:
                operation = f"{eqn.primitive.name}, which updates it"
                for i in changes.args:
                    (operands[i],) = rewriter.expand([operands[i]], [eqn.invars[i]], operation)

    return retrying


def _without_views(values: Sequence[Any]) -> list[Any]:
    return [None if is_view(value) else value for value in values]


def _with_views(values: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    return [old if value is None else value for value, old in zip(values, originals, strict=True)]


def _next_carry(
    rewriter: Rewriter, first: Sequence[Any], new: Sequence[Any], atoms: Sequence[Any]
) -> list[Any]:
    """Views stay out of the carry, where a backward pass would store them once for each step."""
    pairs = zip(first, new, strict=True)
    if changed := [old.sources[0] for old, value in pairs if is_view(old) and not old.is_same(value)]:
        raise _CarryChanges(*changed)
    values = [None if is_view(old) else value for old, value in zip(first, new, strict=True)]
    return rewriter.expand(values, atoms, "a loop's carry")


def scanned(view: View) -> View:
    """Returns one step's view, with the steps along the first axis of its stored arrays."""
    stored, adapter = view.fronted(view.axes[0], view.shape[:1]), view.adapter
    return view.replace(
        stored=stored, axes=view.axes[1:], adapter=adapter and adapter.for_steps(view.axes[0])
    )


def _scan(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    constants, first, xs = walker.scan_operands(eqn, operands)
    atoms, count = walker.unclosed(eqn.params["jaxpr"]).outvars, len(first)
    shared = {}  # The adapters that are not split over the steps.
    for i, x in enumerate(xs):
        try:
            xs[i] = scanned(x) if is_view(x) else x
            if is_view(x) and x.adapter and not xs[i].adapter:
                shared[i] = x.adapter
        except NeedsDenseError:
            (xs[i],) = rewriter.expand([x], [eqn.invars[x.sources[0]]], "scan")
    passed_on: dict[int, View] = {}

    def body(carry: list[Any], step: list[Any]) -> tuple[list[Any], list[Any]]:
        step = [x.replace(adapter=shared[i]) if i in shared else x for i, x in enumerate(step)]
        results = rewriter.evaluate(eqn.params["jaxpr"], [*constants, *_with_views(carry, first), *step])
        ys = results[count:]
        for i, y in enumerate(ys):
            if any(view.is_same(y) for view in filter(is_view, step)):
                passed_on[i], ys[i] = operands[y.sources[0]], None
        ys = rewriter.expand(ys, atoms[count:], "a scan's result")
        return _next_carry(rewriter, first, results[:count], atoms[:count]), ys

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(body, _without_views(first), xs, **options)
    return [*_with_views(carry, first), *(passed_on.get(i, y) for i, y in enumerate(ys))]


def _while(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    test_constants, body_constants, first = walker.while_operands(eqn, operands)
    atoms = walker.unclosed(eqn.params["body_jaxpr"]).outvars

    def test(carry: list[Any]) -> Any:
        return rewriter.evaluate(eqn.params["cond_jaxpr"], [*test_constants, *_with_views(carry, first)])[0]

    def body(carry: list[Any]) -> list[Any]:
        results = rewriter.evaluate(eqn.params["body_jaxpr"], [*body_constants, *_with_views(carry, first)])
        return _next_carry(rewriter, first, results, atoms)

    if walker.unclosed(eqn.params["cond_jaxpr"]).outvars[0].aval.ndim:
        return _with_views(_batched_while(test, body, _without_views(first)), first)
    return _with_views(lax.while_loop(test, body, _without_views(first)), first)


def _batched_while(test: Callable[..., Any], body: Callable[..., Any], first: list[Any]) -> list[Any]:
    """Runs a loop that `vmap` gave one condition for each example, until all have ended."""

    def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        active, old = state
        carry = walker.advance(active, body(old), old)
        return test(carry), carry

    return lax.while_loop(lambda state: state[0].any(), step, (test(first), first))[1]


def _cond(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    index, *args = operands
    branches = [
        functools.partial(rewriter.evaluate_densely, branch, operation="a cond's result")
        for branch in eqn.params["branches"]
    ]
    if not (platforms := eqn.params.get("branches_platforms")):
        return lax.switch(index, branches, args)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(args, **{name: f for names, f in pairs for name in names or ["default"]})


def _shard_map(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    params, specs = eqn.params, list(eqn.params["in_specs"])
    for i, inner in enumerate(walker.unclosed(params["jaxpr"]).invars):
        with contextlib.suppress(NeedsDenseError):
            if is_view(operands[i]):
                operands[i], specs[i] = sharding.sharded(
                    operands[i], specs[i], inner.aval.shape, params["mesh"]
                )
                continue
        (operands[i],) = rewriter.expand([operands[i]], [eqn.invars[i]], "a shard_map that splits its blocks")

    def body(*args: Any) -> tuple[Any, ...]:
        return tuple(rewriter.evaluate_densely(params["jaxpr"], args, "a shard_map's result"))

    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(mapped(*operands))


def _device_put(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    return [
        sharding.placed(value, target, jax.device_put) if is_view(value) else jax.device_put(value, target)
        for value, target in zip(operands, eqn.params["devices"], strict=True)
    ]


RULES: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(walker.INLINE_CALLS, _inline),
    "jit": _jit,
    "remat2": _remat,
    "scan": _loop(_scan),
    "while": _loop(_while),
    "cond": _cond,
    "shard_map": _shard_map,
    "device_put": _device_put,
    "optimization_barrier": lambda rewriter, eqn, operands: lax.optimization_barrier(operands),
}
