"""Adapters for a tree of packed parameters: `init_lora`, `apply_lora` and `merge_lora`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.arguments import dotted
from jax_nvfp4._swap.lora.factors import LoRA, scale_for
from jax_nvfp4._swap.lora.merging import is_finite_sum, merge_packed
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.packed import PackedWeight, is_packed, with_layout
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.report import LayerReport, Report, tree_bytes


@default_modes()
def init_lora(
    packed: Any,
    rank: int,
    *,
    key: jax.Array,
    alpha: float | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, LoRA]:
    """Makes an adapter for each packed weight, by its dotted path. They add nothing yet.

    Args:
        packed: A tree from `quantize_params`, or any other with `NVFP4Array`s.
        rank: Of each matrix's adapter. Stacked layers and experts get one for each of their matrices.
        key: For the first factors. The second ones start as zeros.
        alpha: An adapter adds `alpha / rank * x @ a @ b`. By default it is `rank`.
        include, exclude: Patterns of paths, as for `quantize_params`.
        dtype: That of the factors.
    """
    scale, weights = scale_for(rank, alpha), _weights_in(packed)
    selection = Selection.of(include, exclude, list(weights))
    chosen = [path for path in weights if not selection.reason_to_skip([path])]
    if not chosen:
        raise ValueError("No packed weight is selected. Call quantize_params first.")
    pairs = zip(chosen, jax.random.split(key, len(chosen)), strict=True)
    return {path: LoRA.initial(key, weights[path].matrices.shape, rank, scale, dtype) for path, key in pairs}


def apply_lora(packed: Any, adapters: Mapping[str, LoRA]) -> Any:
    """Returns `packed` with the adapters on their weights, for `accept_packed` or `dequantize_params`.

    Nothing is computed or copied. Call it inside the loss, and differentiate by `adapters`.
    """
    return _replaced(packed, adapters, lambda path, leaf, weight: weight)


@default_modes()
def merge_lora(packed: Any, adapters: Mapping[str, LoRA], *, method: str = "mse") -> tuple[Any, Report]:
    """Adds the adapters to their weights in 4 bits, rounding stochastically so that a small update survives.

    Args:
        packed: The tree that they were made for, which is left as it is.
        adapters: As `init_lora` gives them.
        method: "mse" or "absmax", for the blocks whose update is large enough to need a new scale.

    Returns:
        A tree like `packed`, and a report of the errors that the merge adds, relative to the exact sums.
    """
    check_option("method", method, METHODS)
    lines = []

    def merged(path: str, leaf: Any, weight: PackedWeight) -> Any:
        factors = [adapters[path].scaled()]
        if not is_finite_sum(weight.matrices, factors):
            raise ValueError(f"The adapter of {path or 'the weight'} gives NaN or infinity.")
        matrices, error = merge_packed(weight.matrices, factors, method)
        sizes = tree_bytes((weight.matrices, factors)), matrices.nbytes
        lines.append(
            LayerReport(path, leaf.shape, *sizes, "stochastic", float(error) if is_concrete(error) else None)
        )
        if isinstance(leaf, PackedWeight):
            return dataclasses.replace(leaf, matrices=matrices)
        return matrices[0] if leaf.ndim == 1 else matrices if leaf.axis == -1 else matrices.T

    return _replaced(packed, adapters, merged), Report(tuple(lines))


def _weights_in(packed: Any) -> dict[str, PackedWeight]:
    weights: dict[str, PackedWeight] = {}
    for keys, leaf in jax.tree.leaves_with_path(packed, is_packed):
        if is_packed(leaf):
            if (path := dotted(keys)) in weights:
                raise ValueError(f"Two packed weights have the path {path!r}, so adapters cannot name them.")
            weights[path] = with_layout(path, leaf)
    return weights


def _replaced(packed: Any, adapters: Any, replace: Callable[[str, Any, PackedWeight], Any]) -> Any:
    """Puts `replace(path, leaf, the weight with its adapter)` in the place of each adapted leaf."""
    if not isinstance(adapters, Mapping) or not all(isinstance(one, LoRA) for one in adapters.values()):
        raise TypeError("adapters must be a dict from paths to LoRA, as init_lora gives it.")
    weights = _weights_in(packed)
    for path, lora in adapters.items():
        if path not in weights:
            raise ValueError(
                f"The adapter of {path!r} has no packed weight, so it was made for another tree."
            )
        if weights[path].lora is not None:
            raise ValueError(f"{path} has an adapter already. Pass the tree that apply_lora was given.")
        weights[path] = with_layout(path, dataclasses.replace(weights[path], lora=lora))

    def of_leaf(keys: Any, leaf: Any) -> Any:
        path = dotted(keys)
        return replace(path, leaf, weights[path]) if is_packed(leaf) and path in adapters else leaf

    return jax.tree.map_with_path(of_leaf, packed, is_leaf=is_packed)
