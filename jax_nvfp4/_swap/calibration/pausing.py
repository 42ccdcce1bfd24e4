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

from jax_nvfp4._swap.report import tree_bytes

# These evaluate their one jaxpr once, on their own operands.
_CALLS = ("jit", "closed_call", "call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True)
class Call:
    """A layer waiting for `x [..., K]` times matrix `index`, or with `group_sizes` the experts from it on."""

    layer: Any
    x: jax.Array
    index: int
    group_sizes: jax.Array | None = None


Run = Generator[Call, jax.Array, list[Any]]

_pause_p = core.Primitive("nvfp4_calibration_pause")


def pause(layer: Any, x: jax.Array, index: jax.Array, *group_sizes: jax.Array) -> jax.Array:
    """Stands for the product. Outside a trace there is nothing to pause, and `layer.answer` gives it."""
    return _pause_p.bind(x, index, *group_sizes, layer=layer)


def _call(x: jax.Array, index: jax.Array, *group_sizes: jax.Array, layer: Any) -> Call:
    return Call(layer, jnp.asarray(x), int(index), *group_sizes)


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


_pause_p.def_impl(lambda *args, layer: layer.answer(_call(*args, layer=layer)))
batching.primitive_batchers[_pause_p] = _batch


class Program:
    """A jaxpr, and what is known about its pauses before it runs.

    Attributes:
        calls: How often each layer is called, at most. Infinite inside a `while`.
        hidden: The layers inside something that `run` cannot enter, such as `shard_map`.
        held_bytes: The most that a run holds while it is paused, beside its arguments.
    """

    def __init__(self, jaxpr: Any):
        self._consts = getattr(jaxpr, "consts", ())
        self._jaxpr = jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        self._slices: dict[int, tuple[int, Any, Any]] = {}
        self._last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
        self._last_use.update(dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns)))
        self._inner: dict[int, dict[str, list[Program]]] = {}
        self.calls: dict[Any, float] = collections.defaultdict(float)
        self.hidden: set[Any] = set()
        self.held_bytes = 0

        live: dict[Any, int] = {}
        for i, eqn in enumerate(jaxpr.eqns):
            if eqn.primitive is _pause_p:
                self.calls[eqn.params["layer"]] += 1
                self.held_bytes = max(self.held_bytes, sum(live.values()))
            for program in self._look_inside(i, eqn):
                self.held_bytes = max(self.held_bytes, sum(live.values()) + program.held_bytes)
            live.update({v: tree_bytes(v.aval) for v in eqn.outvars if hasattr(v.aval, "shape")})
            for v in self._dead_after(i, eqn):
                live.pop(v, None)

    def run(self, *args: Any) -> Run:
        """Yields each pause, and returns the jaxpr's results."""
        variables = (*self._jaxpr.constvars, *self._jaxpr.invars)
        pairs = zip(variables, (*self._consts, *args), strict=True)
        values = {v: value for v, value in pairs if v in self._last_use}
        del args, pairs

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in atoms]

        for i, eqn in enumerate(self._jaxpr.eqns):
            if eqn.primitive is _pause_p:
                results = [(yield _call(*read(eqn.invars), **eqn.params))]
            elif i in self._inner:
                results = yield from self._enter(eqn, self._inner[i], read(eqn.invars))
            else:
                with eqn.ctx.manager:
                    results = eqn.primitive.bind(
                        *read(eqn.invars), **eqn.primitive.get_bind_params(eqn.params)
                    )
                results = results if eqn.primitive.multiple_results else [results]
            values.update(zip(eqn.outvars, results, strict=True))
            del results
            for v in self._dead_after(i, eqn):
                values.pop(v, None)
        return read(self._jaxpr.outvars)

    def _dead_after(self, i: int, eqn: Any) -> list[Any]:
        return [v for v in (*_variables(eqn.invars), *eqn.outvars) if self._last_use.get(v, i) == i]

    def _look_inside(self, i: int, eqn: Any) -> list["Program"]:
        inner = {name: [Program(jaxpr) for jaxpr in _jaxprs(value)] for name, value in eqn.params.items()}
        programs = [program for group in inner.values() for program in group if program.calls]
        name = eqn.primitive.name
        repeats = eqn.params["length"] if name == "scan" else math.inf if name == "while" else 1
        if not repeats:
            self.hidden.update(*(program.calls for program in programs))
        for program in programs:
            self._inner[i] = inner
            self.hidden.update(
                program.hidden if name in (*_CALLS, "scan", "cond", "while") else program.calls
            )
            for layer, count in program.calls.items():
                self.calls[layer] += count * repeats
        return programs

    def _enter(self, eqn: Any, inner: dict[str, list["Program"]], args: list[Any]) -> Run:
        name = eqn.primitive.name
        if name == "cond":
            return (yield from inner["branches"][int(args[0])].run(*args[1:]))
        if name == "while":
            a, b = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
            carry = args[b:]
            while (yield from inner["cond_jaxpr"][0].run(*args[:a], *carry))[0]:
                carry = yield from inner["body_jaxpr"][0].run(*args[a:b], *carry)
            return carry
        (body,) = (program for group in inner.values() for program in group)
        return (yield from body._scan(eqn, args) if name == "scan" else body.run(*args))

    def _scan(self, eqn: Any, args: list[Any]) -> Run:
        # What is scanned over has one axis more outside the body than inside.
        def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        end, count = unscanned(eqn.invars, self._jaxpr.invars), unscanned(eqn.outvars, self._jaxpr.outvars)
        constants, carry, xs = args[: end - count], args[end - count : end], args[end:]
        direction = -1 if eqn.params["reverse"] else 1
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


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _jaxprs(value: Any) -> list[Any]:
    return [v for v in (value if isinstance(value, tuple) else (value,)) if hasattr(v, "eqns")]
