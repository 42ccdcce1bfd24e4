"""Caches the block scales in the layout that SM120 reads."""

import dataclasses

import jax

from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._format.partition_spec import swizzled_spec
from jax_nvfp4._format.swizzle import swizzle_scales


def prepack(w: NVFP4Array) -> NVFP4Array:
    """`w` with its block scales also in the layout that SM120 reads, so that no call derives it again.

    It takes a ninth more memory, and serves only products with a 4-bit `x` on SM120.
    """
    check_array("w", w)
    if w.ndim < 2:
        raise ValueError(f"Only matrices can be prepacked, got {w!r}.")
    *_, rows, blocks = w.block_scales.shape
    return dataclasses.replace(w, swizzled_scales=_swizzle(w.block_scales), swizzled_for=(rows, blocks))


@jax.jit
def _swizzle(block_scales: jax.Array) -> jax.Array:
    sharding = jax.typeof(block_scales).sharding
    if not sharding.mesh.explicit_axes:
        return swizzle_scales(block_scales)
    result = sharding.update(spec=swizzled_spec(block_scales.shape[-2], sharding.spec[:-1], sharding.mesh))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(swizzle_scales, axes=sharding.mesh.explicit_axes, out_sharding=result)(
            block_scales
        )
