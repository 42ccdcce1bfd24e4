"""`quantize_model`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import flax
import jax
from flax import linen as nn
from flax import traverse_util

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.conversion import largest_magnitudes
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.report import LayerReport, Report, nothing_packed, tree_bytes
from jax_nvfp4.linen._layers import run_packed
from jax_nvfp4.linen._survey import survey
from jax_nvfp4.linen._variables import (
    Path,
    Swap,
    pack,
    stack_first,
    value_of,
    with_boxes,
    with_packed,
    without_boxes,
)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that a swapped module knows beyond its own class."""

    dense_class: type[nn.Module]
    swaps: Mapping[Path, Swap]
    method: str
    quantize_x: bool

    def pack(self, variables: Any) -> tuple[Any, dict[Path, tuple[int, float | None]]]:
        """The variables with every kernel that is still dense packed, and those kernels' sizes and errors."""
        params, packed, facts = traverse_util.flatten_dict(variables.get("params", {})), {}, {}
        for path, swap in self.swaps.items():
            if path in params:
                kernel = stack_first(params[path], swap.stack_axes)
                largest = largest_magnitudes(_name(path), value_of(kernel), swap.layout)
                packed[path], error = pack(kernel, swap.layout, self.method, largest)
                facts[path] = tree_bytes(packed[path]), error
        return with_packed(variables, packed), facts

    def module_like(self, module: nn.Module, report: Report) -> nn.Module:
        """`module` as an instance of a subclass, which keeps its fields and methods."""
        plan, dense = self, self.dense_class

        def apply(self: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
            with nn.intercept_methods(run_packed):
                result = dense.apply(
                    self, with_boxes(variables, plan.swaps, plan.quantize_x), *args, **kwargs
                )
            if kwargs.get("mutable", False) is False and not kwargs.get("capture_intermediates"):
                return result
            return result[0], without_boxes(result[1], variables)

        def init_with_output(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output, variables = dense.init_with_output(self, *args, **kwargs)
            return output, plan.pack(variables)[0]

        def bind(self: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
            raise TypeError("A swapped module runs through `apply`. Use `apply(variables, method=...)`.")

        methods = {f.__name__: nn.nowrap(f) for f in (apply, init_with_output, bind)}
        facts = {"__module__": dense.__module__, "_nvfp4_plan": self, "nvfp4_report": report}
        fields = {f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init}
        return type(dense.__name__, (dense,), methods | facts)(**fields | {"parent": None})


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
    earlier = getattr(module, "_nvfp4_plan", _Plan(type(module), {}, method, quantize_x))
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
    selection = Selection.of(include, exclude, [_name(path) for path in (*found, *earlier.swaps)])
    for path, swap in found.items():
        if isinstance(swap, Swap):
            found[path] = selection.reason_to_skip([_name(path)]) or swap
    swaps = {path: swap for path, swap in found.items() if isinstance(swap, Swap)}
    plan = _Plan(earlier.dense_class, {**earlier.swaps, **swaps}, method, quantize_x or earlier.quantize_x)
    packed, facts = plan.pack(variables)

    params, lines = traverse_util.flatten_dict(variables["params"]), []
    for path, swap in found.items():
        line = LayerReport.of_skipped(_name(path), value_of(params[path]), "" if path in swaps else str(swap))
        if path in swaps:
            line = dataclasses.replace(line, bytes_after=facts[path][0], method=method, error=facts[path][1])
        lines.append(line)
    if not plan.swaps:
        raise nothing_packed(lines)
    if earlier.swaps and not swaps and plan.quantize_x == earlier.quantize_x:
        return module, packed
    swapped = plan.module_like(module, Report((*getattr(module, "nvfp4_report", Report(())).swapped, *lines)))
    trace(swapped, packed)  # A model that rewrites its kernels, as with `nn.map_variables`, fails here.
    return swapped, packed


def _name(path: Path) -> str:
    return ".".join(path[:-1] if path[-1] in ("kernel", "embedding") else path)
