"""Learns how a Linen model uses each kernel, by tracing one call with a probe in the kernel's place."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import struct, traverse_util
from flax.core import meta

from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4.linen._layers import is_stock_call, layout_of
from jax_nvfp4.linen._variables import Path, Swap, stack_first, value_of

# These compute with a function of their inner layer's parameters.
_REPARAMETERIZERS = (nn.WeightNorm, nn.SpectralNorm)


class _TraceAgain(Exception):
    """Some kernels have turned out to need no probe, and to break with one."""


@dataclasses.dataclass(eq=False)
class _Uses:
    """What the trace did with one kernel. Being new to every cache, it also makes `nn.jit` trace again."""

    forms: set[tuple[Layout, tuple[int, ...]]] = dataclasses.field(default_factory=set)
    obstacle: str | None = None
    in_layer: bool = False


class _Probe(struct.PyTreeNode, meta.AxisMetadata):
    value: Any
    uses: _Uses = struct.field(pytree_node=False)
    stack_axes: tuple[int, ...] = struct.field(pytree_node=False, default=())

    def unbox(self) -> Any:
        if not self.uses.in_layer:
            self.uses.obstacle = self.uses.obstacle or "no Dense, DenseGeneral or Einsum alone uses it"
        return self.value

    __jax_array__ = unbox

    def __getattr__(self, name: str) -> Any:
        if name not in ("T", "mT", "shape", "dtype", "ndim", "astype", "reshape", "transpose"):
            return object.__getattribute__(self, name)
        return getattr(self.unbox(), name)

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=val)

    def remove_axis(self, index: int, params: Any) -> "_Probe":
        return self.replace(stack_axes=(*self.stack_axes, index))

    def add_axis(self, index: int, params: Any) -> "_Probe":
        return self.replace(stack_axes=self.stack_axes[:-1])


def survey(trace: Callable[[Any], None], variables: Mapping[str, Any]) -> dict[Path, Swap | str]:
    """For each matrix in `params`, how to swap it or why it stays. `trace(variables)` traces the model."""
    params = traverse_util.flatten_dict(variables.get("params", {}))
    weights = {
        path: value_of(value)
        for path, value in params.items()
        if path[-1] not in ("bias", "scale") and len(getattr(value_of(value), "shape", ())) > 1
    }
    uses = {path: _Uses() for path in weights if path[-1] == "kernel"}

    def observe(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, _REPARAMETERIZERS):
            _withdraw_probes(context.module)
        probe = context.module.get_variable("params", "kernel") if is_stock_call(context) else None
        if not isinstance(probe, _Probe):
            return proceed(*args, **kwargs)
        try:
            probe.uses.forms.add(
                (layout_of(context.module, probe.value.shape, *args, **kwargs), probe.stack_axes)
            )
        except UnsupportedLayerError as reason:
            probe.uses.obstacle = str(reason)
        probe.uses.in_layer = True
        result = proceed(*args, **kwargs)
        probe.uses.in_layer = False
        return result

    while True:
        probes = {path: _Probe(weights[path], uses[path]) for path in uses if not uses[path].obstacle}
        with contextlib.suppress(_TraceAgain), nn.intercept_methods(observe):
            trace({**variables, "params": traverse_util.unflatten_dict(params | probes)})
            return {path: _decide(kernel, uses.get(path)) for path, kernel in weights.items()}


def _withdraw_probes(wrapper: Any) -> None:
    """A reparameterizer names its own variables after its layer's leaves, so it must not see a probe."""
    leaves = traverse_util.flatten_dict(wrapper.layer_instance.variables).values()
    if probes := [leaf for leaf in leaves if isinstance(leaf, _Probe)]:
        for probe in probes:
            probe.uses.obstacle = f"{type(wrapper).__name__} rewrites its kernel"
        raise _TraceAgain


def _decide(kernel: Any, uses: _Uses | None) -> Swap | str:
    if uses is None:
        return "it is not the kernel of a Dense, DenseGeneral or Einsum"
    if uses.obstacle or not uses.forms:
        return uses.obstacle or "the example arguments never reach it"
    if len(uses.forms) > 1:
        return "its calls contract different axes of it"
    ((layout, stack_axes),) = uses.forms
    if any(stack_axes) and stack_axes != (1,):
        return f"it is stacked along axes {stack_axes}"
    try:
        layout.check(stack_first(jax.ShapeDtypeStruct(kernel.shape, kernel.dtype), stack_axes))
    except UnsupportedLayerError as reason:
        return str(reason)
    return Swap(layout, np.dtype(kernel.dtype), stack_axes)
