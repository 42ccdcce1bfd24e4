"""Adds low-rank factors to one packed weight, in 4 bits or as a dense weight."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_nvfp4._format.array import NVFP4Array, without_swizzle
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._swap.conversion import LEAVES, convert, on_mesh_of, relative_error
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.lora.factors import low_rank_update
from jax_nvfp4._swap.lora.rounding import add_update, float32_values
from jax_nvfp4._swap.modes import default_modes
from jax_nvfp4._swap.placement import Placement, is_concrete

# Pairs of `a [..., K, rank]` and `b [..., rank, N]`.
Factors = list[tuple[jax.Array, jax.Array]]

# Rounding to nearest moves typical weights by 8 %. Weights that it moves by less than this still lie close to
# an NVFP4 weight, and it would erase what sets them apart from that one.
_NEAR_THE_GRID = 0.07


def is_finite_sum(weight: NVFP4Array | jax.Array, factors: Factors, pre_quant_scale: Any = None) -> bool:
    """Says whether the sum fits the weight's dtype. One that is traced has no values yet, and passes."""
    if isinstance(weight, NVFP4Array):
        run = on_mesh_of(weight.codes, _is_finite, PartitionSpec())
        finite = run(without_swizzle(weight), factors, pre_quant_scale)
    else:
        finite = jnp.isfinite(add_to_kernel(weight, factors)[0]).all()
    return not is_concrete(finite) or bool(finite)


def merge_packed(
    weight: NVFP4Array, factors: Factors, method: str, pre_quant_scale: Any = None
) -> tuple[NVFP4Array, jax.Array]:
    """Returns the sum in NVFP4, and its relative error. Any `pre_quant_scale` stays on the input."""
    run = on_mesh_of(weight.codes, _merge_packed, _specs(weight))
    leaves, error = run(without_swizzle(weight), factors, pre_quant_scale, method=method)
    return NVFP4Array(*leaves, dtype=weight.dtype), error


