"""Finds a model's weights, and decides which of them a swap takes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4.nnx._layers import SWAPPABLE, install, layout_of, param_name
from jax_nvfp4.nnx._param import SwappedParam

# These compute with a function of their inner layer's parameters.
_REPARAMETERIZERS = (nnx.WeightNorm, nnx.SpectralNorm)
_BASE_SCALES = "nvfp4_base_scales"


@dataclasses.dataclass(frozen=True)
class Visit:
    """A module or variable, and one way to reach it."""

    path: str
    node: Any
    ancestors: tuple[Any, ...]


@dataclasses.dataclass(eq=False)
class Parameter:
    """One weight, and every layer that uses it. `holder` is its variable, or its `PackedParam`."""

    holder: Any
    paths: list[str] = dataclasses.field(default_factory=list)
    layers: list[nnx.Module] = dataclasses.field(default_factory=list)
    obstacle: str | None = None
    unselected: str | None = None

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def layout(self) -> Layout:
        return layout_of(self.layers[0])

    @property
    def reason_to_skip(self) -> str | None:
        if isinstance(self.holder, SwappedParam):
            return "already NVFP4"
        return self.obstacle or self.unselected

    def install(self, holder: SwappedParam | nnx.Variable) -> None:
        self.holder = holder
        for layer in self.layers:
            install(layer, holder)

    def remember_base(self, base: NVFP4Array) -> None:
        """Notes the second-level scales of the weight that this dense one is an update of."""
        if is_concrete(base.scale_bits):
            setattr(self.layers[0], _BASE_SCALES, tuple(base.to_packed()[2].max(-1).ravel().tolist()))

    def pop_base(self) -> tuple[float, ...] | None:
        """Returns and forgets what `remember_base` noted."""
        scales = getattr(self.layers[0], _BASE_SCALES, None)
        if scales is not None:
            delattr(self.layers[0], _BASE_SCALES)
        return scales


def walk(node: Any, path: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[Visit]:
    """Visits a shared node once for each path to it, where `nnx.iter_graph` keeps only the first."""
    if any(node is ancestor for ancestor in ancestors):
        return
    if _is_node(node):
        yield Visit(path, node, ancestors)
    if isinstance(node, nnx.Variable | SwappedParam):
        return
    if isinstance(node, nnx.Pytree):
        children, ancestors = list(vars(node).items()), (*ancestors, node)
        children.sort(key=lambda item: (len(item[0]) * item[0].isdigit(), item[0]))
    else:
        leaves = jax.tree.leaves_with_path(node, is_leaf=_is_node)
        children = [
            (jax.tree_util.keystr(p, simple=True, separator="."), v) for p, v in leaves if _is_node(v)
        ]
    for name, child in children:
        yield from walk(child, f"{path}.{name}" if path else name, ancestors)


def survey(model: Any, include: Patterns = None, exclude: Patterns = None) -> list[Parameter]:
    """Every kernel, and every other matrix of weights, so that a report can say why it stays dense."""
    if not any(isinstance(visit.node, nnx.Module) for visit in walk(model)):
        raise TypeError(f"The model must be an nnx.Module, got {type(model).__name__}.")
    uses: dict[int, list[Visit]] = {}
    for visit in walk(model):
        if visit.ancestors and isinstance(visit.node, nnx.Variable | SwappedParam):
            uses.setdefault(id(visit.node), []).append(visit)
    parameters = [_parameter(visits) for visits in uses.values() if any(map(_is_weight, visits))]

    selection = Selection.of(include, exclude, [path for parameter in parameters for path in parameter.paths])
    for parameter in parameters:
        parameter.unselected = selection.reason_to_skip(parameter.paths)
        dense_embedding = any(map(_is_dense_embedding, parameter.layers))
        if selection.include is None and dense_embedding:
            parameter.unselected = parameter.unselected or "embeddings are swapped only if included"
    return parameters


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _is_dense_embedding(layer: nnx.Module) -> bool:
    return isinstance(layer, nnx.Embed) and not isinstance(layer.embedding, SwappedParam)


def _is_layer_param(visit: Visit) -> bool:
    layer = visit.ancestors[-1]
    return (
        visit.path.rpartition(".")[2] == param_name(layer)
        and vars(layer).get(param_name(layer)) is visit.node
    )


def _is_weight(visit: Visit) -> bool:
    if _is_layer_param(visit):
        return True
    if not isinstance(visit.node, nnx.Param) or isinstance(visit.ancestors[-1], (*SWAPPABLE, nnx.LoRA)):
        return False
    is_vector = visit.path.rpartition(".")[2] in ("bias", "scale")  # Stacked, these have two axes too.
    return not is_vector and len(getattr(visit.node.get_value(), "shape", ())) > 1


def _parameter(visits: list[Visit]) -> Parameter:
    parameter, layouts = Parameter(visits[0].node), set()
    for visit in visits:
        layer = visit.ancestors[-1]
        parameter.paths.append(visit.path.rpartition(".")[0] if _is_layer_param(visit) else visit.path)
        try:
            if not _is_layer_param(visit):
                raise UnsupportedLayerError(f"{type(layer).__name__} uses {visit.path} directly")
            for wrapper in visit.ancestors:
                if isinstance(wrapper, _REPARAMETERIZERS):
                    raise UnsupportedLayerError(f"{type(wrapper).__name__} rewrites its kernel")
            layouts.add(layout_of(layer))
        except UnsupportedLayerError as reason:
            parameter.obstacle = str(reason)
        else:
            parameter.layers.append(layer)
    if len(layouts) > 1:
        parameter.obstacle = f"{' and '.join(parameter.paths)} contract different axes of it"
    return parameter
