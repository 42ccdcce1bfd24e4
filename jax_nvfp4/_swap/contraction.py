"""`dot_general` and `einsum` against a folded kernel."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError

# (x [*batch, ..., K], bias [*batch, N] or None) -> [*batch, ..., N]
Multiply = Callable[[jax.Array, jax.Array | None], jax.Array]


def over_batch(f: Callable[..., jax.Array], layout: Layout) -> Callable[..., jax.Array]:
    """Maps a function of one matrix over the layout's batch axes."""
    for _ in layout.batch:
        f = jax.vmap(f)
    return f


def dot_general(
    multiply: Multiply,
    layout: Layout,
    x: jax.Array,
    bias: jax.Array | None,
    contracting: Sequence[int] = (-1,),
    batch: Sequence[int] = (),
) -> jax.Array:
    """`[*batch, *free, *output]`, where the given axes of `x` pair with the layout's, in order."""
    contracting, batch = [i % x.ndim for i in contracting], [i % x.ndim for i in batch]
    given, needed = tuple(x.shape[i] for i in contracting), layout.sizes(layout.contracting)
    if given[1:] != needed[1:]:
        raise ValueError(f"The layer contracts axes of sizes {needed}, got {given} in an input of {x.shape}.")
    free = [i for i in range(x.ndim) if i not in contracting + batch]
    x = _merge(x.transpose(*batch, *free, *contracting), len(contracting))
    y = multiply(x, None if bias is None else _merge(bias, bias.ndim - len(batch)))
    return _split(y, layout.split(y.shape[-1], layout.output))


@dataclasses.dataclass(frozen=True)
class Equation:
    """An einsum of an input and a kernel, with one label per kernel axis."""

    x: str
    kernel: str
    result: str

    @classmethod
    def parse(cls, text: str) -> "Equation":
        operands, arrow, result = text.replace(" ", "").partition("->")
        if not arrow or operands.count(",") != 1:
            raise UnsupportedLayerError(f"its equation {text!r} is not of the form 'x,kernel->result'")
        x, kernel = operands.split(",")
        labels = x.replace("...", "")
        if "." in kernel or len(set(kernel)) < len(kernel) or len(set(labels)) < len(labels):
            raise UnsupportedLayerError(f"its equation {text!r} repeats a label or elides kernel axes")
        if set(kernel) - set(x + result) or set(x) - set(kernel + result):
            raise UnsupportedLayerError(f"its equation {text!r} sums an axis of one operand alone")
        if not set(kernel) - set(result):
            raise UnsupportedLayerError(f"its equation {text!r} contracts nothing")
        return cls(x, kernel, result)

    def layout(self, shape: Sequence[int]) -> Layout:
        shared = [i for i, label in enumerate(self.kernel) if label in self.x]
        contracting = tuple(i for i in shared if self.kernel[i] not in self.result)
        return Layout(tuple(shape), contracting, tuple(i for i in shared if i not in contracting))


def einsum(multiply: Multiply, layout: Layout, text: str, x: jax.Array, bias: jax.Array | None) -> jax.Array:
    """The einsum of `x` and the kernel. `bias` has the kernel's kept axes, in the result's order."""
    equation = Equation.parse(text)
    if equation.layout(layout.shape) != layout:
        raise ValueError(
            f"The equation {text!r} contracts other axes than the kernel was quantized along "
            f"({layout.contracting}). Exclude this layer from the swap."
        )
    elided = x.ndim - len(equation.x.replace("...", ""))
    filler = "".join(chr(0x100 + i) for i in range(elided))
    labels, result = (part.replace("...", filler) for part in (equation.x, equation.result))
    if len(labels) != x.ndim:
        raise ValueError(f"The equation {text!r} does not fit an input of shape {x.shape}.")
    batch, output, contracting = layout.group(equation.kernel)
    x = jnp.broadcast_to(
        x,
        [
            layout.shape[equation.kernel.index(label)] if size == 1 and label in equation.kernel else size
            for label, size in zip(labels, x.shape, strict=True)
        ],
    )
    if bias is not None:
        kept = [label for label in result if label in equation.kernel]
        if bias.ndim != len(kept):
            bias = bias.reshape([layout.shape[equation.kernel.index(label)] for label in kept])
        bias = bias.transpose([kept.index(label) for label in batch + output])
    y = dot_general(multiply, layout, x, bias, *([labels.index(c) for c in g] for g in (contracting, batch)))
    order = [*batch, *(label for label in labels if label not in equation.kernel), *output]
    return y.transpose([order.index(label) for label in result])


def warn_of_dense_read() -> None:
    warnings.warn(
        "The model reads an NVFP4 layer's kernel itself, so the kernel is dequantized on every call. "
        "Call the layer (or `attend` of an embedding) to multiply in 4 bits, or exclude it from the swap.",
        stacklevel=3,
    )


# Under an Explicit mesh a reshape keeps a sharding only on the first of the axes that it merges or makes.
# Any other is gathered, which moves activations and never weights.


def _merge(x: jax.Array, count: int) -> jax.Array:
    """Merges the last `count` axes."""
    first = x.ndim - count
    return _gather_from(x, first + 1).reshape(*x.shape[:first], math.prod(x.shape[first:]))


def _split(y: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """Splits the last axis."""
    shards = y.shape[-1] // max(jax.typeof(y).sharding.shard_shape(y.shape)[-1], 1)
    if sizes and sizes[0] % max(shards, 1):
        y = _gather_from(y, y.ndim - 1)
    return y.reshape(*y.shape[:-1], *sizes)


def _gather_from(x: jax.Array, axis: int) -> jax.Array:
    sharding: Any = jax.typeof(x).sharding
    if not any(sharding.spec[axis:]):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*sharding.spec[:axis])))
