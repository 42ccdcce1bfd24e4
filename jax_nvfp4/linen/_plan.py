"""Which weights of a Linen model are packed, where they lie, and how the model runs on them.

Users see them in a collection of their own, so that no optimizer does. For the length of an `apply` each goes
back to where its dense weight was, and `accept_packed` shows the model a dense array there.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import flax
import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util
from flax.core import meta

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._swap import conversion
from jax_nvfp4._swap.accepting import accept_packed
from jax_nvfp4._swap.conversion import LEAVES
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.packed import PackedWeight, dequantize_params, packed_like
from jax_nvfp4._swap.placement import Placement, leaf_names

COLLECTION = "nvfp4"

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Swap:
    """What the packed leaves of one weight do not say about the dense one.

    Attributes:
        narrowed: Whether the model casts it to 16 bits before a wider product.
        names: The axis names of its `nn.Partitioned` box.
        box: A box of any other kind, emptied.
    """

    layout: Layout
    dtype: np.dtype
    narrowed: bool
    explicit_spec: tuple[Any, ...] | None
    names: tuple[Any, ...] | None
    box: Any

    @classmethod
    def of(cls, dense: Any, layout: Layout, weight: NVFP4Array, narrowed: bool) -> "Swap":
        spec = getattr(packed_like(value_of(dense), weight, layout), "explicit_spec", None)
        if isinstance(dense, nn.Partitioned):
            return cls(layout, weight.dtype, narrowed, spec, dense.names, None)
        box = dense.replace_boxed(None) if isinstance(dense, meta.AxisMetadata) else None
        return cls(layout, weight.dtype, narrowed, spec, None, box)

    def as_param(self, leaves: list[Any], quantize_x: bool | str) -> Any:
        """Returns what takes the dense weight's place in `params`, boxed as that was."""
        matrices = NVFP4Array(*map(value_of, leaves), dtype=self.dtype)
        weight = PackedWeight(matrices, self.layout, quantize_x, self.explicit_spec)
        if self.names is not None and isinstance(leaves[0], nn.Partitioned):
            return leaves[0].replace(value=weight, names=self.names)
        return weight if self.box is None else self.box.replace_boxed(weight)


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that a swapped module knows beyond its own class."""

    swaps: Mapping[Path, Swap]
    method: str
    quantize_x: bool | str

    def pack(self, variables: Any) -> Any:
        """Returns the variables with each of the plan's weights that is still dense packed."""
        params, packed = traverse_util.flatten_dict(variables.get("params", {})), {}
        for path, swap in self.swaps.items():
            if path in params:
                weight, _ = conversion.pack(
                    name_of(path), value_of(params[path]), swap.layout, self.method, swap.narrowed
                )
                packed[path] = leaves_of(weight, params[path], swap.layout)
        return with_packed(variables, packed)

    def in_params(self, variables: Mapping[str, Any]) -> tuple[Any, list[Path]]:
        """Moves the packed weights into `params`, and also returns their paths. A dense one may stand in."""
        flat, moved = _flatten(variables), []
        for path, swap in self.swaps.items():
            is_packed = all((COLLECTION, *path, leaf) in flat for leaf in LEAVES)
            if is_packed and ("params", *path) in flat:
                raise ValueError(
                    f"The variables hold {'.'.join(path)} twice: dense in 'params', and packed in "
                    f"{COLLECTION!r}. Drop one. quantize_model packs a dense one again."
                )
            if is_packed:
                leaves = [flat.pop((COLLECTION, *path, leaf)) for leaf in LEAVES]
                flat["params", *path] = swap.as_param(leaves, self.quantize_x)
                moved.append(path)
            elif ("params", *path) not in flat:
                raise ValueError(
                    f"The variables have no NVFP4 weight for {name_of(path) or 'the model'}. Pass the "
                    f"{COLLECTION!r} collection too, as in {{**variables, 'params': params}}."
                )
        return _unflatten(flat, like=variables), moved

    def apply(self, dense: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Does `dense.apply` on packed variables."""
        inner, moved = self.in_params(variables)
        try:
            result, updated = _apply_packed(inner, _Hashed(dense), moved, args, kwargs)
        except jax.errors.JAXTypeError:
            result, updated = _apply(dequantize_params(inner), _Hashed(dense), moved, args, kwargs)
            warnings.warn(
                "This call needs an array's values, so it cannot be traced, and the packed weights are "
                "dequantized for it. The result is right, but slow.",
                RuntimeWarning,
                stacklevel=3,
            )
        if updated is None:
            return result
        given = _flatten(variables)
        kept = {path: {leaf: given[COLLECTION, *path, leaf] for leaf in LEAVES} for path in moved}
        return result, with_packed(updated, kept if "params" in updated else {})


def name_of(path: Path) -> str:
    """Names a weight for patterns and the report: by its layer, if it is a stock layer's."""
    return ".".join(path[:-1] if path[-1] in ("kernel", "embedding") else path)


def value_of(variable: Any) -> Any:
    """Returns what a box holds, without the sharding constraint that unboxing may add."""
    return jax.tree.leaves(variable)[0] if isinstance(variable, meta.AxisMetadata) else variable


def leaves_of(weight: NVFP4Array, dense: Any, layout: Layout) -> dict[str, Any]:
    """Returns the arrays to store for a packed weight, boxed with axis names if the dense one is."""
    leaves = {leaf: getattr(weight, leaf) for leaf in LEAVES}
    if not isinstance(dense, nn.Partitioned):
        return leaves
    rules = dict(getattr(dense, "rules", None) or nn.get_logical_axis_rules())
    names = Placement.of(dense.value, layout).fold_names(dense.names, layout, len(dense.value.shape), rules)
    return {leaf: dense.replace(value=array, names=leaf_names(leaf, names)) for leaf, array in leaves.items()}


def with_packed(variables: Mapping[str, Any], packed: Mapping[Path, Mapping[str, Any]]) -> Any:
    """Returns `variables` with these weights gone from `params`, and their leaves in our collection."""
    flat = _flatten(variables)
    for path, leaves in packed.items():
        flat.pop(("params", *path), None)
        flat.update({(COLLECTION, *path, leaf): value for leaf, value in leaves.items()})
    return _unflatten(flat, like=variables)


@dataclasses.dataclass(frozen=True)
class _Hashed:
    """A module as a static argument. Without this, one with a list in a field would compile on every call."""

    module: nn.Module

    def __hash__(self) -> int:
        return hash(type(self.module))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Hashed) and bool(self.module == other.module)
        except (TypeError, ValueError):  # Their fields hold different arrays.
            return False


def _apply(variables: Any, dense: _Hashed, packed: list[Path], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the result, and any mutable collections without the packed weights, which would be expanded."""
    result = dense.module.apply(variables, *args, **kwargs)
    if kwargs.get("mutable", False) is False and not kwargs.get("capture_intermediates"):
        return result, None
    return result[0], with_packed(result[1], {path: {} for path in packed})


_apply_packed = accept_packed(_apply)


def _flatten(variables: Mapping[str, Any]) -> dict[Path, Any]:
    return traverse_util.flatten_dict(dict(variables), keep_empty_nodes=True)


def _unflatten(flat: dict[Path, Any], like: Mapping[str, Any]) -> Any:
    tree = traverse_util.unflatten_dict({p: v for p, v in flat.items() if p != ("params",)})
    if "params" in like:  # A model without biases may have none left.
        tree.setdefault("params", {})
    return flax.core.freeze(tree) if isinstance(like, flax.core.FrozenDict) else tree
