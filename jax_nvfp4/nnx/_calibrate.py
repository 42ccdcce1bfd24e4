"""Calibration of an NNX model: a copy of it is traced with kernels that pause."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4._swap.calibration.calibrator import Calibrator, Layer, Outcome, replicated
from jax_nvfp4._swap.calibration.pausing import Program, pause
from jax_nvfp4._swap.contraction import over_batch
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.report import format_bytes
from jax_nvfp4.nnx._kernel import Kernel, Packed
from jax_nvfp4.nnx._layers import DenseExperts
from jax_nvfp4.nnx._survey import Target, survey

# What tracing raises where Python code needs an array's values, or a batch holds something that is no array.
_UNTRACEABLE = (TypeError, jax.errors.NonConcreteBooleanIndexError, jax.errors.UnexpectedTracerError)


class _PausingKernel(Kernel):
    """Holds only its matrices' numbers, which the model stacks, maps and scans as it would the kernel."""

    def __init__(self, layer: Layer):
        self.layer, self.layout, self.dtype = layer, layer.layout, layer.kernel.dtype
        self.indices = Packed(jnp.arange(layer.largest.size, dtype=jnp.int32).reshape(layer.largest.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.unfolded_shape((*self.indices.shape, self.layout.n, self.layout.k))

    def multiply(self, x: jax.Array, bias: jax.Array | None, out_dtype: Any = None) -> jax.Array:
        def one(x: jax.Array, bias: jax.Array | None, index: jax.Array) -> jax.Array:
            y = pause(self.layer, x, index)
            return (y if bias is None else y + bias).astype(out_dtype or x.dtype)

        return over_batch(one, self.layout)(x, bias, self.indices[...])

    def multiply_groups(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return pause(self.layer, x, self.indices[0], group_sizes)

    def rows(self, indices: jax.Array, dtype: Any) -> jax.Array:
        return jnp.take(self.dense(), indices, axis=0).astype(dtype)

    def dense(self) -> jax.Array:
        kernel = replicated(self.layer.kernel)
        if kernel.shape == self.shape:
            return kernel
        matrices = self.layout.fold(kernel).reshape(-1, self.layout.n, self.layout.k)
        return self.layout.unfold(jnp.asarray(matrices)[self.indices[...]])


def calibrate(
    model: Any,
    largest: dict[Target, Any],
    batches: Iterable[Any],
    *,
    method: str,
    memory: int,
    progress: Callable[[int, int, str], None] | None,
) -> tuple[dict[Target, Outcome], str]:
    """The calibrated weight of each target that the batches reach, and a line for the report.

    `model` is only read.
    """
    if not all(is_concrete(target.kernel.get_value()) for target in largest):
        raise ValueError("Calibration needs the model's weights, but this one is abstract or traced.")
    if (isinstance(batches, jax.Array | np.ndarray) and batches.ndim < 2) or isinstance(batches, str | dict):
        raise TypeError(
            "calibration takes an iterable of batches for model(batch). Put a single one in a list."
        )
    remaining = iter(batches)
    first = list(itertools.islice(remaining, 1))
    if not first:
        raise ValueError("calibration holds no batch. A generator is empty after its first use.")

    layers = {
        t: Layer(
            t.path, t.kernel.get_value(), t.layout, largest[t], method, isinstance(t.layers[0], DenseExperts)
        )
        for t in largest
    }
    finished = itertools.count(1)

    def on_quantized(layer: Layer) -> None:
        if progress and len(layer.done) == layer.largest.size:
            progress(next(finished), len(layers), layer.path)

    try:
        calibrator = Calibrator(memory, on_quantized)
        note = _run(model, set(layers.values()), calibrator, first[0], remaining, memory)
        calibrator.finish()
        return {target: outcome for target, layer in layers.items() if (outcome := layer.outcome())}, note
    finally:
        for layer in layers.values():  # The model's own jit caches may keep these objects.
            layer.kernel = layer.answer = None


def _run(
    model: Any, layers: set[Layer], calibrator: Calibrator, first: Any, rest: Iterator[Any], memory: int
) -> str:
    copy = _Copy(model, layers)
    batches = itertools.chain([first], rest)
    try:
        if hidden := copy.program(first).hidden:
            copy = _Copy(model, layers - hidden)
    except _UNTRACEABLE:
        copy.traceable = False
    if not copy.traceable:
        for layer in layers:
            layer.answer = calibrator.answer
        count = sum(1 for _ in map(copy.run_eagerly, batches))
        return f"Calibrated on {count} batches, one at a time: the model cannot be traced."

    taken: list[tuple[Program, list[Any]]] = []
    held, note = 0, ""
    for batch in batches:
        program = copy.program(batch)
        held += 2 * program.held_bytes
        if taken and held > memory:
            note = f" More would hold over {format_bytes(memory)}: raise calibration_memory to use the rest."
            warnings.warn(f"Calibration uses only the first {len(taken)} batches.{note}", stacklevel=4)
            break
        # A loader may refill one buffer for every batch.
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in jax.tree.leaves(batch)]
        taken.append((program, [*jax.tree.leaves(copy.state), *leaves]))
    calibrator.run_together(taken)
    return f"Calibrated on {len(taken)} batches.{note}"


class _Copy:
    """The model with pausing kernels. Calling it changes none of the original's state."""

    def __init__(self, model: Any, layers: set[Layer]):
        copy, by_path = nnx.clone(model, graph=True), {layer.path: layer for layer in layers}
        for target in survey(copy):
            if target.path in by_path:
                target.install(_PausingKernel(by_path[target.path]))
        self.graphdef, self.state = nnx.split(copy, graph=True)
        self.traceable = True
        self._programs: dict[Any, Program] = {}

    def program(self, batch: Any) -> Program:
        leaves, structure = jax.tree.flatten(batch)
        key = structure, tuple(map(jax.typeof, leaves))
        if key not in self._programs:
            self._programs[key] = Program(
                jax.make_jaxpr(lambda *args: self._forward(*args))(self.state, batch)
            )
        return self._programs[key]

    def run_eagerly(self, batch: Any) -> None:
        with jax.disable_jit():
            self._forward(self.state, batch)

    def _forward(self, state: Any, batch: Any) -> None:
        nnx.merge(self.graphdef, state, copy=True)(batch)
