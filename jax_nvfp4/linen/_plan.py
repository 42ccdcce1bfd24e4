"""Which weights of a Linen model are packed, and how the model runs on them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from flax import traverse_util

from jax_nvfp4._swap.conversion import largest_magnitudes
from jax_nvfp4._swap.report import tree_bytes
from jax_nvfp4.linen._layers import run_packed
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
class Plan:
    """All that a swapped module knows beyond its own class."""

    swaps: Mapping[Path, Swap]
    method: str
    quantize_x: bool

    def pack(self, variables: Any) -> tuple[Any, dict[Path, tuple[int, float | None]]]:
        """Returns the variables with every weight that is still dense packed, and their sizes and errors."""
        params, packed, facts = traverse_util.flatten_dict(variables.get("params", {})), {}, {}
        for path, swap in self.swaps.items():
            if path in params:
                dense = stack_first(params[path], swap.stack_axes)
                largest = largest_magnitudes(name_of(path), value_of(dense), swap.layout)
                packed[path], error = pack(dense, swap.layout, self.method, largest)
                facts[path] = tree_bytes(packed[path]), error
        return with_packed(variables, packed), facts

    def apply(self, dense: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Does `dense.apply` on packed variables."""
        with nn.intercept_methods(run_packed):
            result = dense.apply(with_boxes(variables, self.swaps, self.quantize_x), *args, **kwargs)
        if kwargs.get("mutable", False) is False and not kwargs.get("capture_intermediates"):
            return result
        return result[0], without_boxes(result[1], variables)


def name_of(path: Path) -> str:
    """Names a weight for patterns and the report: by its layer, if it is a stock layer's."""
    return ".".join(path[:-1] if path[-1] in ("kernel", "embedding") else path)
