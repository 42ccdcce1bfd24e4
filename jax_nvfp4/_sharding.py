"""Keeps a primitive local under every kind of mesh. Left to itself, XLA would gather its operands.

One rule decides who computes what. Explicit axes apply it while tracing, with `shard_map`. Auto axes are
known only to XLA's partitioner, which asks for it through `custom_partitioning`. Manual axes need nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.partition_spec import mesh_axes
from jax_nvfp4._operation import Call, Operands, Results, Shape

Label = str | int  # A core axis's letter, or a leading axis's number.


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The labels of a call's operands and results, and into how many pieces each can be split at most."""

    operands: list[list[Label]]
    results: list[list[Label]]
    pieces: dict[Any, int]

    @classmethod
    def of(cls, call: Call, shapes: Sequence[Shape]) -> "_Axes":
        inputs, outputs = call.operation.axes()
        leading = call.leading_shape(shapes)
        return cls(
            [[*call.leading_of(name), *inputs[name]] for name in call.names],
            [[*range(len(leading)), *letters] for letters in outputs],
            {**dict(enumerate(leading)), **call.operation.pieces(call.core_shapes(shapes))},
        )


@dataclasses.dataclass(frozen=True)
class _Split:
    """Where operands and results lie, and what one device computes."""

    operands: tuple[PartitionSpec, ...]
    results: tuple[PartitionSpec, ...]
    compute: Callable[..., tuple[jax.Array, ...]]


def _split(call: Call, shapes: Sequence[Shape], specs: Sequence[PartitionSpec], mesh: Any) -> _Split:
    """Rows stay where they are, and the weight stays on all other mesh axes, as long as no block is cut.

    So a mesh axis that splits both, as in FSDP, gathers the packed weight.
    """
    axes = _Axes.of(call, shapes)
    weight = next(name for name in call.operation.axes()[0] if name in call.names)
    claims = [
        (isinstance(label, str), name not in call.operation.rows, label, entry)
        for name, labels, spec in zip(call.names, axes.operands, specs, strict=True)
        for label, entry in zip(labels, spec, strict=False)
        if name == weight or isinstance(label, int)
    ]
    given: dict[Label, tuple[Any, ...]] = {}
    for *_, label, entry in sorted(claims, key=lambda claim: claim[:2]):
        free = tuple(axis for axis in mesh_axes(entry) if not any(axis in taken for taken in given.values()))
        if free and axes.pieces.get(label, 1) % math.prod(mesh.shape[axis] for axis in free) == 0:
            given.setdefault(label, free)

    summed = [taken for label, taken in given.items() if any(label not in labels for labels in axes.results)]
    reduced = tuple(axis for taken in summed for axis in taken)

    def compute(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        operands = call.named(arrays)
        return tuple(call.operation.reduce(call, operands, reduced) if reduced else call.bind(operands))

    def spec_of(labels: list[Label]) -> PartitionSpec:
        return PartitionSpec(*map(given.get, labels))

    return _Split(tuple(map(spec_of, axes.operands)), tuple(map(spec_of, axes.results)), compute)


def _shardy_rule(call: Call, shapes: Sequence[Shape], witness: bool) -> tuple[str, dict[str, Any]]:
    """The call in Shardy's notation. Axes of K, K/2 and K/16 share one factor, of the smallest size."""
    axes = _Axes.of(call, shapes)
    operands = (
        [*axes.operands, [*axes.operands[call.names.index("x")][:-1], "w"]] if witness else axes.operands
    )
    words = [
        " ".join(f"f{label}" if axes.pieces.get(label, 1) != 1 else f"f{label}_only{i}" for label in labels)
        for i, labels in enumerate(operands + axes.results)
    ]
    kept = {label for labels in axes.results for label in labels}
    summed = tuple(f"f{label}" for label, pieces in axes.pieces.items() if pieces != 1 and label not in kept)
    rule = f"{', '.join(words[: len(operands)])} -> {', '.join(words[len(operands) :])}"
    return rule, {"reduction_factors": summed}


def _witness(x: jax.Array, weight: jax.Array) -> jax.Array:
    """An array with the rows of `x` that is larger than the weight. It is never computed.

    Where a mesh axis splits both the rows and the weight, Shardy lays out the result after the larger
    operand. This makes that the rows, as `_split` has it.
    """
    padding = weight.size // math.prod(x.shape[:-1]) + 1
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])


def partitioned(call: Call, *arrays: jax.Array) -> Results:
    """The call in a program on several devices, in a form that XLA's partitioner can split."""
    shapes, operands = [array.shape for array in arrays], call.named(arrays)
    witnesses = [_witness(operands["x"], operands["codes"])] if "x" in operands else []

    def local(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(call.bind(call.named(arrays[: len(shapes)])))

    def partition(mesh: Any, given: Any, results: Any) -> tuple[Any, ...]:
        if mesh.empty:  # The program's shardings name no axes, so every device does all the work.
            devices = sorted(given[0].sharding.device_set, key=lambda device: device.id)
            whole = NamedSharding(jax.sharding.Mesh(np.array(devices), "all"), PartitionSpec())
            return whole.mesh, local, (whole,) * len(results), (whole,) * len(given)
        shardings = [operand.sharding for operand in given]
        split = _split(call, shapes, [sharding.spec for sharding in shardings[: len(shapes)]], mesh)

        def compute(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this under whatever mesh the user has set, but the arrays are one device's.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return split.compute(*arrays[: len(shapes)])

        on_mesh = functools.partial(NamedSharding, mesh)
        wanted = (*map(on_mesh, split.operands), *shardings[len(shapes) :])
        return mesh, compute, tuple(map(on_mesh, split.results)), wanted

    function = custom_partitioning(local)
    function.def_partition(partition, sharding_rule=lambda *_: _shardy_rule(call, shapes, bool(witnesses)))
    return function(*arrays, *witnesses)


@functools.cache
def _partitioning() -> Any:
    """The parameter of a primitive that may have to be `partitioned`.

    That is decided at lowering, so that a program on one device holds no trace of it and can be exported and
    cached. But JAX gives the devices to lowering only if the program holds a `custom_partitioning` somewhere,
    parameters included. So this is a program with one.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(identity)(np.float32(0))


def apply(call: Call, operands: Operands) -> Results:
    """Applies an operation's primitive to arrays that may be sharded in any way."""
    arrays, shardings = list(operands.values()), [jax.typeof(array).sharding for array in operands.values()]
    context = jax.sharding.get_abstract_mesh()
    mesh = next((sharding.mesh for sharding in shardings if not sharding.mesh.empty), context)
    if not mesh.explicit_axes:
        local = mesh.manual_axes or context.manual_axes or any(0 in array.shape for array in arrays)
        return call.bind(operands, None if local else _partitioning())

    split = _split(call, [array.shape for array in arrays], [sharding.spec for sharding in shardings], mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.sharding.reshard(arrays, list(split.operands))
        if mesh.auto_axes and not mesh.manual_axes:  # Only the partitioner sees all axes.

            def on_auto_axes(*arrays: jax.Array) -> tuple[jax.Array, ...]:
                return tuple(apply(call, call.named(arrays)))

            return jax.sharding.auto_axes(on_auto_axes, axes=mesh.explicit_axes, out_sharding=split.results)(
                *arrays
            )
        # Naming the axes when all are Explicit fails under vmap. The empty set means all of them.
        names = frozenset(mesh.explicit_axes if mesh.auto_axes or mesh.manual_axes else ())
        return jax.shard_map(
            split.compute, in_specs=split.operands, out_specs=split.results, axis_names=names
        )(*arrays)
