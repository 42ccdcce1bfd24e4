"""`quantize_params`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap import arguments
from jax_nvfp4._swap.calibration.batches import as_arguments, collect
from jax_nvfp4._swap.calibration.functions import calibrate
from jax_nvfp4._swap.calibration.layer import Outcome
from jax_nvfp4._swap.conversion import pack, place
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.packed import is_packed, packed_like
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.report import NOT_CALIBRATED, LayerReport, Report, nothing_packed
from jax_nvfp4._swap.weights import Weight, find_weights


@default_modes()
def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    calibration_memory: int = 4 * 2**30,
) -> tuple[Any, Report]:
    """Packs the weights that `fn(params, *args)` multiplies by, for `accept_packed(fn)` to run on.

    Args:
        fn: Any JAX function. It is traced, and runs only for calibration.
        params: A pytree, which is left as it is. NumPy arrays go to the device one at a time. Abstract arrays
            give a target to restore packed weights into.
        *args: Example arguments, which may be abstract. Without any, the first calibration batch serves.
        include: Globs over dotted paths, or compiled regexes. A glob matches any run of a path's components.
            A table that is only looked up is packed if a pattern matches it, and a router if a pattern
            matches nothing but routers.
        exclude: Weights to leave dense, whatever `include` says.
        method: "mse" or "absmax". With `calibration`, it serves the weights that got too little data.
        calibration: Tuples like `args`, or single arguments. Turns on GPTQ.
        calibration_memory: The bytes of activations and statistics that calibration may hold at once.

    Returns:
        `params` with packed leaves in the places of those weights, and a report that prints as a table.

    Raises:
        ValueError: Nothing would be packed, a pattern matches nothing, or a weight is not finite.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of (params, *args), got {type(fn).__name__}.")
    check_option("method", method, METHODS)
    batches = [] if calibration is None else collect(calibration, calibration_memory)
    batches = [as_arguments(batch, args) for batch in batches]
    args = batches[0] if batches and not args else args

    selection = Selection.of(
        include, exclude, list(map(arguments.dotted, arguments.array_paths(params, is_packed)))
    )
    weights = find_weights(fn, params, args, functools.partial(_choose, selection))
    lines = {w: LayerReport.of_skipped(w.name, w.array, w.reason or "") for w in weights}
    chosen = [weight for weight in weights if not weight.reason]
    arrays, rest = arguments.split(params, is_packed)
    if not chosen and not any(map(is_packed, arrays)):
        raise nothing_packed(lines.values())

    outcomes: dict[Weight, Outcome] = {}
    note = ""
    if batches and chosen:
        outcomes, note = calibrate(fn, params, chosen, batches, method=method, memory=calibration_memory)

    # An array that lies at two paths is packed once. If memory runs out, it does so on the largest, first.
    done: dict[Any, Any] = {}
    for weight in sorted(chosen, key=lambda weight: -lines[weight].bytes_before):
        dense, layout, key = weight.array, weight.layout, (id(weight.array), weight.layout)
        assert layout is not None
        if key not in done:
            done[key] = matrices_of(weight, weight.name, outcomes.pop(weight, None), method, bool(note))
        matrices, fields = done[key]
        arrays[weight.position] = packed_like(dense, matrices, layout)
        lines[weight] = dataclasses.replace(lines[weight], bytes_after=matrices.nbytes, **fields)
    return rest.filled(arrays), Report(tuple(lines.values()), note)


def matrices_of(
    weight: Weight, name: str, outcome: Outcome | None, method: str, calibrated: bool
) -> tuple[NVFP4Array, dict[str, Any]]:
    """A chosen weight in NVFP4, from calibration's `outcome` or else by `method`, and its report's fields."""
    assert weight.layout is not None
    if outcome is not None:
        return place(outcome.weight, weight.array, weight.layout), outcome.report_fields(method)
    matrices, error = pack(name, weight.array, weight.layout, method, weight.uses.narrowed)
    return matrices, {"method": method, "error": error, "note": NOT_CALIBRATED if calibrated else ""}


def _choose(selection: Selection, weights: list[Weight]) -> None:
    others = [weight.name for weight in weights if not weight.is_router]
    for weight in weights:
        reason = weight.reason or selection.reason_to_skip([weight.name])
        if not reason and weight.is_only_looked_up and selection.include is None:
            reason = "it is a table that is only looked up, and include does not name it"
        if not reason and weight.is_router and not selection.singles_out(weight.name, others):
            reason = "it is a router: its product feeds top_k"
        weight.reason = reason
