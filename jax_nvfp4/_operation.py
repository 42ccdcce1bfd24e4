"""An operation describes itself by named axes, as an einsum does. Batching and sharding follow from those.

Axes in front of an operand's core axes come from `vmap` or from an operand of higher rank. Every result has
them all, and an operand has any subset.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_nvfp4._backends.extension import Gpu

Shape = tuple[int, ...]
Operands = dict[str, jax.Array]
Results = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Operation:
    """One subclass is one primitive, and its fields are the static parameters."""

    primitive: ClassVar[Primitive]  # `_primitives.define` sets it.
    # Operands whose leading axes fold into one axis of independent rows. `compute` gets them with that axis
    # in front, and puts it in front of its results. Leading axes of the other operands are looped over.
    rows: ClassVar[tuple[str, ...]] = ()
    # Those of `rows` that `compute` also takes without that axis, as one value for all rows.
    shared_rows: ClassVar[tuple[str, ...]] = ()

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        """The core axes, one letter each, of every possible operand (the weight first) and of the results."""
        raise NotImplementedError

    def result_types(self, shapes: Mapping[str, Shape]) -> Sequence[tuple[Shape, Any]]:
        """The core shapes and dtypes of the results, given the operands' core shapes."""
        raise NotImplementedError

    def pieces(self, shapes: Mapping[str, Shape]) -> Mapping[str, int]:
        """Into how many equal pieces, at most, each core axis can be split. One left out stays whole."""
        raise NotImplementedError

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        """The results on one device. `None` is any device that is not CUDA."""
        raise NotImplementedError

    def reduce(self, call: Call, operands: Operands, mesh_axes: tuple[Any, ...]) -> Results:
        """The results on one device, when `mesh_axes` split an axis that some result lacks."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation, the operands that are present, and for each leading axis the operands that have it."""

    operation: Operation
    names: tuple[str, ...]
    leading: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, operation: Operation, operands: Operands) -> Call:
        """The call whose leading axes are those of the operands' excess rank."""
        axes = operation.axes()[0]
        excess = {name: operand.ndim - len(axes[name]) for name, operand in operands.items()}
        owners = tuple(name for name in operands if excess[name])
        return cls(operation, tuple(operands), (owners,) * max(excess.values()))

    def bind(self, operands: Operands, partitioning: Any = None) -> Results:
        """Applies the primitive: to one device's arrays, unless `partitioning` comes from `_sharding`."""
        call = dataclasses.replace(self, names=tuple(operands))
        return self.operation.primitive.bind(
            *same_variance(operands).values(), call=call, partitioning=partitioning
        )

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def leading_of(self, name: str) -> list[int]:
        """The leading axes that an operand has."""
        return [axis for axis, owners in enumerate(self.leading) if name in owners]

    def core_shapes(self, shapes: Sequence[Shape]) -> dict[str, Shape]:
        return {name: shape[len(self.leading_of(name)) :] for name, shape in self.named(shapes).items()}

    def leading_shape(self, shapes: Sequence[Shape]) -> Shape:
        sizes: dict[int, int] = {}
        for name, shape in self.named(shapes).items():
            sizes.update(zip(self.leading_of(name), shape, strict=False))
        return tuple(sizes[axis] for axis in range(len(self.leading)))

    def result_types(self, shapes: Sequence[Shape]) -> list[tuple[Shape, np.dtype]]:
        leading, types = self.leading_shape(shapes), self.operation.result_types(self.core_shapes(shapes))
        return [((*leading, *shape), np.dtype(dtype)) for shape, dtype in types]

    def aligned(self, name: str, operand: jax.Array) -> jax.Array:
        """An operand with size 1 on the leading axes that it lacks, so that it broadcasts."""
        return jnp.expand_dims(operand, [i for i, owners in enumerate(self.leading) if name not in owners])

    def batched(self, flags: Sequence[bool]) -> Call:
        """This call with one more leading axis, in front, on the flagged operands."""
        owners = tuple(name for name, flag in self.named(flags).items() if flag)
        return dataclasses.replace(self, leading=(owners, *self.leading))


def same_variance(operands: Operands) -> Operands:
    """Inside `shard_map`, marks every operand as varying over the mesh axes that any of them does."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    union = frozenset().union(*map(varying, operands.values()))
    if not union:
        return operands

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(union - varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return {name: cast(array) for name, array in operands.items()}


def run(compute: Callable[..., Results], call: Call, *arrays: jax.Array) -> Results:
    """Reduces a call to the core computation: loops over some leading axes, and folds the rest into rows."""
    operation, operands = call.operation, call.named(arrays)
    present = [set(owners) & set(call.names) for owners in call.leading]
    looped = [axis for axis, owners in enumerate(present) if not owners <= set(operation.rows)]
    if looped:
        axis = looped[0]
        inner = dataclasses.replace(call, leading=call.leading[:axis] + call.leading[axis + 1 :])
        mapped = {
            name: jnp.moveaxis(operands[name], call.leading_of(name).index(axis), 0)
            for name in call.names
            if name in call.leading[axis]
        }
        results = lax.map(lambda one: run(compute, inner, *(operands | one).values()), mapped)
        return [jnp.moveaxis(result, 0, axis) for result in results]
    if not operation.rows:
        return compute(operands)

    shapes = [array.shape for array in arrays]
    leading, core = call.leading_shape(shapes), call.core_shapes(shapes)
    for name in call.names:
        if name in operation.rows and (call.leading_of(name) or name not in operation.shared_rows):
            full = jnp.broadcast_to(call.aligned(name, operands[name]), (*leading, *core[name]))
            operands[name] = full.reshape(math.prod(leading), *core[name])
    return [result.reshape((*leading, *result.shape[1:])) for result in compute(operands)]