def merge_dense(
    weight: NVFP4Array, factors: Factors, layout: Layout, sharding: Any, pre_quant_scale: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the sum in the layer's own shape, dtype and sharding, and the relative error of that dtype."""
    run = on_mesh_of(weight.codes, _merge_dense, (getattr(sharding, "spec", None), PartitionSpec()))
    dense, error = run(without_swizzle(weight), factors, pre_quant_scale, layout=layout)
    return jax.device_put(dense, sharding) if sharding and is_concrete(dense) else dense, error


def add_to_kernel(kernel: jax.Array, factors: Factors) -> tuple[jax.Array, jax.Array]:
    """Returns the sum for a dense `[..., K, N]` kernel, in its dtype, and that dtype's relative error."""
    exact = kernel.astype(jnp.float32) + _update(factors).mT
    dense = exact.astype(kernel.dtype)
    if is_concrete(dense) and kernel.committed:
        dense = jax.device_put(dense, kernel.sharding)
    return dense, _rounding_error(exact, kernel.dtype)


def pack_merged(dense: Any, layout: Layout, scale: Any, method: str) -> tuple[NVFP4Array, float] | None:
    """Packs what `merge_dense` gave, under its base's second-level scales, and keeps the update.

    Returns `None` if the weight has moved so far since that plain rounding serves it.
    """
    nearest, error = _nearest(dense, layout, _per_matrix(scale, dense, layout))
    if error is None or error > _NEAR_THE_GRID:
        return None
    run = on_mesh_of(nearest.codes, _add_residual, _specs(nearest))
    leaves, error = run(nearest, dense, layout=layout, method=method)
    return NVFP4Array(*leaves, dtype=nearest.dtype), float(error)


@default_modes()
def fake_quantize_merged(dense: jax.Array, layout: Layout, scale: Any, method: str) -> jax.Array:
    """Returns the values of `pack_merged`, or else of plain rounding, with the identity's gradient.

    The choice between the two is made on the device, so `dense` may be traced.
    """
    constant = jax.lax.stop_gradient(dense)
    run = on_mesh_of(dense, _round_merged, jax.typeof(dense).sharding.spec)
    return run(constant, _per_matrix(scale, dense, layout), layout=layout, method=method) + (dense - constant)


def _per_matrix(scale: Any, dense: Any, layout: Layout) -> np.ndarray:
    shape = layout.folded_shape(dense.shape)[:-2]
    if np.size(scale) != math.prod(shape):
        raise ValueError(
            f"The layer was merged as {np.size(scale)} matrices, and now has {math.prod(shape)}. Quantize "
            "the whole stack, outside any scan or vmap."
        )
    return np.asarray(scale, np.float32).reshape(shape)


def _nearest(dense: Any, layout: Layout, scales: Any) -> tuple[NVFP4Array, float | None]:
    """Rounds to nearest under each matrix's given second-level scale."""
    nearest, error = convert(dense, layout, "mse", scales * (6 * 256))
    # `convert` derives the scale again, to within a bit. Layers that share one must agree in every bit.
    bits = scales.view(np.uint32)[..., None]
    return dataclasses.replace(nearest, scale_bits=nearest.scale_bits * 0 + bits), error


def _round_merged(dense: jax.Array, scales: jax.Array, *, layout: Layout, method: str) -> jax.Array:
    nearest, _ = _nearest(dense, layout, scales)
    weight = jax.lax.cond(
        relative_error(layout.fold(dense), nearest) > _NEAR_THE_GRID,
        lambda: convert(dense, layout, method)[0],
        lambda: NVFP4Array(
            *_add_residual(nearest, dense, layout=layout, method=method)[0], dtype=nearest.dtype
        ),
    )
    return layout.unfold(dequantize(weight))


def _specs(weight: NVFP4Array) -> Any:
    placement = Placement.of(weight.codes, Layout(weight.shape[-2:], (1,)))
    return tuple(getattr(placement.of_leaf(leaf), "spec", None) for leaf in LEAVES), PartitionSpec()


def _update(factors: Factors, pre_quant_scale: jax.Array | None = None) -> jax.Array:
    update = jnp.asarray(sum(low_rank_update(a, b) for a, b in factors))
    if pre_quant_scale is None:
        return update
    return jnp.where(update == 0, 0, update / pre_quant_scale[..., None, :])


def _is_finite(weight: NVFP4Array, factors: Factors, pre_quant_scale: Any) -> jax.Array:
    if weight.ndim > 2:
        return jax.lax.map(lambda one: _is_finite(*one), (weight, factors, pre_quant_scale)).all()
    return jnp.isfinite(
        (float32_values(weight) + _update(factors, pre_quant_scale)).astype(weight.dtype)
    ).all()


def _merge_packed(weight: NVFP4Array, factors: Factors, pre_quant_scale: Any, *, method: str) -> Any:
    return _by_matrix(_update, weight, (factors, pre_quant_scale), method)


def _add_residual(nearest: NVFP4Array, dense: jax.Array, *, layout: Layout, method: str) -> Any:
    def residual(weight: NVFP4Array, matrix: jax.Array) -> jax.Array:
        # What the dense dtype alone rounded away is no update.
        old = float32_values(weight)
        return jnp.where(old.astype(matrix.dtype) == matrix, 0, matrix.astype(jnp.float32) - old)

    return _by_matrix(residual, nearest, (nearest, layout.fold(dense)), method)


def _by_matrix(update_of: Callable[..., jax.Array], weight: NVFP4Array, args: Any, method: str) -> Any:
    """Adds `update_of(*args)` to one matrix of a stack at a time, which bounds the float32 temporaries."""
    if weight.ndim > 2:
        leaves, errors = jax.lax.map(
            lambda one: _by_matrix(update_of, one[0], one[1], method), (weight, args)
        )
        return leaves, jnp.sqrt(jnp.square(errors).mean())
    update = update_of(*args)
    merged = add_update(weight, update, method)
    return tuple(jax.tree.leaves(merged)), relative_error(float32_values(weight) + update, merged)


def _merge_dense(weight: NVFP4Array, factors: Factors, pre_quant_scale: Any, *, layout: Layout) -> Any:
    exact = float32_values(weight) * (1 if pre_quant_scale is None else pre_quant_scale[..., None, :])
    exact += _update(factors)
    return layout.unfold(exact.astype(weight.dtype)), _rounding_error(exact, weight.dtype)


def _rounding_error(exact: jax.Array, dtype: Any) -> jax.Array:
    info = jnp.finfo(dtype)
    # XLA may drop a cast and the cast back, but not this.
    error = jax.lax.reduce_precision(exact, info.nexp, info.nmant) - exact
    return jnp.linalg.norm(error) / jnp.maximum(jnp.linalg.norm(exact), np.finfo(np.float32).tiny)
