"""Takes all batches through a model in step, and quantizes each matrix as they reach it.

Every batch runs twice: through the dense model, and through the model as quantized so far. When all runs wait
at a layer, its statistics are complete, so it is quantized and they are dropped. The whole calibration costs
two forward passes, and holds one layer's Hessian at a time.

Where the batches cannot all run at once, or a layer is called again later, its statistics are held until its
last call. Layers whose statistics find no room wait for another pass, so every batch counts for every layer.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._swap.calibration.batches import Traced
from jax_nvfp4._swap.calibration.gptq import Statistics, accumulate, gptq
from jax_nvfp4._swap.calibration.pausing import Call, Run
from jax_nvfp4._swap.conversion import relative_error
from jax_nvfp4._swap.layout import Layout


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A calibrated kernel, or one of its matrices. `fitted` counts those that had the data for GPTQ."""

    weight: NVFP4Array
    largest_input: np.ndarray
    error: float
    rows: int
    fitted: int

    def facts(self, fallback: str) -> dict[str, Any]:
        """Returns the method, error and note of its line in a report."""
        count, note = self.largest_input.size, ""
        if self.fitted < count:
            note = f"too little calibration data ({self.rows} rows for {self.weight.shape[-1]} inputs)"
            note += (
                f", so {fallback} for {count - self.fitted} of its {count} matrices" if self.fitted else ""
            )
        return {"method": "gptq" if self.fitted else fallback, "error": self.error, "note": note}


class Layer:
    """A dense kernel under calibration. Its `[N, K]` matrices are numbered in row-major order.

    Args:
        largest: The magnitude that sets each matrix's second-level scale.
        grouped: Whether a call uses all the matrices along the last leading axis, as experts.
    """

    def __init__(
        self, path: str, kernel: Any, layout: Layout, largest: np.ndarray, method: str, grouped: bool
    ):
        self.path, self.kernel, self.layout, self.largest, self.method = path, kernel, layout, largest, method
        self.per_call = largest.shape[-1] if grouped else 1
        self.answer: Callable[[Call], jax.Array] | None = None
        self.done: dict[int, Outcome] = {}

    def matrices(self, index: int, count: int) -> jax.Array:
        """`count` dense matrices from `index` on. They lie in one layer of a stack."""
        stack = self.kernel.shape[: self.kernel.ndim - self.layout.ndim]
        layer, first = divmod(index, self.largest.size // math.prod(stack))
        kernel = replicated(
            self.kernel[tuple(map(int, np.unravel_index(layer, stack)))] if stack else self.kernel
        )
        return _matrices(kernel, first, self.layout, count)

    def quantize(self, index: int, statistics: Statistics | None) -> None:
        """Falls back to the plain method with fewer rows than inputs, where the Hessian is singular."""
        matrix, rows, largest = self.matrices(index, 1)[0], 0, np.float32(0)
        if statistics is not None:
            rows, largest = int(statistics.rows), np.float32(statistics.largest)
            if not jnp.isfinite(largest + jnp.trace(statistics.hessian)):
                raise ValueError(f"Calibration gave {self.path} NaN or infinite inputs. Nothing was swapped.")
        scale = specification.second_level_scale(self.largest.flat[index], self.method)
        fitted = statistics is not None and rows >= self.layout.k and jnp.trace(statistics.hessian) > 0
        weight = (
            gptq(matrix, statistics, scale)
            if fitted
            else quantize(matrix, axis=-1, method=self.method, scale=scale)
        )
        self.done[index] = Outcome(
            weight, np.asarray(largest), float(_error(matrix, weight)), rows, int(fitted)
        )

    def outcome(self) -> Outcome | None:
        """The whole kernel, or `None` if no batch reached it."""
        if not self.done:
            return None
        for index in set(range(self.largest.size)) - set(self.done):
            self.quantize(index, None)
        parts, shape = [self.done.pop(index) for index in range(self.largest.size)], self.largest.shape
        weight = jax.tree.map(
            lambda *a: jnp.stack(a).reshape(*shape, *a[0].shape), *(p.weight for p in parts)
        )
        largest = np.reshape([part.largest_input for part in parts], shape)
        return Outcome(
            weight,
            np.where(largest > 0, largest, largest.max()),  # An expert with no tokens takes its peers' range.
            math.sqrt(np.mean([part.error**2 for part in parts])),
            min(part.rows for part in parts),
            sum(part.fitted for part in parts),
        )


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

        def answer(call: Call) -> jax.Array:
            with jax.disable_jit(False):
                self._observe((call.layer, call.index), [(call, None)])
                return _multiply(call, call.layer.matrices(call.index, call.layer.per_call))

        self._expected = dict.fromkeys(layers, math.inf)
        for layer in layers:
            layer.answer = answer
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
        pairs = [(_Stream(program.run(*args)), _Stream(program.run(*args))) for program, args in batches]
        streams = [stream for pair in pairs for stream in pair]
        while site := next((stream.site for stream in streams if stream.site), None):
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

    def _observe(self, site: Site, calls: list[tuple[Call, Call | None]]) -> None:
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


class _Stream:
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


def replicated(array: Any) -> jax.Array:
    """GPTQ is sequential, so every device of a mesh does the same work on a whole matrix."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return array
    return jax.device_put(array, sharding.update(spec=PartitionSpec()))


def _inputs(calls: list[tuple[Call, Call | None]], expert: int) -> Iterator[tuple[jax.Array, Any]]:
    for ours, dense in calls:
        z = replicated(ours.x)
        if ours.group_sizes is None:
            yield z, replicated(dense.x) if dense and dense.x.shape == z.shape else None
            continue
        # The two runs route differently, so an expert's rows have no partners.
        bounds = [0, *itertools.accumulate(np.maximum(ours.group_sizes, 0).tolist())]
        start, end = bounds[expert], min(bounds[expert + 1], len(z))
        if end > start:  # Padding to a power of two keeps the number of compilations small.
            yield _rows(z, start, end, 1 << (end - start - 1).bit_length()), None


def _current(layer: Layer, first: int) -> jax.Array:
    if first not in layer.done:
        return layer.matrices(first, layer.per_call)
    return jnp.stack([dequantize(layer.done[first + i].weight) for i in range(layer.per_call)])


def _multiply(call: Call, matrices: jax.Array) -> jax.Array:
    y = _product(replicated(call.x), matrices, call.group_sizes)
    spec = jax.typeof(call.x).sharding.spec[:-1]
    return jax.device_put(y, call.x.sharding.update(spec=PartitionSpec(*spec))) if any(spec) else y  # type: ignore[attr-defined]


@jax.jit
def _product(x: jax.Array, matrices: jax.Array, group_sizes: jax.Array | None) -> jax.Array:
    kernels = matrices.astype(x.dtype).swapaxes(-1, -2)
    return x @ kernels[0] if group_sizes is None else jax.lax.ragged_dot(x, kernels, group_sizes)


@jax.jit(static_argnums=(2, 3))
def _matrices(kernel: jax.Array, first: int, layout: Layout, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(layout.fold(kernel).reshape(-1, layout.n, layout.k), first, count)


@jax.jit(static_argnums=3)
def _rows(x: jax.Array, start: int, end: int, padded: int) -> jax.Array:
    rows = start + jnp.arange(padded)
    return jnp.where((rows < end)[:, None], x[rows], 0)


_error = jax.jit(relative_error)
