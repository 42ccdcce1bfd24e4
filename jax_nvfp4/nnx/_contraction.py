"""`dot_general` and `einsum` against a folded weight."""

import math
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.reshaping import reshape

# (x [*batch, ..., K], bias [*batch, N] or None) -> [*batch, ..., N]
Multiply = Callable[[jax.Array, jax.Array | None], jax.Array]


def dot_general(
    multiply: Multiply,
    layout: Layout,
    x: jax.Array,
    bias: jax.Array | None,
    contracting: Sequence[int],
    batch: Sequence[int],
) -> jax.Array:
    """Returns `[*batch, *free, *output]`, where the given axes of `x` pair with the layout's, in order."""
    given, needed = tuple(x.shape[i] for i in contracting), layout.sizes(layout.contracting)
    if given[1:] != needed[1:]:
        raise ValueError(f"The layer contracts axes of sizes {needed}, got {given} in an input of {x.shape}.")
    free = [i for i in range(x.ndim) if i not in (*contracting, *batch)]
    x = _merge_from(x.transpose(*batch, *free, *contracting), x.ndim - len(contracting))
    y = multiply(x, None if bias is None else _merge_from(bias, len(batch)))
    return reshape(y, (*y.shape[:-1], *layout.split(y.shape[-1], layout.output)))


def einsum_layout(equation: str, shape: Sequence[int]) -> Layout:
    """Returns the layout of the second operand, or raises `UnsupportedLayerError`."""
    x, weight, result = _labels(equation)
    shared = [i for i, label in enumerate(weight) if label in x]
    contracting = tuple(i for i in shared if weight[i] not in result)
    if "." in weight or len(set(weight)) < len(weight) or not contracting:
        raise UnsupportedLayerError(f"its equation {equation!r} is no matrix product")
    if set(weight) - set(x + result):
        raise UnsupportedLayerError(f"its equation {equation!r} sums an axis of one operand alone")
    return Layout(tuple(shape), contracting, tuple(i for i in shared if i not in contracting))


def einsum(
    multiply: Multiply, layout: Layout, equation: str, x: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Returns the einsum of `x` and the weight. `bias` has the weight's kept axes, in the result's order."""
    if einsum_layout(equation, layout.shape) != layout:
        raise ValueError(
            f"The equation {equation!r} contracts other axes than the weight was quantized along "
            f"({layout.contracting}). Exclude this layer from the swap."
        )
    labels, weight, result = _labels(equation)
    batch, output, contracting = map("".join, layout.group(weight))
    free = "".join(label for label in result if label not in weight)
    x = jnp.einsum(f"{labels}->{batch}{free}{contracting}", x)
    axes = range(x.ndim - len(contracting), x.ndim), range(len(batch))
    sizes = dict(zip((*axes[0], *axes[1]), layout.sizes(layout.contracting + layout.batch), strict=True))
    x = jnp.broadcast_to(x, [sizes.get(i, 1) if size == 1 else size for i, size in enumerate(x.shape)])
    if bias is not None:
        kept = "".join(label for label in result if label in weight)
        if bias.ndim != len(kept):
            bias = bias.reshape(layout.sizes([weight.index(label) for label in kept]))
        bias = jnp.einsum(f"{kept}->{batch}{output}", bias)
    return jnp.einsum(f"{batch}{free}{output}->{result}", dot_general(multiply, layout, x, bias, *axes))


def _labels(equation: str) -> list[str]:
    return re.split(",|->", equation.replace(" ", ""))


def _merge_from(x: jax.Array, axis: int) -> jax.Array:
    return reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
