"""Traces a function whose products are packed, and runs it with the fused forms that it holds."""

from collections.abc import Callable
from typing import Any

import jax

from jax_nvfp4._swap.fusing import after, before
from jax_nvfp4._swap.fusing.graph import Graph

# Only products with the same norm are joined, which saves less than a gate and more than a residual.
_PASSES = (
    before.fuse_gathers,
    before.fuse_norms,
    after.fuse_gates,
    after.fuse_combinations,
    before.join_products,
    after.fuse_residuals,
)


def call_fused(function: Callable[[], Any]) -> Any:
    """Returns `function()`, up to rounding. Loops and large calls within it stay as they are."""
    closed, results = jax.make_jaxpr(function, return_shape=True)()
    graph = Graph(closed)
    for fuse in () if graph.has_symbolic_shapes else _PASSES:  # No kernel that fuses takes those.
        fuse(graph)
    return jax.tree.unflatten(jax.tree.structure(results), graph.evaluate())
