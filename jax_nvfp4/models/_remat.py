"""Runs blocks so that their gradient computes them again, and keeps only their inputs meanwhile.

Consecutive blocks that are alike become one loop, so the time to compile does not grow with their number.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jax_nvfp4._swap.arguments import Static, split
from jax_nvfp4.models._step import Step

# What `split` makes of a tree.
_Split = tuple[list[Any], Static]


def rematerialized(
    blocks: Iterable[tuple[nnx.Module, Any]], x: jax.Array, step: Step
) -> tuple[jax.Array, list[Any]]:
    """Does `x, present = block(x, step, past)` for each block and its past. Returns `x` and the presents."""
    presents: list[_Split] = []
    for _, alike in itertools.groupby(map(split, blocks), lambda own: (own[1], [*map(jax.typeof, own[0])])):
        run = list(alike)
        if len(run) > 1:
            # The first block gives only what it would share, such as a rotation. The rest is dead code.
            primed = dataclasses.replace(
                step, shared=step.shared | dict(_joined(_once(run[0], _fields(step), x)[2]))
            )
            y, _, (added, _) = _once.eval_shape(run[0], _fields(primed), x)
            if not added and y.dtype == x.dtype:
                x, rest = _loop(run, _fields(primed), x)
                step.shared.update(primed.shared)
                presents += rest
                continue
        for own in run:
            x, present, shared = _once(own, _fields(step), x)
            step.shared.update(_joined(shared))
            presents.append(present)
    return x, [_joined(present) for present in presents]


def _fields(step: Step) -> _Split:
    return split(vars(step) | {"shared": list(step.shared.items())})


def _joined(parts: _Split) -> Any:
    return parts[1].filled(parts[0])


def _run(own: _Split, fields: _Split, x: jax.Array) -> tuple[jax.Array, _Split, _Split]:
    """Returns a block's output, its present, and what it added to `step.shared`."""
    (block, past), step = _joined(own), Step(**_joined(fields))
    given = dict(step.shared)
    step = dataclasses.replace(step, shared=dict(given))
    x, present = block(x, step, past)
    return (
        x,
        split(present),
        split([item for item in step.shared.items() if item[1] is not given.get(item[0])]),
    )


_once = jax.jit(jax.checkpoint(_run))


@jax.jit
def _loop(blocks: list[_Split], fields: _Split, x: jax.Array) -> tuple[jax.Array, list[_Split]]:
    """A stack of the weights would double their memory, so each turn copies out its own block's.

    Gradients do go through a stack. Its values are never read, and so it is never made.
    """
    constants = lax.stop_gradient(blocks)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def turn(x: jax.Array, scanned: tuple[jax.Array, _Split]) -> tuple[jax.Array, _Split]:
        index, stacked = scanned
        own = lax.switch(index, [lambda one=one: one for one in constants])
        return _run(jax.tree.map(_with_derivative_of, own, stacked), fields, x)[:2]

    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *blocks)
    x, presents = lax.scan(turn, x, (jnp.arange(len(blocks), dtype=jnp.int32), stack))
    return x, [jax.tree.map(lambda array, i=i: array[i], presents) for i in range(len(blocks))]


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, equal: jax.Array) -> jax.Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
