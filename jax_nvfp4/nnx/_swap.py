"""`quantize_model`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.specification import METHODS, second_level_scale
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.calibration.batches import as_arguments, collect
from jax_nvfp4._swap.calibration.layer import Outcome
from jax_nvfp4._swap.conversion import convert, for_power_of_two_scales, largest_magnitudes
from jax_nvfp4._swap.lora.merging import pack_merged
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.report import NOT_CALIBRATED, LayerReport, Report, nothing_packed, tree_bytes
from jax_nvfp4.nnx._calibrate import calibrate_stock_layers
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._layers import install
from jax_nvfp4.nnx._param import QUANTIZE_X, PackedParam, QuantizeX
from jax_nvfp4.nnx._raw_call import accept_raw_params
from jax_nvfp4.nnx._raw_search import ExampleCall
from jax_nvfp4.nnx._survey import Parameter, select, survey, widen_selected
from jax_nvfp4.nnx._weights import apply_options


@default_modes()
def quantize_model(
    model: Any,
    *example_args: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    calibration_memory: int = 4 * 2**30,
    share_scales: Iterable[Sequence[str]] = (),
    quantize_x: QuantizeX = False,
    prepack: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
    **example_kwargs: Any,
) -> Report:
    """Packs a model's weights in NVFP4, in place: those of stock layers, and raw parameters.

    Patterns, options and weights are all checked, and calibration is run, before the first layer changes.
    Then each dense weight is let go as soon as it is packed. Selected FP8 layers all become dense first, and
    their 8-bit weights are kept until those checks have passed.

    Args:
        model: An NNX model, concrete or abstract.
        *example_args, **example_kwargs: Arguments for one call of the model, which is traced and not run.
            They may be abstract. With them, the raw `nnx.Param`s that it multiplies by are packed too.
        include: Globs over dotted paths, or compiled regexes. A glob matches any run of a path's components.
            The default is every weight but embeddings and the heads that are tied to them.
        exclude: Layers to leave dense, whatever `include` says.
        method: "mse" or "absmax". With `calibration`, it serves the layers that got too little data.
        calibration: Batches for `model(batch)`, or tuples like `example_args`. Turns on GPTQ, and records
            each layer's `input_scale`.
        calibration_memory: The bytes of activations that calibration may hold, and those of statistics. With
            less it takes more passes over the batches.
        share_scales: Groups of sibling layers' names, such as `("q_proj", "k_proj", "v_proj")`, that get one
            second-level scale.
        quantize_x, prepack: As for `configure`.
        progress: Called with `(done, total, path)` after each layer.

    Returns:
        A report that prints as a table.

    Raises:
        ValueError: No selected layer can be packed, and none is packed already.
    """
    check_option("method", method, METHODS)
    check_option("quantize_x", quantize_x, QUANTIZE_X)
    check_option("prepack", prepack, (False, True))
    parameters = survey(model)
    selection = select(parameters, include, exclude)
    batches = [] if calibration is None else collect(calibration, calibration_memory)
    calibrate: Callable[..., tuple[dict[Parameter, Outcome], str]] = functools.partial(
        calibrate_stock_layers, model
    )
    with _fp8_restored_on_error(parameters):
        widen_selected(parameters)
        if example_args or example_kwargs:
            calibrate = ExampleCall(model, parameters, selection, example_args, example_kwargs).calibrate
            batches = [as_arguments(batch, example_args) for batch in batches]
        lines = {p: LayerReport.of_skipped(p.path, p.stored, p.reason_to_skip or "") for p in parameters}
        chosen = [parameter for parameter in parameters if not parameter.reason_to_skip]
        if not chosen and not any(isinstance(p.holder, PackedParam) and not p.unselected for p in parameters):
            error = nothing_packed(lines.values())
            if not example_args and not example_kwargs:
                error.add_note("Raw parameters are packed only if example arguments follow the model.")
            raise error
        largest = {p: largest_magnitudes(p.path, p.holder.get_value(), p.layout) for p in chosen}
        _share(largest, share_scales, parameters)

        outcomes: dict[Parameter, Outcome] = {}
        note = ""
        if batches and chosen:
            outcomes, note = calibrate(
                largest, batches, method=method, memory=calibration_memory, progress=progress
            )
        if quantize_x == "static":
            _check_input_scales(largest, outcomes)

    # If memory runs out, it does so on the first layer: the largest, packed while all the others are dense.
    chosen.sort(key=lambda parameter: -lines[parameter].bytes_before)
    finished = itertools.count(len(outcomes) + 1)
    for parameter in chosen:
        outcome = outcomes.pop(parameter, None)
        facts = _pack(parameter, method, largest[parameter], outcome)
        if outcome is None:
            facts["note"] = note and NOT_CALIBRATED
            if progress:
                progress(next(finished), len(chosen), parameter.path)
        if parameter.raw_layout:
            parameter.holder.is_raw = True
            for module in (model, *parameter.places.values()):
                accept_raw_params(module)
        apply_options(parameter, quantize_x, prepack)
        lines[parameter] = dataclasses.replace(
            lines[parameter], bytes_after=tree_bytes(parameter.stored), **facts
        )
    return Report(tuple(lines.values()), note)


@contextlib.contextmanager
def _fp8_restored_on_error(parameters: list[Parameter]) -> Iterator[None]:
    originals = [
        (layer, p.holder) for p in parameters if isinstance(p.holder, FP8Param) for layer in p.layers
    ]
    try:
        yield
    except BaseException:
        for layer, holder in originals:
            install(layer, holder)
        raise


def _check_input_scales(largest: dict[Parameter, Any], outcomes: dict[Parameter, Outcome]) -> None:
    for parameter, magnitudes in largest.items():
        if parameter.raw_layout:
            raise ValueError(f'{parameter.path} is a raw parameter, which takes no quantize_x="static".')
        if parameter not in outcomes and magnitudes is not None:
            raise ValueError(
                f'quantize_x="static" needs calibration to reach {parameter.path}. Nothing was swapped.'
            )


def _pack(parameter: Parameter, method: str, largest: Any, outcome: Outcome | None) -> dict[str, Any]:
    """Replaces a dense weight, and returns what the report says of it."""
    dense, layout, base = parameter.holder.get_value(), parameter.layout, parameter.base_scales
    if base and (merged := pack_merged(dense, layout, base, method)):
        weight, facts = merged[0], {"method": "stochastic", "error": merged[1]}
    elif outcome:
        weight, facts = outcome.weight, outcome.report_fields(method)
    else:
        if parameter.narrowed and largest is not None:
            largest = for_power_of_two_scales(largest, method)
        weight, error = convert(dense, layout, method, largest)
        facts = {"method": method, "error": error}
    input_scale = outcome and second_level_scale(jnp.asarray(outcome.largest_input, jnp.float32), "absmax")
    parameter.install(PackedParam.replacing(parameter.holder, layout, weight, input_scale))
    return facts


def _share(
    largest: dict[Parameter, Any], groups: Iterable[Sequence[str]], parameters: list[Parameter]
) -> None:
    """Gives the siblings that each group names the largest of their magnitudes."""
    names = {parameter.path.rpartition(".")[2] for parameter in parameters}
    for group in groups:
        if isinstance(group, str) or not names.issuperset(group):
            raise ValueError(f"share_scales takes groups of layers' last names, got {group!r}.")
        families: dict[str, list[Parameter]] = {}
        for parameter, magnitudes in largest.items():
            parent, _, name = parameter.path.rpartition(".")
            if name in group and magnitudes is not None:
                families.setdefault(parent, []).append(parameter)
        for siblings in families.values():
            shared = np.max([largest[parameter] for parameter in siblings], axis=0)
            largest.update(dict.fromkeys(siblings, shared))
