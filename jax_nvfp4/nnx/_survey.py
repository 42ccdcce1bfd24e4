"""Finds a model's weights, and decides which of them a swap takes."""

import dataclasses
from typing import Any

from flax import nnx

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._graph import Visit, replace_child, walk
from jax_nvfp4.nnx._layers import BASE_SCALES, SWAPPABLE, install, layout_of, param_name
from jax_nvfp4.nnx._param import PackedParam, SwappedParam
from jax_nvfp4.nnx._parts import PartAdapter

# These compute with a function of their inner layer's parameters.
_REPARAMETERIZERS = (nnx.WeightNorm, nnx.SpectralNorm)
_ADAPTERS = (nnx.LoRA, PartAdapter)


@dataclasses.dataclass(eq=False)
class Parameter:
    """One weight of a model, and everything that holds it.

    Attributes:
        holder: Its variable, or its `PackedParam`.
        places: The module that holds it, by each path to it.
        layers: The stock layers that multiply by it. There are none if it is raw.
        raw_layout: Its layout, if the model's own code multiplies by it.
        narrowed: Whether that code casts it to 16 bits before a wider product.
        obstacle: Why it cannot be packed.
        unselected: Why the user's patterns leave it out.
    """

    holder: Any
    places: dict[str, nnx.Module]
    paths: list[str] = dataclasses.field(default_factory=list)
    layers: list[nnx.Module] = dataclasses.field(default_factory=list)
    raw_layout: Layout | None = None
    narrowed: bool = False
    obstacle: str | None = None
    unselected: str | None = None

    @property
    def path(self) -> str:
        """Its name for patterns and the report. That of a layer's weight is the layer's."""
        return self.paths[0]

    @property
    def key(self) -> str:
        """The first path to the variable itself."""
        return next(iter(self.places))

    @property
    def layout(self) -> Layout:
        return self.raw_layout or layout_of(self.layers[0])

    @property
    def stored(self) -> Any:
        """The arrays that hold its values: dense, FP8 or NVFP4."""
        holder = self.holder
        return holder.weight if isinstance(holder, PackedParam | FP8Param) else holder.get_value()

    @property
    def reason_to_skip(self) -> str | None:
        if isinstance(self.holder, SwappedParam):
            return "already FP8" if isinstance(self.holder, FP8Param) else "already NVFP4"
        return self.obstacle or self.unselected

    def make_raw(self, layout: Layout | None, obstacle: str | None) -> None:
        """Leaves its products to the model's own code."""
        self.layers, self.raw_layout, self.obstacle = [], layout, obstacle

    def install(self, holder: SwappedParam | nnx.Variable) -> None:
        for layer in self.layers:
            install(layer, holder)
        for owner in self.places.values() if self.raw_layout else ():
            replace_child(owner, self.holder, holder)
        self.holder = holder

    def widen(self) -> None:
        """Makes it dense if it is FP8."""
        if isinstance(self.holder, FP8Param):
            self.install(nnx.Param(self.holder.dense()))

    def remember_base(self, base: NVFP4Array) -> None:
        """Notes the second-level scales of the weight that this dense one is an update of."""
        if self.layers and is_concrete(base.scale_bits):
            setattr(self.layers[0], BASE_SCALES, tuple(base.to_packed()[2].max(-1).ravel().tolist()))

    @property
    def base_scales(self) -> tuple[float, ...] | None:
        """What `remember_base` noted."""
        return getattr(self.layers[0], BASE_SCALES, None) if self.layers else None


def survey(model: Any) -> list[Parameter]:
    """Lists every layer's weight and every other matrix, so that a report can say why it stays dense."""
    if not any(isinstance(visit.node, nnx.Module) for visit in walk(model)):
        raise TypeError(f"The model must be an nnx.Module, got {type(model).__name__}.")
    uses: dict[int, list[Visit]] = {}
    for visit in walk(model):
        if visit.ancestors and isinstance(visit.node, nnx.Variable | SwappedParam):
            uses.setdefault(id(visit.node), []).append(visit)
    return [_parameter(visits) for visits in uses.values() if any(map(_is_weight, visits))]


def select(parameters: list[Parameter], include: Patterns, exclude: Patterns) -> Selection:
    """Sets each parameter's `unselected`, and returns the checked patterns."""
    selection = Selection.of(include, exclude, [path for parameter in parameters for path in parameter.paths])
    for parameter in parameters:
        parameter.unselected = selection.reason_to_skip(parameter.paths)
        dense_embedding = any(map(_is_dense_embedding, parameter.layers))
        if selection.include is None and dense_embedding:
            parameter.unselected = parameter.unselected or "embeddings are swapped only if included"
    return selection


def widen_selected(parameters: list[Parameter]) -> None:
    """Makes the selected FP8 weights dense, so that they can be quantized like any other."""
    for parameter in parameters:
        if not parameter.unselected:
            parameter.widen()


def _is_dense_embedding(layer: nnx.Module) -> bool:
    return isinstance(layer, nnx.Embed) and not isinstance(layer.embedding, SwappedParam)


def _is_layer_param(visit: Visit) -> bool:
    layer = visit.ancestors[-1]
    return (
        visit.path.rpartition(".")[2] == param_name(layer)
        and vars(layer).get(param_name(layer)) is visit.node
    )


def _is_weight(visit: Visit) -> bool:
    if _is_layer_param(visit) or isinstance(visit.node, SwappedParam):
        return True
    if not isinstance(visit.node, nnx.Param) or isinstance(visit.ancestors[-1], (*SWAPPABLE, *_ADAPTERS)):
        return False
    is_vector = visit.path.rpartition(".")[2] in ("bias", "scale")  # Stacked, these have two axes too.
    return not is_vector and len(getattr(visit.node.get_value(), "shape", ())) > 1


def _parameter(visits: list[Visit]) -> Parameter:
    parameter, layouts = Parameter(visits[0].node, {v.path: v.ancestors[-1] for v in visits}), set()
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
    if isinstance(parameter.holder, PackedParam) and parameter.holder.is_raw:
        parameter.make_raw(parameter.holder.layout, None)
    return parameter
