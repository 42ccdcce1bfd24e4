"""Runs a traced model one operation at a time, and pauses it at each layer.

A layer under calibration binds `pause` in place of its matmul. `run` is a generator that yields each such
call and is sent its result, so many batches can advance through a model together, whatever its structure.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jax_nvfp4._swap import walker
from jax_nvfp4._swap.report import tree_bytes


@dataclasses.dataclass(frozen=True)
class PausedProduct:
    """A layer waiting for `x [..., K]` times matrix `index`, or with `group_sizes` the experts from it on.

    `experts` says which of those each group takes, counted from `index`. Without it they go in order.
    """

    layer: Any
    x: jax.Array
    index: int
    group_sizes: jax.Array | None = None
    experts: jax.Array | None = None


Run = Generator[PausedProduct, jax.Array, list[Any]]

_pause_p = core.Primitive("nvfp4_calibration_pause")


def pause(layer: Any, x: jax.Array, index: jax.Array, *groups: jax.Array) -> jax.Array:
    """Stands for a `PausedProduct`. Outside a trace, `layer.multiply_eagerly` computes it at once."""
    return _pause_p.bind(x, index, *groups, layer=layer)


def _call(x: jax.Array, index: jax.Array, *groups: jax.Array, layer: Any) -> PausedProduct:
    return PausedProduct(layer, jnp.asarray(x), int(index), *groups)


@_pause_p.def_abstract_eval
def _result(x: Any, *_: Any, layer: Any) -> Any:
    sharding = x.sharding.update(spec=PartitionSpec(*x.sharding.spec[:-1], None))
    return x.update(shape=(*x.shape[:-1], layer.layout.n), sharding=sharding, weak_type=False)


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], *, layer: Any) -> tuple[jax.Array, int]:
    if len(args) == 2 and axes[0] is not None and axes[1] is None:
        return pause(layer, jnp.moveaxis(args[0], axes[0], 0), args[1]), 0
    pairs = list(zip(args, axes, strict=True))
    size = next(a.shape[axis] for a, axis in pairs if axis is not None)
    slices = ([a if axis is None else jnp.moveaxis(a, axis, 0)[i] for a, axis in pairs] for i in range(size))
    return jnp.stack([pause(layer, *operands) for operands in slices]), 0


_pause_p.def_impl(lambda *args, layer: layer.multiply_eagerly(_call(*args, layer=layer)))
batching.primitive_batchers[_pause_p] = _batch


class Program:
    """A jaxpr, and what is known about its pauses before it runs.

    Attributes:
        calls: How often each layer is called, at most. Infinite inside a `while`.
        unreachable: The layers inside something that `run` cannot enter, such as `shard_map`.
        held_bytes: The most that a run holds while it is paused, beside its arguments.
    """

    def __init__(self, jaxpr: Any):
        self._jaxpr, jaxpr = jaxpr, walker.unclosed(jaxpr)
        self._slices: dict[int, tuple[int, Any, Any]] = {}
        self._inner: dict[int, Program] = {}  # By the id of each jaxpr in an equation that pauses.
        self.calls: dict[Any, float] = collections.defaultdict(float)
        self.unreachable: set[Any] = set()
        self.held_bytes = 0

        live: dict[Any, int] = {}
        for eqn, released in zip(jaxpr.eqns, walker.released_after(jaxpr), strict=True):
            if eqn.primitive is _pause_p:
                self.calls[eqn.params["layer"]] += 1
                self.held_bytes = max(self.held_bytes, sum(live.values()))
            for program in self._look_inside(eqn):
                self.held_bytes = max(self.held_bytes, sum(live.values()) + program.held_bytes)
            live.update({v: tree_bytes(v.aval) for v in eqn.outvars if hasattr(v.aval, "shape")})
            for variable in released:
                live.pop(variable, None)

    def run(self, *args: Any) -> Run:
        """Yields each pause, and returns the jaxpr's results."""
        steps, results = walker.walk(self._jaxpr, args), None
        del args
        while True:
            try:
                eqn, operands = steps.send(results)  # type: ignore[arg-type]
            except StopIteration as end:
                return end.value
            if eqn.primitive is _pause_p:
                results = [(yield _call(*operands, **eqn.params))]
            elif self._pauses_inside(eqn):
                results = yield from self._enter(eqn, operands)
            else:
                with walker.context_of(eqn):
                    results = walker.bind(eqn, operands)

    def _look_inside(self, eqn: Any) -> list["Program"]:
        inner = {id(jaxpr): Program(jaxpr) for jaxpr in walker.inner_jaxprs(eqn)}
        programs = [program for program in inner.values() if program.calls]
        name = eqn.primitive.name
        repeats = eqn.params["length"] if name == "scan" else math.inf if name == "while" else 1
        can_enter = repeats and name in (*walker.CALLS, "scan", "cond", "while")
        for program in programs:
            self._inner |= inner
            self.unreachable.update(program.unreachable if can_enter else program.calls)
            for layer, count in program.calls.items():
                self.calls[layer] += count * repeats
        return programs

    def _pauses_inside(self, eqn: Any) -> bool:
        programs = (self._inner.get(id(jaxpr)) for jaxpr in walker.inner_jaxprs(eqn))
        return any(program and program.calls for program in programs)

    def _enter(self, eqn: Any, args: list[Any]) -> Run:
        name = eqn.primitive.name
        if name == "cond":
            return (yield from self._inner[id(eqn.params["branches"][int(args[0])])].run(*args[1:]))
        if name == "while":
            test, body = (self._inner[id(eqn.params[key])] for key in ("cond_jaxpr", "body_jaxpr"))
            test_constants, body_constants, carry = walker.while_operands(eqn, args)
            while jnp.any(active := (yield from test.run(*test_constants, *carry))[0]):
                carry = walker.advance(active, (yield from body.run(*body_constants, *carry)), carry)
            return carry
        body = self._inner[id(walker.body_of(eqn))]
        return (yield from body._scan(eqn, args) if name == "scan" else body.run(*args))

    def _scan(self, eqn: Any, args: list[Any]) -> Run:
        constants, carry, xs = walker.scan_operands(eqn, args)
        direction, count = -1 if eqn.params["reverse"] else 1, len(carry)
        ys = []
        for step in range(eqn.params["length"])[::direction]:
            results = yield from self.run(*constants, *carry, *map(functools.partial(self._slice, step), xs))
            carry = results[:count]
            ys.append(results[count:])
        self._slices.clear()
        return [*carry, *(jnp.stack(y[::direction]) for y in zip(*ys, strict=True))]

    def _slice(self, step: int, stacked: Any) -> Any:
        """One step's share. Runs that are paused in the same step hold one copy of its weights."""
        if id(stacked) not in self._slices or self._slices[id(stacked)][0] != step:
            self._slices[id(stacked)] = step, stacked[step], stacked  # Holding it keeps its id its own.
        return self._slices[id(stacked)][1]
