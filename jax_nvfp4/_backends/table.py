"""The table of implementations, and the choice among them for a problem and a device.

Each other module of this folder is one implementation. It joins the table by defining `BACKEND`, for
`matmul` and `ragged_dot`, `GRADIENT`, for their transposes, or `CODEC`, for `quantize` and `dequantize`.
"""

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from typing import Any

from jax_nvfp4._backends import xla
from jax_nvfp4._backends.common import planner
from jax_nvfp4._backends.common.gradient import Gradient
from jax_nvfp4._backends.common.interface import FORCED, Backend, Codec, Gpu, Plan, Problem
from jax_nvfp4._format.fusion import AFTER, BEFORE, fusable


def _collect(attribute: str) -> dict[str, Any]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    found = [getattr(module, attribute) for module in modules if hasattr(module, attribute)]
    return {one.name: one for one in sorted(found, key=lambda one: one.priority)}


BACKENDS: dict[str, Backend] = _collect("BACKEND")
GRADIENTS: dict[str, Gradient] = _collect("GRADIENT")
CODECS: dict[str, Codec] = _collect("CODEC")


def names_for(kind: str) -> list[str]:
    """The backends that take this kind of `Problem`."""
    return [name for name, backend in BACKENDS.items() if kind in backend.kinds]


def check_shape(implementation: str | None, problem: Problem) -> None:
    """Raises if a forced backend cannot take this problem on any device."""
    if implementation is not None:
        taken = BACKENDS[implementation].quantize_x
        if problem.quantized_x not in taken:
            _refuse(implementation, "it needs " + " or ".join(f"quantize_x={value!r}" for value in taken))
        for launch in problem.launches():
            _refuse(implementation, BACKENDS[implementation].shape_obstacle(launch))


def plan(problem: Problem, gpu: Gpu | None, implementation: str | None = None) -> Plan:
    """Plans a product. Raises if a forced backend cannot run it."""
    if implementation is not None:
        _refuse(implementation, BACKENDS[implementation].device_obstacle(gpu))
        check_shape(implementation, problem)
    if problem.is_empty:
        return Plan(xla.BACKEND.name, "the product is empty")
    if implementation is not None:
        return dataclasses.replace(_plan_on(BACKENDS[implementation], problem, gpu), reason=FORCED)

    plans: list[Plan] = []
    passed_over: list[str] = []
    for backend in _candidates(problem, gpu):
        causes = (backend.shape_obstacle(one) or backend.drawback(one) for one in problem.launches())
        if cause := next(filter(None, causes), None):
            passed_over += [] if plans else [f"not {backend.name}: {cause}"]
        else:
            plans.append(_plan_on(backend, problem, gpu))
    best = _best(plans)
    return (
        dataclasses.replace(best, reason=f"{best.reason} ({'; '.join(passed_over)})") if passed_over else best
    )


def plan_gradient(problem: Problem, gpu: Gpu | None, implementation: str | None = None) -> Plan:
    """Plans a transposed product. A forced implementation is that of a forward product, which has run."""
    if problem.is_empty:
        return Plan(xla.GRADIENT.name, "the product is empty")
    if implementation is not None:
        return Plan(implementation, FORCED)
    fitting = (
        one for one in GRADIENTS.values() if not (one.device_obstacle(gpu) or one.shape_obstacle(problem))
    )
    return _best([one.plan(problem, gpu) for one in fitting])


def _best(plans: list[Plan]) -> Plan:
    """The first, unless it has an estimate and a later one's is lower."""
    if plans[0].microseconds is None:
        return plans[0]
    return min((one for one in plans if one.microseconds is not None), key=lambda one: one.microseconds or 0)


def _candidates(problem: Problem, gpu: Gpu | None) -> list[Backend]:
    """The backends that this device may be given for this kind of problem, whatever its sizes."""
    return [
        backend
        for backend in map(BACKENDS.__getitem__, names_for(problem.kind))
        if problem.quantized_x in backend.quantize_x
        and not backend.device_obstacle(gpu)
        and backend.is_default_on(gpu)
    ]


def _plan_on(backend: Backend, problem: Problem, gpu: Gpu | None) -> Plan:
    """Plans the backend's first launch, with the time of all of them and of the plain JAX around them."""
    if not problem.forms:
        return backend.plan(problem, gpu)
    kept = fusable(problem.forms, backend.fuses(problem, gpu))
    plans = [backend.plan(launch, gpu) for launch in problem.launches(kept)]
    if plans[0].microseconds is None:
        return dataclasses.replace(plans[0], fused=kept)

    plain, passes = problem.forms - kept, []
    if plain & BEFORE:  # It reads and writes x, unless only the gain needs its offset.
        passes.append(0 if plain & BEFORE == {"norm_offset"} else 2 * problem.k * problem.x_dtype.itemsize)
    if plain & AFTER:  # The products go through memory in float32.
        passes.append(8 * problem.n)
    time = sum(planner.pass_microseconds(problem.m * row_bytes) for row_bytes in passes)
    return dataclasses.replace(
        plans[0], fused=kept, microseconds=time + sum(one.microseconds or 0 for one in plans)
    )


def fuses_stack(single: Problem, count: Any, gpu: Gpu | None, implementation: str | None) -> bool:
    """Whether `count` such products, each with its own weight, should be one launch."""
    stacked = dataclasses.replace(single, m=count * single.m, kind="stacked", groups=count)
    if stacked.is_empty or "stacked" not in BACKENDS[plan(single, gpu, implementation).implementation].kinds:
        return False
    if implementation:
        return not BACKENDS[implementation].shape_obstacle(stacked)
    return any(
        not (one.shape_obstacle(stacked) or one.drawback(stacked)) for one in _candidates(stacked, gpu)
    )


def codec_for(gpu: Gpu | None, implementation: str | None, *, empty: bool = False) -> Codec:
    """The codec for this device, or for arrays that are `empty`. Raises if a forced one cannot run."""
    if implementation is not None:
        _refuse(implementation, CODECS[implementation].device_obstacle(gpu))
    if empty:
        return xla.CODEC
    if implementation is not None:
        return CODECS[implementation]
    return next(codec for codec in CODECS.values() if not codec.device_obstacle(gpu))


def _refuse(implementation: str, obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"implementation={implementation!r} cannot run this call: {obstacle}")
