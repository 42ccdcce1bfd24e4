"""Carries sharding and Flax's metadata from a dense variable to the packed ones, and back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from flax import nnx
from flax.core import spmd
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import mesh_axes, padded_spec
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.placement import Placement, leaf_names

STALE_COPY = (
    "These block scales have a prepacked copy, which would keep the old values. Call "
    "jax_nvfp4.nnx.set_weight, or configure(layer, prepack=False) first."
)


class Packed(nnx.Variable):
    """Part of an NVFP4 weight: unsigned integers, and no `nnx.Param`, so that training leaves it alone."""


class PrepackedScales(Packed):
    """Block scales that have a swizzled copy, which a write to them alone would leave stale.

    A pure dict gets past these checks. Flax writes its arrays one at a time, and a variable cannot see
    whether the copy comes next, as it does in a prepacked model's dict. `configure(model, prepack=True)`
    derives the copy again.
    """

    def set_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(STALE_COPY)

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        if not isinstance(variable_state, PrepackedScales):  # Then the state has no copy either.
            raise TypeError(STALE_COPY)
        super().update_from_state(variable_state)


@dataclasses.dataclass(frozen=True)
class DenseVariable:
    """What the packed variables do not say about the dense one. Stack axes are left out.

    Attributes:
        kind: Its class.
        names: Flax's `out_sharding` names, if it had any.
        spec: The array's mesh axes. They are only a hint, so sharded and unsharded models compare equal.
    """

    kind: type
    names: tuple[Any, ...] | None
    spec: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, variable: nnx.Variable, layout: Layout) -> "DenseVariable":
        value, names = variable.get_value(), _names(variable)
        spec = getattr(_sharding(value), "spec", ())
        if names and len(names) != layout.ndim:
            names = padded_spec(names, len(value.shape))[-layout.ndim :]
        return cls(type(variable), names, padded_spec(spec, len(value.shape))[-layout.ndim :])


def packed_like(old: nnx.Variable, layout: Layout) -> Callable[[str, Any], Packed]:
    """Returns a function that makes the `Packed` variable of a leaf, placed and annotated as `old` is."""
    value, names, metadata = old.get_value(), _names(old), _metadata(old)
    placement = Placement.of(value, layout)
    if names:
        rules = dict(spmd.composite_rules(spmd.get_logical_axis_rules(), metadata.get("sharding_rules")))
        names = placement.fold_names(names, layout, len(value.shape), rules)

    def make(leaf: str, array: Any) -> Packed:
        annotations = metadata | {"out_sharding": leaf_names(leaf, names)} if names else metadata
        # Under a trace only the names know the sharding, so Flax applies them. Elsewhere it may lack a mesh.
        if isinstance(array, jax.core.Tracer) and old.eager_sharding:
            return Packed(placement.put(leaf, array), **annotations)
        return _variable(Packed, placement.put(leaf, array), annotations, old.eager_sharding)

    return make


def dense_sharding(codes: Packed, layout: Layout, origin: DenseVariable) -> jax.sharding.Sharding | None:
    """Returns the sharding of the dense weight that these codes stand for, or `None` if they have none."""
    value = codes.get_value()
    sharding = Placement.of(value, layout.folded).sharding
    if not isinstance(sharding, NamedSharding):
        return sharding
    shape, folded = (
        layout.unfolded_shape((*value.shape[:-1], layout.k)),
        padded_spec(tuple(sharding.spec), value.ndim),
    )

    def shards(entry: Any) -> int:
        return math.prod(sharding.mesh.shape.get(name, 0) for name in mesh_axes(entry))

    # The hint holds unless the model has been sharded in another way since.
    spec = (*folded[: len(shape) - layout.ndim], *origin.spec)
    if all(shards(entry) and size % shards(entry) == 0 for size, entry in zip(shape, spec, strict=True)):
        hinted = sharding.update(spec=PartitionSpec(*spec))
        if Placement.of(jax.ShapeDtypeStruct(shape, "f4", sharding=hinted), layout).sharding == sharding:
            return hinted
    leading, n, k = layout.group(range(len(shape)))
    entries = {
        next((axis for axis in group if axis is not None and shape[axis] % shards(entry) == 0), None): entry
        for group, entry in zip((*zip(leading), n, k), folded, strict=True)
    }
    return sharding.update(spec=PartitionSpec(*map(entries.get, range(len(shape)))))


def param_like(codes: Packed, layout: Layout, origin: DenseVariable, dense: Any) -> nnx.Variable:
    """Wraps a dense array, which is in its place already, as the variable that these codes replaced."""
    metadata = _metadata(codes)
    if origin.names:
        stack = (_names(codes) or ())[: -2 - len(layout.batch)]
        metadata["out_sharding"] = (*stack, *origin.names)
    return _variable(origin.kind, dense, metadata, codes.eager_sharding)


def _variable(kind: Any, array: Any, metadata: dict[str, Any], eager_sharding: bool) -> Any:
    """Makes a variable without the sharding constraint that its constructor would derive from `metadata`."""
    return kind.from_metadata(array, Packed(array, eager_sharding=eager_sharding).get_metadata() | metadata)


def _metadata(variable: nnx.Variable) -> dict[str, Any]:
    # Hooks transform floats, and were applied when the weight was read.
    items = variable.get_metadata(exclude_required=True).items()
    return {key: value for key, value in items if not key.startswith("on_") and key != "out_sharding"}


def _names(variable: nnx.Variable) -> tuple[Any, ...] | None:
    names = variable.get_metadata().get("out_sharding")
    return tuple(getattr(names, "spec", names)) if names else None


def _sharding(value: Any) -> Any:
    return getattr(jax.typeof(value) if isinstance(value, jax.core.Tracer) else value, "sharding", None)
