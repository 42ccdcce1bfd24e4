"""Walks a jaxpr one equation at a time, for the analysis, the rewriter and calibration."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

# These primitives evaluate their one jaxpr once, on their own operands.
INLINE_CALLS = ("call", "closed_call", "eval_jaxpr")
CALLS = (*INLINE_CALLS, "jit", "remat2", "custom_jvp_call", "custom_vjp_call")

# A `JaxprEqn`. JAX's annotations give the types of its variables no shape or dtype.
Equation: TypeAlias = Any

Walk = Generator[tuple[Equation, list[Any]], Sequence[Any], list[Any]]

_last_reads: weakref.WeakKeyDictionary[Any, list[list[Any]]] = weakref.WeakKeyDictionary()


def walk(closed: Any, args: Sequence[Any]) -> Walk:
    """Yields each equation with its operands, is sent its results, and returns the jaxpr's.

    Values may be of any type. Each is released after its last use.
    """
    jaxpr = unclosed(closed)
    variables = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(variables, (*getattr(closed, "consts", ()), *args), strict=True))
    del args

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for eqn, released in zip(jaxpr.eqns, released_after(jaxpr), strict=True):
        values.update(zip(eqn.outvars, (yield eqn, read(eqn.invars)), strict=True))
        for variable in released:
            del values[variable]
    return read(jaxpr.outvars)


def evaluate(closed: Any, args: Sequence[Any], apply: Callable[[Any, list[Any]], Sequence[Any]]) -> list[Any]:
    """Walks a jaxpr to its end, with `apply(eqn, operands)` for each equation."""
    steps, results = walk(closed, args), None
    while True:
        try:
            eqn, operands = steps.send(results)  # type: ignore[arg-type]
        except StopIteration as end:
            return end.value
        results = apply(eqn, operands)


def bind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation as it stands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """Restores the mesh, the source line and the named scopes that an equation was traced under."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes):
        yield


def released_after(jaxpr: core.Jaxpr) -> list[list[Any]]:
    """Lists, for each equation, the variables that nothing reads after it."""
    if jaxpr not in _last_reads:
        needed, released = set(variables_in(jaxpr.outvars)), []
        for eqn in reversed(jaxpr.eqns):
            released.append(list({*variables_in(eqn.invars), *eqn.outvars} - needed))
            needed.update(variables_in(eqn.invars))
        _last_reads[jaxpr] = released[::-1]
    return _last_reads[jaxpr]


def unclosed(jaxpr: Any) -> Any:
    """Returns a jaxpr without its constants' values, whether or not it has them."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def variables_in(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def inner_jaxprs(eqn: Equation) -> list[Any]:
    """Lists the jaxprs among an equation's parameters."""
    groups = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [value for group in groups for value in group if hasattr(value, "eqns")]


def body_of(eqn: Equation) -> Any:
    """Returns the one jaxpr of a call or a `scan`."""
    (body,) = inner_jaxprs(eqn)
    return body


def scan_operands(eqn: Equation, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a `scan`'s operands into its constants, its carry and what it scans over."""

    # JAX's versions name these counts differently. In all, a scanned array loses an axis inside the body.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = unclosed(eqn.params["jaxpr"])
    end = unscanned(eqn.invars, body.invars)
    start = end - unscanned(eqn.outvars, body.outvars)
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def while_operands(eqn: Equation, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a `while`'s operands into its condition's constants, its body's, and its carry."""
    start = eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def advance(active: Any, new: Any, old: Any) -> Any:
    """Returns a `while`'s next carry.

    `vmap` gives a loop one condition for each example. Those that have ended keep their values.
    """
    if not jnp.ndim(active):
        return new
    return jax.tree.map(
        lambda a, b: lax.select(lax.broadcast_in_dim(active, a.shape, range(active.ndim)), a, b), new, old
    )
