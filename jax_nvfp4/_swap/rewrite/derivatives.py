"""Rebuilds `custom_jvp` and `custom_vjp` around their rewritten bodies, with the model's own rules.

A rule was written for dense weights. It gets them as `matmul`'s own backward pass does: dequantized when the
derivative is computed, so that the forward pass keeps only packed bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_nvfp4._swap import walker
from jax_nvfp4._swap.reshaping import resharded
from jax_nvfp4._swap.rewrite.view import is_view
from jax_nvfp4._swap.walker import Equation

if TYPE_CHECKING:
    from jax_nvfp4._swap.rewrite.rewriter import Rewriter


def _custom_jvp(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    @jax.custom_jvp
    def call(*args: Any) -> list[Any]:
        return rewriter.evaluate_densely(eqn.params["call_jaxpr"], args, "a custom_jvp's result")

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if not is_view(t) and not isinstance(t, SymbolicZero)]

        @jax.checkpoint
        def tangents_of(primals: Sequence[Any], tangents: list[Any]) -> list[Any]:
            args = _dense(primals, [atom.aval for atom in eqn.invars])
            return jax.jvp(_of_some(eqn, args, moving), [args[i] for i in moving], tangents)[1]

        return call(*primals), tangents_of(primals, [tangents[i] for i in moving])

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


def _custom_vjp(rewriter: Rewriter, eqn: Equation, operands: list[Any]) -> list[Any]:
    operation, types = "a custom_vjp's result", [atom.aval for atom in eqn.invars]

    @jax.custom_vjp
    def call(*args: Any) -> list[Any]:
        return rewriter.evaluate_densely(eqn.params["call_jaxpr"], args, operation)

    def forward(*given: Any) -> tuple[list[Any], Any]:
        moving = [i for i, arg in enumerate(given) if not is_view(arg) and arg.perturbed]
        args = jax.custom_derivatives.custom_vjp_primal_tree_values(given)

        def dense_forward(*args: Any) -> Any:
            return jax.vjp(_of_some(eqn, args, moving), *(args[i] for i in moving))

        jaxpr, (_, pullback) = jax.make_jaxpr(dense_forward, return_shape=True)(*types)
        values, count = rewriter.evaluate(jaxpr, args), len(eqn.outvars)
        facts = _Backward(jax.tree.structure(pullback), tuple(jaxpr.out_avals[count:]), tuple(moving))
        return rewriter.expand(values[:count], eqn.outvars, operation), (values[count:], facts)

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        residuals, facts = saved
        cotangents = [_instantiated(c) for c in cotangents]
        # Otherwise XLA may dequantize the weights of every layer at once.
        floats = [c for c in cotangents if c.dtype != jax.dtypes.float0]
        residuals, _ = lax.optimization_barrier((residuals, floats))
        gradients = facts.structure.unflatten(_dense(residuals, facts.types))(cotangents)
        by_position = dict(zip(facts.moving, gradients, strict=True))
        return tuple(map(by_position.get, range(len(types))))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*operands)


@jax.tree_util.register_static
class _Backward:
    """What a backward pass must know beside its residuals."""

    def __init__(self, structure: Any, types: tuple[Any, ...], moving: tuple[int, ...]):
        self.structure, self.types, self.moving = structure, types, moving


def _instantiated(cotangent: Any) -> Any:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


def _dense(values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return [resharded(v.dense(), aval) if is_view(v) else v for v, aval in zip(values, types, strict=True)]


def _of_some(eqn: Equation, args: Sequence[Any], positions: Sequence[int]) -> Callable[..., list[Any]]:
    """Returns the equation as a function of the operands at `positions`."""

    def apply(*values: Any) -> list[Any]:
        given = dict(zip(positions, values, strict=True))
        return walker.bind(eqn, [given.get(i, arg) for i, arg in enumerate(args)])

    return apply


def _where_differentiable(
    rule: Callable[..., Any], rewriter: Rewriter, eqn: Equation, operands: list[Any]
) -> Any:
    """A function of packed weights alone has no derivative to customize, and so may return views.

    The model's rule gives a weight's gradient as a dense array, so one with an adapter has to be dense.
    """
    for i, value in enumerate(operands):
        if is_view(value) and value.adapter:
            operation = f"a {eqn.primitive.name} that takes it with its adapter"
            (operands[i],) = rewriter.expand([value], [eqn.invars[i]], operation)
    pairs = zip(operands, eqn.invars, strict=True)
    if any(not is_view(value) and jnp.issubdtype(atom.aval.dtype, jnp.inexact) for value, atom in pairs):
        return rule(rewriter, eqn, operands)
    return rewriter.evaluate(eqn.params["call_jaxpr"], operands)


RULES: dict[str, Callable[..., list[Any]]] = {
    "custom_jvp_call": functools.partial(_where_differentiable, _custom_jvp),
    "custom_vjp_call": functools.partial(_where_differentiable, _custom_vjp),
}
