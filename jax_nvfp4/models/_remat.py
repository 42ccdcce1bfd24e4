"""Runs a block so that its gradient computes it again, and keeps only its input meanwhile."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx

from jax_nvfp4._swap.arguments import Static, split
from jax_nvfp4.models._step import Step


def rematerialized(block: nnx.Module, x: jax.Array, step: Step, past: Any) -> tuple[jax.Array, Any]:
    """Does what `block(x, step, past)` does. Blocks that are alike share one trace."""
    arrays, static = split((block, x, vars(step) | {"shared": list(step.shared.items())}, past))
    results, rest = _run(static, arrays)
    x, present, shared = rest.filled(results)
    step.shared.update(shared)
    return x, present


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.checkpoint, static_argnums=0)
def _run(static: Static, arrays: list[Any]) -> tuple[list[Any], Static]:
    block, x, fields, past = static.filled(arrays)
    given = dict(fields["shared"])
    step = dataclasses.replace(Step(**fields), shared=dict(given))
    x, present = block(x, step, past)
    return split((x, present, [item for item in step.shared.items() if item[1] is not given.get(item[0])]))
