"""Calibration of an NNX model's stock layers, which needs no example input and no traceable model.

A copy of the model runs with weights that pause.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4._swap.calibration.functions import calibrate_layers
from jax_nvfp4._swap.calibration.layer import Layer, Outcome, replicated
from jax_nvfp4._swap.calibration.pausing import pause
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.rewrite.rows import over_stack
from jax_nvfp4.nnx._layers import DenseExperts
from jax_nvfp4.nnx._param import SwappedParam
from jax_nvfp4.nnx._placement import Packed
from jax_nvfp4.nnx._survey import Parameter, survey


class _PausingParam(SwappedParam):
    """Holds only its matrices' numbers, which the model stacks, maps and scans as it would the weight."""

    def __init__(self, layer: Layer):
        self.layer, self.layout, self.dtype = layer, layer.layout, layer.dense.dtype
        self.indices = Packed(jnp.arange(layer.largest.size, dtype=jnp.int32).reshape(layer.largest.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.unfolded_shape((*self.indices.shape, self.layout.n, self.layout.k))

    def multiply(self, x: jax.Array, bias: jax.Array | None, out_dtype: Any = None) -> jax.Array:
        def one(x: jax.Array, bias: jax.Array | None, index: jax.Array) -> jax.Array:
            y = pause(self.layer, x, index)
            return (y if bias is None else y + bias).astype(out_dtype or x.dtype)

        return over_stack(one, len(self.layout.batch))(x, bias, self.indices[...])

    def multiply_groups(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return pause(self.layer, x, self.indices[0], group_sizes)

    def rows(self, indices: jax.Array, dtype: Any) -> jax.Array:
        return jnp.take(self.dense(), indices, axis=0).astype(dtype)

    def dense(self) -> jax.Array:
        kernel = replicated(self.layer.dense)
        if kernel.shape == self.shape:
            return kernel
        matrices = self.layout.fold(kernel).reshape(-1, self.layout.n, self.layout.k)
        return self.layout.unfold(jnp.asarray(matrices)[self.indices[...]])


def calibrate_stock_layers(
    model: Any,
    largest: dict[Parameter, Any],
    batches: Sequence[Any],
    *,
    method: str,
    memory: int,
    progress: Callable[[int, int, str], None] | None,
) -> tuple[dict[Parameter, Outcome], str]:
    """Returns the calibrated weight of each parameter that the batches reach, and a line for the report.

    `model` is only read.
    """
    if not all(is_concrete(parameter.holder.get_value()) for parameter in largest):
        raise ValueError("Calibration needs the model's weights, but this one is abstract or traced.")

    layers = {
        p: Layer(
            p.path, p.holder.get_value(), p.layout, largest[p], method, isinstance(p.layers[0], DenseExperts)
        )
        for p in largest
    }
    return calibrate_layers(functools.partial(_with_pausing_params, model), layers, batches, memory, progress)


def _with_pausing_params(model: Any, layers: set[Layer]) -> tuple[Callable[[Any, Any], None], Any]:
    """Returns `forward(state, batch)` and the state of a copy. Calling it changes nothing in `model`."""
    copy, by_path = nnx.clone(model, graph=True), {layer.path: layer for layer in layers}
    for parameter in survey(copy):
        if parameter.path in by_path:
            parameter.install(_PausingParam(by_path[parameter.path]))
    graphdef, state = nnx.split(copy, graph=True)
    return lambda state, batch: nnx.merge(graphdef, state, copy=True)(batch), state
