"""Calibrates the weights of any JAX function: the rewriter turns their products into pauses."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._swap import arguments
from jax_nvfp4._swap.calibration.batches import in_groups, trace
from jax_nvfp4._swap.calibration.calibrator import Calibrator
from jax_nvfp4._swap.calibration.layer import Layer, Outcome, replicated
from jax_nvfp4._swap.calibration.pausing import pause
from jax_nvfp4._swap.conversion import for_power_of_two_scales, largest_magnitudes
from jax_nvfp4._swap.packed import is_packed, with_layout
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.rewrite.factors import Axis, size_of
from jax_nvfp4._swap.rewrite.functions import dense_types, rewrite
from jax_nvfp4._swap.rewrite.rows import over_stack
from jax_nvfp4._swap.rewrite.view import View
from jax_nvfp4._swap.weights import Weight

Progress = Callable[[int, int, str], None]

# Given the layers that are to pause, returns `forward(state, batch)` and its state.
MakeForward = Callable[[set[Layer]], tuple[Callable[[Any, Any], Any], Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PausingRows:
    """The `Rows` of a dense weight. It holds only their numbers, which the model slices and scans over."""

    numbers: jax.Array
    layer: Layer = dataclasses.field(metadata={"static": True})

    def matmul(self, x: jax.Array, bias: jax.Array | None, dtype: np.dtype, n: Axis) -> jax.Array:
        count, rows = self.numbers.ndim - 1, self.layer.layout.n
        if self.layer.per_call == 1:
            y = over_stack(functools.partial(pause, self.layer), count)(x, self.numbers[..., 0] // rows)
            y = self._columns(y, self.numbers.shape[-1])
        else:
            # N holds a run of rows from each expert that was gathered for the same x.
            length = size_of(factor for factor in n if factor.stride < rows)
            index = lax.expand_dims(self.numbers[..., ::length] // rows, range(count, x.ndim - 1))
            shape = *x.shape[:-1], index.shape[-1]
            inputs = jnp.broadcast_to(x[..., None, :], (*shape, x.shape[-1]))
            y = self._columns(self._by_expert(inputs, jnp.broadcast_to(index, shape)), length)
            y = y.reshape(*x.shape[:-1], self.numbers.shape[-1])
        return (y if bias is None else y + lax.expand_dims(bias, range(count, y.ndim - 1))).astype(dtype)

    def ragged_dot(self, x: jax.Array, group_sizes: jax.Array, dtype: np.dtype) -> jax.Array:
        index, count = self.numbers[:, 0] // self.layer.layout.n, self.layer.per_call
        y = pause(self.layer, x, index.min() // count * count, group_sizes, index % count)
        return self._columns(y, self.numbers.shape[-1]).astype(dtype)

    def dequantize(self) -> jax.Array:
        layout = self.layer.layout
        return layout.fold(jnp.asarray(replicated(self.layer.dense))).reshape(-1, layout.k)[self.numbers]

    def _by_expert(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """Multiplies each row by its own matrix, in one pause for all the experts of a layer."""
        index, count = index.ravel(), self.layer.per_call
        order, sizes = jnp.argsort(index), jnp.bincount((index % count).astype(np.int32), length=count)
        y = pause(self.layer, x.reshape(-1, x.shape[-1])[order], index.min() // count * count, sizes)
        return y[jnp.argsort(order)].reshape(*x.shape[:-1], -1)

    def _columns(self, y: jax.Array, length: int) -> jax.Array:
        """Takes the columns that a run of `length` rows gives, from the product by their whole matrix."""
        return y if length == y.shape[-1] else y[..., self.numbers.ravel()[:length] % y.shape[-1]]


def calibrate(
    fn: Callable[..., Any],
    params: Any,
    weights: Sequence[Weight],
    batches: Sequence[tuple[Any, ...]],
    *,
    method: str,
    memory: int,
    progress: Progress | None = None,
    largest: Mapping[Weight, np.ndarray] | None = None,
) -> tuple[dict[Weight, Outcome], str]:
    """Runs `fn(params, *batch)` on each batch, and quantizes each weight to fit the inputs that it gets.

    Args:
        weights: Those of `find_weights` to calibrate.
        largest: The magnitudes that set second-level scales, where they are not a weight's own.

    Returns:
        The outcome for each weight that the batches reach, and a line for the report.
    """
    arrays, static = arguments.split(params, is_packed)
    if not all(map(is_concrete, jax.tree.leaves(arrays))):
        raise ValueError("Calibration needs the model's weights, but these are abstract or traced.")
    layers = {}
    for w in weights:
        if w.layout and w.uses.can_be_calibrated(w.layout, w.array.shape):
            magnitudes: Any = (largest or {}).get(w)
            magnitudes = largest_magnitudes(w.name, w.array, w.layout) if magnitudes is None else magnitudes
            magnitudes = for_power_of_two_scales(magnitudes, method) if w.uses.narrowed else magnitudes
            layers[w] = Layer(w.name, w.array, w.layout, magnitudes, method, w.uses.has_experts)

    def forward(pausing: set[Layer], arrays: list[Any], batch: tuple[Any, ...]) -> None:
        arrays, everything = arguments.split(((static.filled(arrays), *batch), {}), is_packed)
        jaxpr, _ = arguments.trace(fn, everything, dense_types(arrays))
        packed = {i: with_layout("a weight", array) for i, array in enumerate(arrays) if is_packed(array)}
        views = {w.position: _view(layer, w.position) for w, layer in layers.items() if layer in pausing}
        rewrite(jaxpr, [views.get(i, array) for i, array in enumerate(arrays)], packed)

    def make_forward(pausing: set[Layer]) -> tuple[Callable[..., None], Any]:
        return functools.partial(forward, pausing), arrays

    return calibrate_layers(make_forward, layers, batches, memory, progress)


def calibrate_layers(
    make_forward: MakeForward,
    layers: Mapping[Any, Layer],
    batches: Sequence[Any],
    memory: int,
    progress: Progress | None,
) -> tuple[dict[Any, Outcome], str]:
    """Returns the outcome under the key of each layer that the batches reach, and a line for the report."""
    finished: set[Layer] = set()

    def on_quantized(layer: Layer) -> None:
        if progress and len(layer.done) == layer.largest.size and layer not in finished:
            finished.add(layer)
            progress(len(finished), len(layers), layer.path)

    try:
        note = _run(make_forward, set(layers.values()), Calibrator(memory, on_quantized), batches, memory)
        return {key: outcome for key, layer in layers.items() if (outcome := layer.outcome())}, note
    finally:
        for layer in layers.values():  # The model's own jit caches may keep these objects.
            layer.dense = layer.multiply_eagerly = None


def _run(
    make_forward: MakeForward, layers: set[Layer], calibrator: Calibrator, batches: Sequence[Any], memory: int
) -> str:
    forward, state = make_forward(layers)
    traced = trace(forward, state, batches)
    if traced is None:
        calibrator.run_eagerly(functools.partial(forward, state), batches, layers)
        how = ", one at a time: the model cannot be traced"
    elif unreachable := set().union(*(program.unreachable for program, _ in traced)):
        return _run(make_forward, layers - unreachable, calibrator, batches, memory)
    else:
        groups = in_groups(traced, memory)
        calibrator.run_traced(groups)
        how = f", in {len(groups)} groups that each fit calibration_memory" if len(groups) > 1 else ""
    passes = f" It took {calibrator.passes} passes." if calibrator.passes > 1 else ""
    return f"Calibrated on {len(batches)} batches{how}.{passes}"


def _view(layer: Layer, source: int) -> View:
    shape = layer.layout.folded_shape(layer.dense.shape)
    numbers = jnp.arange(math.prod(shape[:-1]), dtype=np.uint32).reshape(shape[:-1])
    return View.of_folded(_PausingRows(numbers, layer), layer.layout, shape, source)
