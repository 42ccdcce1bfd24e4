"""Quantizes one layer's kernel, whether it is concrete, traced or abstract."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array, block_count
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.placement import Placement, is_concrete

LEAVES = ("codes", "block_scales", "scale_bits")


@default_modes()
def largest_magnitudes(path: str, kernel: Any, layout: Layout) -> np.ndarray | None:
    """Each matrix's largest magnitude, if the values are known. Raises if one is not finite."""
    if not is_concrete(kernel):
        return None
    with jax.ensure_compile_time_eval():
        largest = np.asarray(_on_mesh_of(kernel, _largest, PartitionSpec())(kernel, layout=layout))
    if not np.isfinite(largest).all():
        raise ValueError(f"The weights of {path or 'the layer'} hold NaN or infinity. Nothing was swapped.")
    return largest


@default_modes()
def convert(
    kernel: Any, layout: Layout, method: str, largest: np.ndarray | None = None
) -> tuple[NVFP4Array, float | None]:
    """The `[*stack, *batch, N, K]` weight, placed like `kernel`, and its relative error if that is known.

    `largest` gives each matrix's second-level scale, where it is known or shared with another layer.
    """
    placement = Placement.of(kernel, layout)
    if isinstance(kernel, jax.ShapeDtypeStruct):
        *rows, k = layout.folded_shape(kernel.shape)
        shapes = ((*rows, k // 2), np.uint8), ((*rows, block_count(k)), np.uint8), (rows, np.uint32)
        leaves, error = [jax.ShapeDtypeStruct(*shape) for shape in shapes], None
    else:
        specs = tuple(getattr(placement.of_leaf(leaf), "spec", None) for leaf in LEAVES)
        run = _on_mesh_of(kernel, _convert, (specs, PartitionSpec()))
        leaves, error = run(kernel, largest, layout=layout, method=method)
    placed = (placement.put(name, leaf) for name, leaf in zip(LEAVES, leaves, strict=True))
    # Reading the error also waits, so that no queue of layers builds up on the device.
    known_error = float(error) if error is not None and is_concrete(error) else None
    return NVFP4Array(*placed, dtype=kernel.dtype), known_error


def relative_error(matrices: jax.Array, weight: NVFP4Array) -> jax.Array:
    """In L2. The specification's dequantizer fuses into the sums, where a kernel would fill a buffer."""
    unit = jnp.max(weight.to_packed()[2])  # keeps the squares within float32
    exact = matrices.astype(jnp.float32) / unit
    rounded = (
        specification.dequantize(weight.codes, weight.block_scales, weight.scale_bits, jnp.float32) / unit
    )
    return jnp.sqrt(jnp.sum(jnp.square(rounded - exact)) / jnp.maximum(jnp.sum(jnp.square(exact)), 1e-30))


def _largest(kernel: jax.Array, *, layout: Layout) -> jax.Array:
    return specification.largest_magnitude(layout.fold(kernel), (-2, -1))


def _convert(kernel: jax.Array, largest: Any, *, layout: Layout, method: str) -> tuple[Any, jax.Array]:
    matrices = layout.fold(kernel)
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
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def _on_mesh_of(kernel: Any, f: Callable[..., Any], specs: Any) -> Callable[..., Any]:
    """Jits `f`. Explicit axes turn Auto inside, since folding may merge axes that are sharded."""
    mesh = jax.typeof(kernel).sharding.mesh
    mesh, specs = (mesh, specs) if mesh.explicit_axes else (None, None)
    return lambda *args, **options: _run(f, tuple(options.items()), mesh, specs, *args)
