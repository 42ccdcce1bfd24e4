"""Decides which layers, and which parts of joined layers, `add_lora` adapts."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

from jax_nvfp4._swap.patterns import Pattern, Patterns, Selection, matches
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._layers import DenseExperts
from jax_nvfp4.nnx._param import PackedParam
from jax_nvfp4.nnx._parts import AdaptedLinear, parts_of
from jax_nvfp4.nnx._survey import Parameter, survey


def lora_targets(model: Any, include: Patterns, exclude: Patterns) -> dict[Parameter, dict[str, range]]:
    """Returns the selected weights, each with the outputs of its selected parts, or none if it is whole."""
    parameters = survey(model)
    paths = [path for p in parameters for path in _all_paths(p)]
    prefix = getattr(model, "checkpoint_prefix", "")
    selection = Selection.of(_without_prefix(include, prefix), _without_prefix(exclude, prefix), paths)
    packed = [p for p in parameters if isinstance(p.holder, PackedParam | FP8Param)]
    # Checkpoints often leave a kind of layer dense, such as attention's.
    packed_paths = [path for p in packed for path in _all_paths(p)]
    unmet = tuple(pattern for pattern in selection.include or () if not matches(pattern, packed_paths))
    selections = dict.fromkeys(packed, selection)
    if packed and unmet:
        selections |= dict.fromkeys(filter(_is_dense_linear, parameters), Selection(unmet, selection.exclude))
    selected = {p: parts for p, one in selections.items() if (parts := _selected_parts(p, one)) is not None}
    if not selected:
        raise ValueError("No NVFP4 layer is selected. Call quantize_model first.")
    if any(map(_holds_experts, selected)):
        others = [path for p in parameters if _is_linear(p) for path in p.paths]
        for experts in [p for p in selected if _holds_experts(p)]:
            naming = tuple(pattern for pattern in selection.include or () if _names(pattern, experts, others))
            if (parts := _selected_parts(experts, Selection(naming, selection.exclude))) is None:
                del selected[experts]
            else:
                selected[experts] = parts
    targets = {
        p: parts or _parts_for_whole(p)
        for p, parts in selected.items()
        if not any(isinstance(layer, nnx.Embed) for layer in p.layers)
    }
    if not targets:
        raise ValueError(
            "Only embeddings and experts are selected. Embeddings take no adapter, and experts only if "
            "include names them."
        )
    return targets


def _holds_experts(parameter: Parameter) -> bool:
    return any(isinstance(layer, DenseExperts) for layer in parameter.layers)


def _is_linear(parameter: Parameter) -> bool:
    return isinstance(parameter.holder, PackedParam | FP8Param) and not _holds_experts(parameter)


def _is_dense_linear(parameter: Parameter) -> bool:
    return [type(layer) for layer in parameter.layers] in ([nnx.Linear], [AdaptedLinear])


def _names(pattern: Pattern, experts: Parameter, others: list[str]) -> bool:
    """Says whether a pattern asks for experts, whose adapters are large, and not for a module around them."""
    parents = [path.rpartition(".")[0] for path in experts.paths]
    return matches(pattern, _all_paths(experts)) and not (
        matches(pattern, parents) and matches(pattern, others)
    )


def _parts_for_whole(parameter: Parameter) -> dict[str, range]:
    """Returns no parts if the weight can hold an adapter itself, as only an NVFP4 one can."""
    if isinstance(parameter.holder, PackedParam):
        return {}
    name = parameter.path.rpartition(".")[2] or "layer"
    return parts_of(parameter.layers[0]) or {name: range(parameter.layout.n)}


def _without_prefix(patterns: Patterns, prefix: str) -> Any:
    if isinstance(patterns, str):
        return patterns.removeprefix(prefix)
    return [_without_prefix(p, prefix) for p in patterns] if isinstance(patterns, Iterable) else patterns


def _part_paths(parameter: Parameter) -> dict[str, list[str]]:
    """Returns the paths that each part would have as a layer of its own."""
    names = parts_of(parameter.layers[0]) if parameter.layers else ()
    parents = ["".join(path.rpartition(".")[:2]) for path in parameter.paths]
    return {name: [parent + name for parent in parents] for name in names}


def _all_paths(parameter: Parameter) -> list[str]:
    return [*parameter.paths, *(path for paths in _part_paths(parameter).values() for path in paths)]


def _selected_parts(parameter: Parameter, selection: Selection) -> dict[str, range] | None:
    """Returns `None` if nothing of the weight is selected, and no parts if it is selected whole."""
    paths = _part_paths(parameter)
    if not paths:
        return None if selection.reason_to_skip(parameter.paths) else {}

    def named_by(pattern: Pattern) -> set[str]:
        # Parts come first, since a regex for `v_proj` is found in `qkv_proj` too.
        names = {name for name in paths if matches(pattern, paths[name])}
        return names or (set(paths) if matches(pattern, parameter.paths) else set())

    included = [set(paths)] if selection.include is None else list(map(named_by, selection.include))
    names = set().union(*included).difference(*map(named_by, selection.exclude))
    if names == paths.keys() and names in included:
        return {}
    return {name: outputs for name, outputs in parts_of(parameter.layers[0]).items() if name in names} or None
