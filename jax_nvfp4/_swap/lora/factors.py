"""An adapter's two factors, and their products with dense or grouped rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_nvfp4._backends.common.groups import group_ends
from jax_nvfp4._primitive.operation import same_variance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA:
    """Adds `scale * x @ a @ b` to a product with a packed weight.

    Attributes:
        a: `[..., K, rank]`, where K holds the contracted axes and `...` counts the weight's matrices.
        b: `[..., rank, N]`.
    """

    a: jax.Array
    b: jax.Array
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @classmethod
    def initial(cls, key: jax.Array, shape: tuple[int, ...], rank: int, scale: float, dtype: Any) -> "LoRA":
        """Makes one that adds nothing yet, for matrices `[..., N, K]`."""
        *leading, n, k = shape
        a = jax.random.normal(key, (*leading, k, rank), dtype) / math.sqrt(k)
        return cls(a, jnp.zeros((*leading, rank, n), dtype), scale)

    def scaled(self) -> tuple[jax.Array, jax.Array]:
        """Returns `a`, and `b` times the scale in float32."""
        return self.a, jnp.asarray(self.b, jnp.float32) * self.scale


def scale_for(rank: int, alpha: float | None) -> float:
    """Checks a user's options, and returns `alpha / rank`."""
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a positive integer, got {rank!r}.")
    if alpha is not None and not math.isfinite(alpha):
        raise ValueError(f"alpha must be finite, got {alpha!r}.")
    return 1.0 if alpha is None else float(alpha) / rank


def low_rank_update(a: jax.Array, b: jax.Array) -> jax.Array:
    """What an adapter adds to the `[..., N, K]` matrices."""
    return jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32).swapaxes(-1, -2)


def low_rank(x: jax.Array, a: jax.Array, b: jax.Array, group_sizes: jax.Array | None = None) -> jax.Array:
    """`x @ a @ b` in the dtype of `x`. With `group_sizes` the factors are stacks, as for `ragged_dot`."""
    if group_sizes is not None:
        return _grouped(*same_variance((x, a, b, group_sizes)))
    return x @ a.astype(x.dtype) @ b.astype(x.dtype)


def plus(y: jax.Array, term: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Adds `term(*args)` to `y`. On an Explicit mesh, XLA chooses the shardings inside the term."""
    sharding = jax.typeof(y).sharding
    if not sharding.mesh.explicit_axes:
        return y + term(*args).astype(y.dtype)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        spec = PartitionSpec(*sharding.spec)
        free = jax.sharding.auto_axes(term, axes=sharding.mesh.explicit_axes, out_sharding=spec)
        return y + free(*args).astype(y.dtype)


def _grouped(x: jax.Array, a: jax.Array, b: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Pads each group to whole tiles of rows, so that one batched product does all groups.

    `lax.ragged_dot` multiplies every row by every group's matrix on a GPU. No step here, and none of the
    gradient, is a scatter, whose sums would have no fixed order.
    """
    m, (groups, _, rank) = x.shape[0], a.shape
    if 0 in (m, groups):
        return jnp.zeros((m, b.shape[-1]), x.dtype)
    # Taller tiles take more padding, and shorter ones more copies of the factors.
    mean = m // groups if isinstance(m, int) else rank
    height = 1 << (min(mean, math.isqrt(mean * rank)) | 1).bit_length() - 1
    tiles = jax.core.min_dim(m, (m + groups * (height - 1)) // height)

    ends = group_ends(group_sizes, m)
    sizes = ends - jnp.pad(ends[:-1], (1, 0))
    padded_sizes = (sizes + (height - 1)) // height * height
    padded_ends = padded_sizes.cumsum(dtype=jnp.int32)
    shifts = (padded_ends - padded_sizes) - (ends - sizes)

    def group_of(rows: jax.Array, ends: jax.Array) -> jax.Array:
        return (ends[None, :-1] <= rows[:, None]).sum(1, dtype=jnp.int32)

    rows = jnp.arange(m, dtype=jnp.int32)
    places = jnp.where(rows < ends[-1], rows + shifts[group_of(rows, ends)], tiles * height)
    slots = jnp.arange(tiles * height, dtype=jnp.int32).reshape(tiles, height)
    owners = group_of(slots[:, 0], padded_ends)
    sources = slots - shifts[owners][:, None]
    sources = jnp.where(sources < ends[owners][:, None], sources, m).ravel()
    # Or XLA would find a row's group again for each of its elements.
    sources, places = jax.lax.optimization_barrier((sources, places))

    tiled = _move_rows(x, sources, places).reshape(tiles, height, -1)
    y = tiled @ _for_tiles(groups, a.astype(x.dtype), owners) @ _for_tiles(groups, b.astype(x.dtype), owners)
    return _move_rows(y.reshape(tiles * height, -1), places, sources)


@jax.custom_vjp
def _move_rows(x: jax.Array, sources: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[sources]`, with zeros for an index past the end. Row `i` of `x` goes to `inverse[i]` alone."""
    return x.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


_move_rows.defvjp(
    lambda x, sources, inverse: (_move_rows(x, sources, inverse), (sources, inverse)),
    lambda saved, cotangent: (_move_rows(cotangent, saved[1], saved[0]), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _for_tiles(groups: int, factors: jax.Array, owners: jax.Array) -> jax.Array:
    return factors[owners]


def _sum_over_tiles(groups: int, owners: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None]:
    return jnp.tensordot(jax.nn.one_hot(owners, groups, dtype=cotangent.dtype), cotangent, (0, 0)), None


_for_tiles.defvjp(lambda groups, factors, owners: (factors[owners], owners), _sum_over_tiles)
