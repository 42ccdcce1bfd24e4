"""An operation describes itself by named axes, as an einsum does. Batching and sharding follow from those.

Axes in front of an operand's core axes are batch axes. They come from `vmap` or from an operand of higher
rank. Every result has them all, and an operand has any subset.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._format.fusion import SUFFIXES, Operands
from jax_nvfp4._format.swizzle import TILE_ROWS

Shape = tuple[int, ...]
Results = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Operation:
    """One subclass is one primitive, and its fields are the static parameters."""

    primitive: ClassVar[Primitive]  # `define` sets it.
    # Operands whose batch axes fold into one axis of independent rows. `compute` gets them with that axis in
    # front, and puts it in front of its results.
    rows: ClassVar[tuple[str, ...]] = ()
    # Those of `rows` that `compute` also takes without that axis, as one value for all rows.
    shared_rows: ClassVar[tuple[str, ...]] = ()

    @property
    def parallel_axes(self) -> tuple[str, ...]:
        """Core axes that stand for each other in different results. One mesh axis can split them all."""
        return ()

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        """The core axes, one letter each, of every possible operand (the weight first) and of the results.

        Those of an NVFP4Array are the axes of its codes.
        """
        raise NotImplementedError

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        """The core shapes and dtypes of the results, given abstract operands with only their core axes."""
        raise NotImplementedError

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        """Into how many equal shards, at most, each core axis can be split. One left out stays whole."""
        return {}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        """The results on one device. `None` is the CPU."""
        raise NotImplementedError

    def compute_stack(self, gpu: Gpu | None, stacked: Operands, shared: Operands) -> Results:
        """`compute` for each weight of a stack. Its axis leads the `stacked` operands and the results."""
        return lax.map(lambda one: self.compute(gpu, one | shared), stacked)

    def reduce(self, signature: Signature, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        """The results on one device, when `mesh_axes` split an axis that some result lacks."""
        raise NotImplementedError

    def unbatchable(self, signature: Signature, axes: set[int], stack_axes: set[int]) -> bool:
        """Whether it must be `unfused` to take these batch `axes`, which are not only on its `rows`."""
        return False

    def unfused(self, signature: Signature, operands: Operands) -> Results:
        """The results on one device, from simpler operations and plain JAX."""
        raise NotImplementedError

    def for_partitioner(self, signature: Signature, operands: Operands) -> Results | None:
        """The results from simpler operations, if XLA's partitioner would gather this one's weight."""
        return None


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array among an operation's operands."""

    operand: str
    core_axes: str
    batch_axes: tuple[int, ...]  # In ascending order.


@dataclasses.dataclass(frozen=True)
class Signature:
    """A primitive's parameter: the operation, how its arrays make up its operands, and their axes."""

    operation: Operation
    tree: Any
    leaves: tuple[Leaf, ...]
    batch_rank: int

    @classmethod
    def of(cls, operation: Operation, operands: Operands) -> Signature:
        """Describes operands whose excess axes, where they have any, are the same batch axes."""
        leaves = []
        for name in sorted(operands):  # The order in which JAX flattens a dict.
            arrays = jax.tree.leaves(operands[name])
            for array, core in zip(
                arrays, _leaf_axes(operands[name], operation.axes()[0][name]), strict=True
            ):
                leaves.append(Leaf(name, core, tuple(range(array.ndim - len(core)))))
        rank = max(len(leaf.batch_axes) for leaf in leaves)
        return cls(operation, jax.tree.structure(operands), tuple(leaves), rank)

    def __str__(self) -> str:
        return str(self.operation)

    @property
    def weights(self) -> list[int]:
        """The position of each weight's first array."""
        name, names = next(iter(self.operation.axes()[0])), [leaf.operand for leaf in self.leaves]
        return [names.index(name + suffix) for suffix in SUFFIXES if name + suffix in names]

    def bind(self, arrays: Sequence[jax.Array], partitioning: Any = None) -> Results:
        """Applies the primitive: to one device's arrays, unless `partitioning` comes from `sharding`."""
        return self.operation.primitive.bind(
            *same_variance(list(arrays)), signature=self, partitioning=partitioning
        )

    def core_operands(self, shapes: Sequence[Shape]) -> Operands:
        """Abstract operands without their batch axes. Only their shapes mean anything."""
        cores = [shape[len(leaf.batch_axes) :] for leaf, shape in zip(self.leaves, shapes, strict=True)]
        return self.tree.unflatten([jax.ShapeDtypeStruct(shape, np.float32) for shape in cores])

    def batch_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The sizes of the batch axes. One that no array has counts as 1."""
        sizes = dict.fromkeys(range(self.batch_rank), 1)
        for leaf, shape in zip(self.leaves, shapes, strict=True):
            sizes.update(zip(leaf.batch_axes, shape, strict=False))
        return tuple(sizes.values())

    def result_types(self, shapes: Sequence[Shape]) -> list[tuple[Shape, np.dtype]]:
        batch, types = self.batch_shape(shapes), self.operation.result_types(self.core_operands(shapes))
        return [((*batch, *shape), np.dtype(dtype)) for shape, dtype in types]

    def over_batch(self, function: Callable[[Operands], Results], operands: Operands) -> Results:
        """Maps a function over the batch axes, but for the last ones if they are only more rows."""
        operation, rank = self.operation, self.batch_rank
        has_rows = [leaf.operand in {*operation.rows} - {*operation.shared_rows} for leaf in self.leaves]
        while rank and [rank - 1 in leaf.batch_axes for leaf in self.leaves] == has_rows:
            rank -= 1

        def mapped(*arrays: jax.Array) -> Results:
            return function(self.tree.unflatten(arrays))

        outer: Callable[..., Results] = mapped
        for axis in reversed(range(rank)):
            outer = jax.vmap(outer, tuple(0 if axis in leaf.batch_axes else None for leaf in self.leaves))
        return outer(*jax.tree.leaves(operands))

    def batched(self, flags: Sequence[bool]) -> Signature:
        """This signature with one more batch axis, in front, on the flagged arrays."""
        leaves = tuple(
            dataclasses.replace(leaf, batch_axes=(0,) * flag + tuple(axis + 1 for axis in leaf.batch_axes))
            for leaf, flag in zip(self.leaves, flags, strict=True)
        )
        return dataclasses.replace(self, leaves=leaves, batch_rank=self.batch_rank + 1)


def _leaf_axes(operand: Any, axes: str) -> list[str]:
    """The core axes of each array of an operand."""
    if not isinstance(operand, NVFP4Array):
        return [axes]
    if operand.swizzled_for is None:
        return [axes, axes, axes[:-1]]
    # Swizzled scales can be split only into whole tiles, and only along N.
    return [axes, axes, axes[:-1], "rc" if operand.swizzled_for[0] % TILE_ROWS else axes[-2] + "c"]


def max_k_shards(k: Any) -> int:
    """Into how many equal shards K can be split without cutting a block."""
    return k // BLOCK_SIZE if isinstance(k, int) and k % BLOCK_SIZE == 0 else 1


def same_variance(tree: Any) -> Any:
    """Inside `shard_map`, marks every array as varying over the mesh axes that any of them does."""
    union = {name for array in jax.tree.leaves(tree) for name in jax.typeof(array).manual_axis_type.varying}
    return jax.tree.map(lambda array: varying_over(array, union), tree) if union else tree


def varying_over(x: jax.Array, names: Iterable[Any]) -> jax.Array:
    missing = set(names) - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x
