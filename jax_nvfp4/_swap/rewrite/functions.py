"""Connects the packed leaves of a function's arguments to the inputs of its jaxpr."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4._format.array import without_swizzle
from jax_nvfp4._swap.packed import PackedWeight, dense_type, dequantize_params, is_packed, with_layout
from jax_nvfp4._swap.rewrite.adapters import Adapter
from jax_nvfp4._swap.rewrite.rewriter import Rewriter
from jax_nvfp4._swap.rewrite.rows import PackedRows
from jax_nvfp4._swap.rewrite.view import View


def dense_types(arrays: Sequence[Any]) -> list[Any]:
    """Returns the types to trace a function on, where a packed weight has that of the dense one."""
    return [dense_type(with_layout("a weight", a)) if is_packed(a) else jax.typeof(a) for a in arrays]


def rewrite(
    jaxpr: Any, arrays: Sequence[Any], weights: Mapping[int, PackedWeight]
) -> tuple[list[Any], dict[int, str]]:
    """Evaluates a jaxpr with `weights` in the places of some inputs.

    Returns its results, and for each weight that was dequantized, the operation that forced it.
    """
    args = [_view(weights[i], i) if i in weights else array for i, array in enumerate(arrays)]
    rewriter = Rewriter()
    return rewriter.evaluate_densely(jaxpr, args, "the function's result"), rewriter.expanded


def _view(weight: PackedWeight, source: int) -> Any:
    if not weight.size:
        return dequantize_params(weight)
    adapter = numbers = None
    if weight.lora is not None:
        adapter, like = Adapter.of(weight.lora), jax.numpy.zeros_like(weight.matrices.scale_bits)
        numbers = like + jax.lax.iota(np.uint32, like.size).reshape(like.shape)
    rows = PackedRows(without_swizzle(weight.matrices), weight.quantize_x, numbers)
    return View.of_folded(rows, weight.layout, weight.matrices.shape, source).replace(adapter=adapter)
