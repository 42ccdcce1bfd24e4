"""Takes all batches through a model in step, and quantizes each matrix as they reach it.

Every batch runs twice: through the dense model, and through the model as quantized so far. When all runs wait
at a layer, its statistics are complete, so it is quantized and they are dropped. The whole calibration costs
two forward passes, and holds one layer's Hessian at a time.

Where the batches cannot all run at once, or a layer is called again later, its statistics are held until its
last call. Layers whose statistics find no room wait for another pass, so every batch counts for every layer.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._swap.calibration.batches import Traced
from jax_nvfp4._swap.calibration.gptq import Statistics, accumulate
from jax_nvfp4._swap.calibration.layer import Layer, replicated
from jax_nvfp4._swap.calibration.pausing import PausedProduct, Run

# A layer, and the first of the matrices that a call multiplies by.
Site = tuple[Layer, int]


class Calibrator:
    """Gathers statistics and quantizes layers, holding at most `memory` bytes of statistics, or one layer's.

    Attributes:
        passes: How many times the batches have gone through the model.
    """

    def __init__(self, memory: int, on_quantized: Callable[[Layer], None]):
        self._memory, self._on_quantized = memory, on_quantized
        self.passes = 0
        self._expected: dict[Layer, float] = {}  # Calls of each matrix, if those of a stack are used alike.
        self._overused: set[Site] = set()  # Matrices that turned out to have more calls than that.
        # These three describe the current pass.
        self._seen: collections.Counter[Site] = collections.Counter()
        self._held: dict[Site, list[Statistics]] = {}
        self._postponed: set[Site] = set()

    def run_traced(self, groups: Sequence[Sequence[Traced]]) -> None:
        """Quantizes every layer that the batches reach. The batches of a group run together."""
        calls: dict[Layer, float] = collections.defaultdict(float)
        for program, _ in itertools.chain.from_iterable(groups):
            for layer, count in program.calls.items():
                calls[layer] += count
        self._expected = {layer: n * layer.per_call / layer.largest.size for layer, n in calls.items()}
        self._run_passes(self._run_together, groups)

    def run_eagerly(self, forward: Callable[[Any], Any], batches: Sequence[Any], layers: set[Layer]) -> None:
        """Serves a model that cannot be traced, and so runs one batch at a time, dense throughout."""

        def multiply_eagerly(call: PausedProduct) -> jax.Array:
            with jax.disable_jit(False):
                self._observe((call.layer, call.index), [(call, None)])
                return _multiply(call, call.layer.matrices(call.index, call.layer.per_call))

        self._expected = dict.fromkeys(layers, math.inf)
        for layer in layers:
            layer.multiply_eagerly = multiply_eagerly
        self._run_passes(jax.disable_jit()(forward), batches)

    def _run_passes(self, run: Callable[[Any], Any], items: Sequence[Any]) -> None:
        while not self.passes or self._postponed:
            self.passes += 1
            self._seen.clear()
            self._postponed.clear()
            for item in items:
                run(item)
            for site in list(self._held):
                self._quantize(site, self._held.pop(site))

    def _run_together(self, batches: Sequence[Traced]) -> None:
        pairs = [
            (_PausedRun(program.run(*args)), _PausedRun(program.run(*args))) for program, args in batches
        ]
        runs = [run for pair in pairs for run in pair]
        while site := next((run.site for run in runs if run.site), None):
            self._observe(
                site, [(z.call, x.call if x.site == site else None) for z, x in pairs if z.site == site]
            )
            if all(len(layer.done) == layer.largest.size for layer in self._expected):
                break
            layer, index = site
            for side, matrices in enumerate((_current(*site), layer.matrices(index, layer.per_call))):
                for pair in pairs:
                    if pair[side].site == site:
                        pair[side].resume(_multiply(pair[side].call, matrices))

    def _observe(self, site: Site, calls: list[tuple[PausedProduct, PausedProduct | None]]) -> None:
        layer, first = site
        if not calls or site in self._postponed:
            return
        if first in layer.done:
            if site in self._seen:  # It was quantized in this very pass, without these calls.
                for index in range(first, first + layer.per_call):
                    del layer.done[index]
                self._overused.add(site)
                self._postponed.add(site)
            return
        self._seen[site] += len(calls)
        complete = site not in self._overused and self._seen[site] >= self._expected[layer]
        if not complete and site not in self._held and not self._has_room(layer):
            self._postponed.add(site)
            return
        earlier = self._held.pop(site, None)

        def updated(expert: int) -> Statistics:
            statistics = earlier[expert] if earlier else Statistics.empty(layer.layout.k)
            for z, x in _inputs(calls, expert):
                statistics = accumulate(statistics, z, x)
            return statistics

        # Lazily, so that a complete layer of experts holds one expert's statistics at a time.
        statistics = map(updated, range(layer.per_call))
        if complete:
            self._quantize(site, statistics)
        else:
            self._held[site] = list(statistics)

    def _has_room(self, layer: Layer) -> bool:
        layers = [layer, *(held for held, _ in self._held)]
        return not self._held or sum(8 * x.per_call * x.layout.k**2 for x in layers) <= self._memory

    def _quantize(self, site: Site, statistics: Iterable[Statistics]) -> None:
        layer, first = site
        for index, of_matrix in enumerate(statistics, first):
            layer.quantize(index, of_matrix)
        self._on_quantized(layer)


class _PausedRun:
    """A run, and the call that it waits at."""

    call: Any

    def __init__(self, run: Run):
        self._run = run
        self.resume(None)

    def resume(self, result: Any) -> None:
        try:
            self.call = self._run.send(result)
            self.call.x.block_until_ready()  # Otherwise every batch's temporaries could be in flight at once.
        except StopIteration:
            self.call = None

    @property
    def site(self) -> tuple[Layer, int] | None:
        return self.call and (self.call.layer, self.call.index)


def _inputs(
    calls: list[tuple[PausedProduct, PausedProduct | None]], expert: int
) -> Iterator[tuple[jax.Array, Any]]:
    for ours, dense in calls:
        z = replicated(ours.x)
        if ours.group_sizes is None:
            yield z, replicated(dense.x) if dense and dense.x.shape == z.shape else None
            continue
        # The two runs route differently, so an expert's rows have no partners.
        bounds = [0, *itertools.accumulate(np.maximum(ours.group_sizes, 0).tolist())]
        for group in [expert] if ours.experts is None else np.flatnonzero(np.asarray(ours.experts) == expert):
            start, end = bounds[group], min(bounds[group + 1], len(z))
            if end > start:  # Padding to a power of two keeps the number of compilations small.
                yield _rows(z, start, end, 1 << (end - start - 1).bit_length()), None


def _current(layer: Layer, first: int) -> jax.Array:
    if first not in layer.done:
        return layer.matrices(first, layer.per_call)
    return jnp.stack([dequantize(layer.done[first + i].weight) for i in range(layer.per_call)])


def _multiply(call: PausedProduct, matrices: jax.Array) -> jax.Array:
    y = _product(replicated(call.x), matrices, call.group_sizes, replicated(call.experts))
    spec = jax.typeof(call.x).sharding.spec[:-1]
    return jax.device_put(y, call.x.sharding.update(spec=PartitionSpec(*spec))) if any(spec) else y  # type: ignore[attr-defined]


@jax.jit
def _product(
    x: jax.Array, matrices: jax.Array, group_sizes: jax.Array | None, experts: jax.Array | None
) -> jax.Array:
    kernels = (matrices if experts is None else matrices[experts]).astype(x.dtype).swapaxes(-1, -2)
    return x @ kernels[0] if group_sizes is None else jax.lax.ragged_dot(x, kernels, group_sizes)


@jax.jit(static_argnums=3)
def _rows(x: jax.Array, start: int, end: int, padded: int) -> jax.Array:
    rows = start + jnp.arange(padded)
    return jnp.where((rows < end)[:, None], x[rows], 0)
