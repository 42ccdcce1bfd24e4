"""`quantize_model`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax
import jax
from flax import linen as nn
from flax import traverse_util

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.report import LayerReport, Report, nothing_packed
from jax_nvfp4.linen._module import dense_module, plan_of, swapped_module
from jax_nvfp4.linen._plan import Plan, name_of
from jax_nvfp4.linen._survey import survey
from jax_nvfp4.linen._variables import (
    Swap,
    value_of,
)


@default_modes()
def quantize_model(
    module: nn.Module,
    variables: Mapping[str, Any],
    *example_args: Any,
    include: Patterns = None,
    exclude: Patterns = None,
    method: str = "mse",
    quantize_x: bool = False,
    apply_method: Any = None,
    **example_kwargs: Any,
) -> tuple[Any, Any]:
    """Swaps a model's `Dense`, `DenseGeneral` and `Einsum` layers for NVFP4 ones, in a copy.

    Args:
        module: The outermost module.
        variables: Its variables, concrete or abstract.
        *example_args, **example_kwargs: Arguments for one `apply`, which is traced and not run. They may be
            abstract. Layers that it does not reach stay dense.
        include, exclude: Globs over dotted paths, or compiled regexes. A glob matches any run of components.
        method: "mse" or "absmax".
        quantize_x: Whether each input row is quantized too.
        apply_method: The `method` of that `apply`.

    Returns:
        A module and variables to `apply` as before. The packed kernels are in the `"nvfp4"` collection, and
        `module.nvfp4_report` prints as a table.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a Linen module, got {type(module).__name__}.")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("variables must be all that `init` returned, with its 'params' collection.")
    check_option("method", method, METHODS)
    check_option("quantize_x", quantize_x, (False, True))
    earlier = plan_of(module) or Plan({}, method, quantize_x)
    options = {"rngs": jax.random.key(0), "mutable": flax.core.DenyList("params"), "method": apply_method}

    def trace(module: nn.Module, variables: Any) -> None:
        leaves, structure = jax.tree.flatten((variables, example_args, options | example_kwargs))
        arrays = {
            i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        }

        def run(arrays: dict[int, Any]) -> None:
            variables, args, kwargs = jax.tree.unflatten(
                structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            module.apply(variables, *args, **kwargs)

        jax.eval_shape(run, arrays)

    found = survey(lambda probed: trace(module, probed), variables)
    selection = Selection.of(include, exclude, [name_of(path) for path in (*found, *earlier.swaps)])
    for path, swap in found.items():
        if isinstance(swap, Swap):
            found[path] = selection.reason_to_skip([name_of(path)]) or swap
    swaps = {path: swap for path, swap in found.items() if isinstance(swap, Swap)}
    plan = Plan({**earlier.swaps, **swaps}, method, quantize_x or earlier.quantize_x)
    packed, facts = plan.pack(variables)

    params, lines = traverse_util.flatten_dict(variables["params"]), []
    for path, swap in found.items():
        line = LayerReport.of_skipped(
            name_of(path), value_of(params[path]), "" if path in swaps else str(swap)
        )
        if path in swaps:
            line = dataclasses.replace(line, bytes_after=facts[path][0], method=method, error=facts[path][1])
        lines.append(line)
    if not plan.swaps:
        raise nothing_packed(lines)
    if earlier.swaps and not swaps and plan.quantize_x == earlier.quantize_x:
        return module, packed
    swapped = swapped_module(
        dense_module(module), plan, Report((*getattr(module, "nvfp4_report", Report(())).swapped, *lines))
    )
    trace(swapped, packed)  # A model that rewrites its kernels, as with `nn.map_variables`, fails here.
    return swapped, packed
