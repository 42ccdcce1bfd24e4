"""`quantize_model`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import flax
import jax
from flax import linen as nn
from flax import traverse_util
from flax.core import meta

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import FLOAT_DTYPES, check_option
from jax_nvfp4._ops.forms import QUANTIZE_X
from jax_nvfp4._swap.calibration.batches import as_arguments, collect
from jax_nvfp4._swap.calibration.functions import calibrate
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.packed import is_packed
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.quantizing import matrices_of
from jax_nvfp4._swap.report import LayerReport, Report, nothing_packed
from jax_nvfp4._swap.rewrite.uses import Uses
from jax_nvfp4._swap.weights import Weight, find_weights, reason_to_keep_dense
from jax_nvfp4.linen._module import dense_module, plan_of, swapped_module
from jax_nvfp4.linen._plan import Path, Plan, Swap, leaves_of, name_of, with_packed

# Stacked or split into heads, these have two axes too. The report leaves them out.
_VECTORS = ("bias", "scale")


@default_modes()
def quantize_model(
    module: nn.Module,
    variables: Mapping[str, Any],
    *example_args: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    calibration_memory: int = 4 * 2**30,
    quantize_x: bool | str = False,
    apply_method: Any = None,
    **example_kwargs: Any,
) -> tuple[Any, Any]:
    """Packs the weights that a model multiplies by, those of stock layers and raw `self.param`s, in a copy.

    Args:
        module: The outermost module.
        variables: Its variables, concrete or abstract.
        *example_args, **example_kwargs: Arguments for one `apply`, which is traced and not run. They may be
            abstract. Weights that it does not reach stay dense.
        include, exclude: Globs over dotted paths, or compiled regexes. A glob matches any run of components.
            Embeddings, and heads that are tied to them, are packed only if `include` matches them.
        method: "mse" or "absmax". With `calibration`, it serves the weights that got too little data.
        calibration: Tuples like `example_args`, or single arguments. Turns on GPTQ.
        calibration_memory: The bytes of activations that calibration may hold, and those of statistics.
        quantize_x: As for `jax_nvfp4.matmul`.
        apply_method: The `method` of that `apply`.

    Returns:
        A module and variables to use as before. The packed weights are in the `"nvfp4"` collection, and
        `module.nvfp4_report` prints as a table.

    Raises:
        ValueError: Nothing would be packed, a pattern matches nothing, or a weight is not finite.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a Linen module, got {type(module).__name__}.")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("variables must be all that `init` returned, with its 'params' collection.")
    check_option("method", method, METHODS)
    check_option("quantize_x", quantize_x, QUANTIZE_X)
    batches = [] if calibration is None else collect(calibration, calibration_memory)
    batches = [as_arguments(batch, example_args) for batch in batches]

    earlier, dense = plan_of(module) or Plan({}, method, quantize_x), dense_module(module)
    inner = earlier.in_params(variables)[0]
    params = traverse_util.flatten_dict(inner["params"])
    others = {name: collection for name, collection in inner.items() if name != "params"}
    options = {"rngs": jax.random.key(0), "mutable": flax.core.DenyList("params"), "method": apply_method}
    constants = others, options | example_kwargs

    def forward(params: dict[Path, Any], constants: Any, args: tuple[Any, ...]) -> Any:
        return dense.apply(
            {**constants[0], "params": traverse_util.unflatten_dict(params)}, *args, **constants[1]
        )

    args = batches[0] if batches and not example_args else example_args
    weights = find_weights(
        forward, params, (constants, args), functools.partial(_choose, params, include, exclude)
    )
    weights = [w for w in weights if not w.reason or _path(w)[-1] not in _VECTORS]
    lines = {_path(w): LayerReport.of_skipped(name_of(_path(w)), w.array, w.reason or "") for w in weights}
    chosen = [weight for weight in weights if not weight.reason]
    quantize_x = quantize_x or earlier.quantize_x
    if not chosen and not any(is_packed(weight.array) for weight in weights):
        raise nothing_packed(lines.values())
    if not chosen and earlier.swaps and quantize_x == earlier.quantize_x:
        return module, variables

    outcomes: dict[Weight, Any] = {}
    note = ""
    if batches and chosen:
        calls = [(constants, batch) for batch in batches]
        outcomes, note = calibrate(forward, params, chosen, calls, method=method, memory=calibration_memory)

    swaps, packed = dict(earlier.swaps), {}
    known = {line.path: line for line in getattr(module, "nvfp4_report", Report(())).swapped}
    lines = {path: known.get(line.path, line) for path, line in lines.items()}
    for weight in chosen:
        path, layout = _path(weight), weight.layout
        assert layout is not None
        matrices, facts = matrices_of(weight, name_of(path), outcomes.pop(weight, None), method, bool(note))
        swaps[path] = Swap.of(params[path], layout, matrices, weight.uses.narrowed)
        packed[path] = leaves_of(matrices, params[path], layout)
        lines[path] = dataclasses.replace(lines[path], bytes_after=matrices.nbytes, **facts)
    report = Report(tuple(lines.values()), note)
    return swapped_module(dense, Plan(swaps, method, quantize_x), report), with_packed(variables, packed)


def _path(weight: Weight) -> Path:
    return weight.path[0].key


def _choose(params: Mapping[Path, Any], include: Patterns, exclude: Patterns, weights: list[Weight]) -> None:
    names = {weight: name_of(_path(weight)) for weight in weights}
    selection = Selection.of(include, exclude, list(names.values()))
    for weight in weights:
        path = _path(weight)
        if weight.uses == Uses() and weight.array.dtype in FLOAT_DTYPES and not is_packed(weight.array):
            weight.reason = "the example arguments never reach it"
        weight.reason = weight.reason or selection.reason_to_skip([names[weight]])
        if len(weight.path) > 1 + isinstance(params[path], meta.AxisMetadata):
            weight.reason = weight.reason or f"it lies inside a {type(params[path]).__name__}"
        if path[-1] != "kernel":  # A stock layer is packed even if it is a router, as in NNX.
            weight.reason = weight.reason or reason_to_keep_dense(weight, names, selection)
