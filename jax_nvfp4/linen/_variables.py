"""Where packed kernels lie in Linen's variables.

Users see them in a collection of their own, so that no optimizer does. A model's `nn.scan` or `nn.vmap` names
only `params`, so for the length of an `apply` each is boxed and put back where its dense kernel was.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct, traverse_util
from flax.core import meta

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._swap.contraction import warn_of_dense_read
from jax_nvfp4._swap.conversion import LEAVES, convert
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.placement import Placement, leaf_names

COLLECTION = "nvfp4"

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Swap:
    """How one kernel is packed. `stack_axes` are those that the model scans or maps over, outermost first."""

    layout: Layout
    dtype: np.dtype
    stack_axes: tuple[int, ...]


class KernelBox(struct.PyTreeNode, meta.AxisMetadata):
    """A packed kernel in `params`. Only code that reads it past its layer ever unboxes it."""

    weight: NVFP4Array
    layout: Layout = struct.field(pytree_node=False)
    quantize_x: bool = struct.field(pytree_node=False)

    def unbox(self) -> jax.Array:
        warn_of_dense_read()
        return self.layout.unfold(dequantize(self.weight))

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: Any) -> "KernelBox":
        return self

    remove_axis = add_axis


def stack_first(kernel: Any, stack_axes: tuple[int, ...]) -> Any:
    """The kernel with its stack axes in front. It may be abstract, or boxed with axis names."""
    if not any(stack_axes):
        return kernel
    if isinstance(kernel, nn.Partitioned):
        return kernel.replace(value=stack_first(kernel.value, stack_axes), names=_swapped(kernel.names))
    if not isinstance(kernel, jax.ShapeDtypeStruct):
        return jnp.swapaxes(kernel, 0, 1)
    sharding = kernel.sharding
    if isinstance(sharding, jax.sharding.NamedSharding):
        sharding = sharding.update(
            spec=jax.sharding.PartitionSpec(*_swapped((*sharding.spec, None, None)[: kernel.ndim]))
        )
    return jax.ShapeDtypeStruct(_swapped(kernel.shape), kernel.dtype, sharding=sharding)


def pack(
    kernel: Any, layout: Layout, method: str, largest: Any = None
) -> tuple[dict[str, Any], float | None]:
    """The leaves of a kernel `[*stack, ...]`, boxed with axis names if it is, and their error."""
    dense = value_of(kernel)
    weight, error = convert(dense, layout, method, largest)
    leaves = {leaf: getattr(weight, leaf) for leaf in LEAVES}
    if isinstance(kernel, nn.Partitioned):
        rules = dict(getattr(kernel, "rules", None) or nn.get_logical_axis_rules())
        names = Placement.of(dense, layout).fold_names(kernel.names, layout, len(dense.shape), rules)
        leaves = {leaf: kernel.replace(value=a, names=leaf_names(leaf, names)) for leaf, a in leaves.items()}
    return leaves, error


def value_of(variable: Any) -> Any:
    return variable.value if isinstance(variable, nn.Partitioned) else variable


def with_packed(variables: Mapping[str, Any], packed: Mapping[Path, Mapping[str, Any]]) -> Any:
    """`variables` with these kernels gone from `params`, and their leaves in our collection."""
    flat = _flatten(variables)
    for path, leaves in packed.items():
        del flat["params", *path]
        flat.update({(COLLECTION, *path, leaf): value for leaf, value in leaves.items()})
    return _unflatten(flat, like=variables)


def with_boxes(variables: Mapping[str, Any], swaps: Mapping[Path, Swap], quantize_x: bool) -> Any:
    """The variables that the model itself runs on."""
    flat = _flatten(variables)
    for path, swap in swaps.items():
        is_packed = all((COLLECTION, *path, leaf) in flat for leaf in LEAVES)
        if ("params", *path) in flat:
            if is_packed:
                raise both_dense_and_packed(path)
            continue
        if not is_packed:
            raise ValueError(
                f"The variables have no NVFP4 kernel for {'.'.join(path[:-1]) or 'the model'}. Pass the "
                f"{COLLECTION!r} collection too, as in {{**variables, 'params': params}}."
            )
        leaves = (meta.unbox(flat.pop((COLLECTION, *path, leaf))) for leaf in LEAVES)
        # The leaves are stored stack first. A scan over axis 1 swaps them back, and XLA cancels the two.
        weight = NVFP4Array(*(stack_first(leaf, swap.stack_axes) for leaf in leaves), dtype=swap.dtype)
        flat["params", *path] = KernelBox(weight, swap.layout, quantize_x)
    return _unflatten(flat, like=variables)


def both_dense_and_packed(path: Path) -> ValueError:
    """Makes the error for variables that leave it open which of two weights is to run."""
    return ValueError(
        f"The variables hold {'.'.join(path)} twice: dense in 'params', and packed in {COLLECTION!r}. Drop "
        "one. quantize_model packs a dense one again."
    )


def without_boxes(updated: Mapping[str, Any], variables: Mapping[str, Any]) -> Any:
    """The collections that an `apply` returned, as the user knows them."""
    flat, given = _flatten(updated), _flatten(variables)
    boxed = [path[1:] for path, value in flat.items() if isinstance(value, KernelBox)]
    return with_packed(updated, {p: {leaf: given[COLLECTION, *p, leaf] for leaf in LEAVES} for p in boxed})


def _flatten(variables: Mapping[str, Any]) -> dict[Path, Any]:
    return traverse_util.flatten_dict(dict(variables), keep_empty_nodes=True)


def _unflatten(flat: dict[Path, Any], like: Mapping[str, Any]) -> Any:
    tree = traverse_util.unflatten_dict({p: v for p, v in flat.items() if p != ("params",)})
    if "params" in like:  # A model without biases may have none left.
        tree.setdefault("params", {})
    return flax.core.freeze(tree) if isinstance(like, flax.core.FrozenDict) else tree


def _swapped(items: Any) -> tuple[Any, ...]:
    return (items[1], items[0], *items[2:])
