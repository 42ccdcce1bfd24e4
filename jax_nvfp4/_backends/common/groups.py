"""A ragged product without a grouped kernel: a loop over tiles of rows that expands one expert at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._format.array import NVFP4Array

# Tiles are about as tall as the average group, so that no expert is expanded many times for few rows.
_FEWEST_ROWS = 8


def group_ends(group_sizes: jax.Array, m: int) -> jax.Array:
    """The row at which each group ends, of `m` rows. With no groups, it is `[0]`."""
    if group_sizes.shape == (0,):
        return jnp.zeros(1, jnp.int32)
    # A sum that stops at M is associative, and cannot overflow.
    sizes = jnp.clip(group_sizes, 0, m).astype(jnp.uint32)
    return lax.associative_scan(lambda a, b: jnp.minimum(a + b, m), sizes).astype(jnp.int32)


def for_each_group(
    product: Callable[[jax.Array, NVFP4Array], jax.Array],
    x: jax.Array,
    experts: NVFP4Array,
    group_sizes: jax.Array,
    columns: int,
    dtype: np.dtype,
) -> jax.Array:
    """`product(rows, expert)` for each group of `x`'s rows, as `[M, columns]`. Rows in no group are zeros."""
    m, groups = x.shape[0], group_sizes.shape[0]
    y = jnp.zeros((m, columns), dtype)
    if 0 in (m, groups, columns, x.shape[1]):
        return y
    height = jax.core.min_dim(m, jax.core.max_dim(_FEWEST_ROWS, (m + groups - 1) // groups))
    ends = group_ends(group_sizes, m)

    def multiply_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        begin, y = state
        group = (ends <= begin).sum(dtype=jnp.int32)
        end, top = jnp.minimum(ends[group], begin + height), jnp.minimum(begin, m - height)
        tile = product(lax.dynamic_slice_in_dim(x, top, height), experts[group])
        row = top + lax.broadcasted_iota(jnp.int32, tile.shape, 0)
        tile = jnp.where((begin <= row) & (row < end), tile, lax.dynamic_slice_in_dim(y, top, height))
        return end, lax.dynamic_update_slice_in_dim(y, tile, top, 0)

    return lax.while_loop(lambda state: state[0] < ends[-1], multiply_tile, (jnp.int32(0), y))[1]
