"""Quantizes one layer's weight, whether it is concrete, traced or abstract."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array, abstract_array
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.placement import Placement, is_concrete
from jax_nvfp4._swap.reshaping import explicit_part

LEAVES = ("codes", "block_scales", "scale_bits")

_HOST_PART_BYTES = 2**28


@default_modes()
def largest_magnitudes(path: str, dense: Any, layout: Layout) -> np.ndarray | None:
    """Each matrix's largest magnitude, if the values are known. Raises if one is not finite."""
    if not is_concrete(dense):
        return None
    with jax.ensure_compile_time_eval():
        largest = np.asarray(on_mesh_of(dense, _largest, PartitionSpec())(dense, layout=layout))
    if not np.isfinite(largest).all():
        raise ValueError(f"The weights of {path or 'the layer'} hold NaN or infinity. Nothing was swapped.")
    return largest


@default_modes()
def convert(
    dense: Any, layout: Layout, method: str, largest: np.ndarray | None = None
) -> tuple[NVFP4Array, float | None]:
    """The `[*stack, *batch, N, K]` weight, placed like `dense`, and its relative error if that is known.

    `largest` gives each matrix's second-level scale, where it is known or shared with another layer.
    """
    placement, dtype = Placement.of(dense, layout), jax.dtypes.canonicalize_dtype(dense.dtype)
    if isinstance(dense, jax.ShapeDtypeStruct):
        leaves, error = jax.tree.leaves(abstract_array(layout.folded_shape(dense.shape))), None
    else:
        specs = tuple(getattr(placement.of_leaf(leaf), "spec", None) for leaf in LEAVES)
        run = on_mesh_of(dense, _convert, (specs, PartitionSpec()))
        leaves, error = run(dense, largest, layout=layout, method=method)
    # Reading the error also waits, so that no queue of layers builds up on the device.
    known_error = float(error) if error is not None and is_concrete(error) else None
    return place(NVFP4Array(*leaves, dtype=dtype), dense, layout), known_error


def pack(
    path: str, dense: Any, layout: Layout, method: str, narrowed: bool = False
) -> tuple[NVFP4Array, float | None]:
    """Checks and converts a weight. A large stack in host memory goes to the device in parts.

    Args:
        narrowed: Whether the values must survive a cast to 16 bits. See `for_power_of_two_scales`.
    """
    if not isinstance(dense, np.ndarray):
        largest = largest_magnitudes(path, dense, layout)
        if narrowed and largest is not None:
            largest = for_power_of_two_scales(largest, method)
        return convert(dense, layout, method, largest)
    parts = [
        pack(path, jnp.asarray(part), of_part, method, narrowed)
        for part, of_part in _host_parts(dense, layout)
    ]
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(weight for weight, _ in parts))
    errors = [error for _, error in parts if error is not None]
    return joined, math.sqrt(np.mean(np.square(errors))) if errors else None


@default_modes()
def for_power_of_two_scales(largest: np.ndarray, method: str) -> np.ndarray:
    """Raises each matrix's largest magnitude until its second-level scale is a power of two.

    A code times a block scale has six significant bits, so the dequantized values are then exact in bfloat16.
    A model that casts such a weight down computes what `matmul` does, which never rounds a weight.
    """
    with jax.ensure_compile_time_eval():
        top = round(1 / float(specification.second_level_scale(jnp.ones((), np.float32), method)))
    raised = np.ldexp(float(top), np.frexp(np.float64(largest) / top)[1])
    return np.where(raised < np.finfo(np.float32).max, raised, largest).astype(np.float32)


def place(weight: NVFP4Array, dense: Any, layout: Layout) -> NVFP4Array:
    """Gives a packed weight's arrays the devices and the sharding of the weight that it replaces."""
    placement = Placement.of(dense, layout)
    return dataclasses.replace(
        weight, **{name: placement.put(name, getattr(weight, name)) for name in LEAVES}
    )


def _host_parts(dense: np.ndarray, layout: Layout) -> Iterator[tuple[np.ndarray, Layout]]:
    """Splits a weight along the axis that becomes the first of the packed arrays, if that is no row axis."""
    axis, *_ = *layout.group(range(dense.ndim))[0], None
    if axis is None or (layout.splits and dense.ndim == layout.ndim):
        yield dense, layout
        return
    step = max(1, _HOST_PART_BYTES * dense.shape[axis] // dense.nbytes)
    for part in np.split(dense, range(step, dense.shape[axis], step), axis):
        yield part, dataclasses.replace(layout, shape=part.shape) if dense.ndim == layout.ndim else layout


def relative_error(matrices: jax.Array, weight: NVFP4Array) -> jax.Array:
    """In L2. The specification's dequantizer fuses into the sums, where a kernel would fill a buffer."""
    unit = jnp.max(weight.to_packed()[2])  # keeps the squares within float32
    exact = matrices.astype(jnp.float32) / unit
    rounded = (
        specification.dequantize(weight.codes, weight.block_scales, weight.scale_bits, jnp.float32) / unit
    )
    return jnp.sqrt(jnp.sum(jnp.square(rounded - exact)) / jnp.maximum(jnp.sum(jnp.square(exact)), 1e-30))


def _largest(dense: jax.Array, *, layout: Layout) -> jax.Array:
    return specification.largest_magnitude(layout.fold(dense), (-2, -1))


def _convert(dense: jax.Array, largest: Any, *, layout: Layout, method: str) -> tuple[Any, jax.Array]:
    matrices = layout.fold(dense)
    scale = None if largest is None else specification.second_level_scale(largest, method)
    if layout.contracting < layout.output:
        weight = quantize(matrices.swapaxes(-1, -2), method=method, scale=scale).T
    else:
        weight = quantize(matrices, axis=-1, method=method, scale=scale)
    return tuple(jax.tree.leaves(weight)), relative_error(matrices, weight)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(f: Callable[..., Any], options: Any, mesh: Any, specs: Any, *args: Any) -> Any:
    f = functools.partial(f, **dict(options))
    if mesh is None:
        return f(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = jax.tree.map(lambda spec: explicit_part(spec, mesh), specs)
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def on_mesh_of(dense: Any, f: Callable[..., Any], specs: Any) -> Callable[..., Any]:
    """Jits `f`. Explicit axes turn Auto inside, since folding may merge axes that are sharded."""
    mesh = jax.typeof(dense).sharding.mesh
    mesh, specs = (mesh, specs) if mesh.explicit_axes else (None, None)
    return lambda *args, **options: _run(f, tuple(options.items()), mesh, specs, *args)
