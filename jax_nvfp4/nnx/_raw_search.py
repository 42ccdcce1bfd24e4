"""Finds the raw parameters that a model multiplies by, by tracing it on example arguments."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jax_nvfp4._swap import arguments
from jax_nvfp4._swap.calibration.functions import calibrate
from jax_nvfp4._swap.calibration.layer import Outcome
from jax_nvfp4._swap.conversion import convert
from jax_nvfp4._swap.packed import is_packed
from jax_nvfp4._swap.patterns import Selection
from jax_nvfp4._swap.rewrite.analysis import returns_unchanged
from jax_nvfp4._swap.rewrite.functions import dense_types
from jax_nvfp4._swap.weights import Weight, find_weights, reason_to_keep_dense
from jax_nvfp4.nnx._param import PackedParam
from jax_nvfp4.nnx._raw_call import packed_raw_params, read_only_call, run_call, split_call, value_key
from jax_nvfp4.nnx._survey import Parameter, survey


class ExampleCall:
    """A model and the arguments of one call. Making it decides which of `parameters` are raw, and how."""

    def __init__(
        self, model: Any, parameters: Sequence[Parameter], selection: Selection, args: Any, kwargs: Any
    ):
        if not isinstance(model, nnx.Module) or not callable(model):
            raise TypeError(f"Example arguments need an nnx.Module to call, got {type(model).__name__}.")
        self._model, self._kwargs = model, kwargs
        dense = {p.key: p for p in parameters if _holds_an_array(p.holder)}
        self._values = {key: p.holder.get_raw_value() for key, p in dense.items()} | packed_raw_params(model)
        call = split_call(model, args, kwargs)
        self._written = _written_to(self._values, type(model).__call__, call)
        swappable = {key for key, p in dense.items() if not p.reason_to_skip}
        stock = swappable - _read_past_their_layers(model, swappable, args, kwargs)

        def choose(weights: list[Weight]) -> None:
            found = {weight: dense[key] for weight in weights if (key := weight.path[0].key) in dense}
            names = {weight: parameter.path for weight, parameter in found.items()}
            for weight, parameter in found.items():
                if parameter.key in stock:
                    weight.reason = "it is left to its layer"
                weight.reason = weight.reason or self._obstacle(parameter) or parameter.unselected
                if parameter.key not in swappable:  # A stock layer is packed even if it is a router.
                    weight.reason = weight.reason or reason_to_keep_dense(weight, names, selection)

        weights = find_weights(self._forward, self._values, (call,), choose)
        self._weights = {dense[key]: w for w in weights if (key := w.path[0].key) in dense}
        for parameter, weight in self._weights.items():
            if parameter.key not in stock:
                parameter.make_raw(weight.layout, weight.reason)
                parameter.narrowed = weight.uses.narrowed

    def calibrate(
        self, largest: Mapping[Parameter, Any], batches: Sequence[tuple[Any, ...]], **options: Any
    ) -> tuple[dict[Parameter, Outcome], str]:
        """Returns the outcome for each parameter that the batches reach, and a line for the report."""
        parameters = {self._weights[p]: p for p in largest}
        for weight, parameter in parameters.items():
            weight.layout = parameter.layout
        calls = [(split_call(self._model, args, self._kwargs),) for args in batches]
        magnitudes = {weight: largest[p] for weight, p in parameters.items()}
        outcomes, note = calibrate(
            self._forward, self._values, list(parameters), calls, largest=magnitudes, **options
        )
        return {parameters[weight]: outcome for weight, outcome in outcomes.items()}, note

    def _forward(self, values: Mapping[str, Any], call: tuple[Any, ...]) -> Any:
        return read_only_call(values, type(self._model).__call__, *call)

    def _obstacle(self, parameter: Parameter) -> str | None:
        if isinstance(parameter.holder, nnx.LoRAParam):
            return "it is an adapter"
        return "the model writes to it" if parameter.key in self._written else None


def _holds_an_array(holder: Any) -> bool:
    return isinstance(holder, nnx.Variable) and arguments.is_array(holder.get_raw_value()) and holder.size > 0


def _written_to(values: Mapping[str, Any], method: Any, call: tuple[Any, ...]) -> set[str]:
    """Returns the keys of the weights that the call gives other values."""
    keys = sorted(values)  # The order of the jaxpr's inputs.

    def final_values(values: Mapping[str, Any], *call: Any) -> list[Any]:
        _, changes = run_call(values, method, *call)
        return [changes.get(value_key(key), values[key]) for key in keys]

    arrays, static = arguments.split(((values, *call), {}), is_packed)
    jaxpr, _ = arguments.trace(final_values, static, dense_types(arrays))
    unchanged = returns_unchanged(jaxpr, range(len(keys)))
    return {key for key, same in zip(keys, unchanged, strict=True) if not same}


class _Probe(PackedParam):
    """An abstract packed weight that tells when code other than its layer's reads it."""

    on_read: Callable[[], None]

    def dense(self) -> jax.Array:
        self.on_read()
        return super().dense()


def _read_past_their_layers(model: nnx.Module, keys: set[str], args: Any, kwargs: Any) -> set[str]:
    """Returns those of these stock layers' weights that the model also uses itself, such as a tied head."""
    read: set[str] = set()
    copy = nnx.clone(model, variables=False, graph=True)
    for parameter in survey(copy):
        if parameter.key in keys:
            value, layout = parameter.holder.get_value(), parameter.layout
            weight, _ = convert(jax.ShapeDtypeStruct(value.shape, value.dtype), layout, "absmax")
            probe = _Probe.replacing(parameter.holder, layout, weight)
            probe.on_read = lambda key=parameter.key: read.add(key)  # type: ignore[attr-defined]
            parameter.install(probe)
    if keys:
        arrays, static = arguments.split((({}, type(model).__call__, *split_call(copy, args, kwargs)), {}))
        try:
            with warnings.catch_warnings(action="ignore"):
                arguments.trace(read_only_call, static, arrays)
        except (ValueError, TypeError, AttributeError, KeyError):
            # It needs them to be `nnx.Param`s, as a scan over those alone does. The dense model has been
            # traced already, so the fault is not its own.
            return keys
    return read
