"""GPTQ for one matrix, with each block's scale chosen inside it.

The layer gets inputs Z from a model whose earlier layers are already quantized, where the dense model would
have given it X. We look for the NVFP4 matrix Q with the least |Z Q' - X W'|^2, in two steps:

1. A ridge regression moves W to the dense matrix that undoes as much of Z - X as this layer can.
2. With H = Z'Z = U U' and U upper triangular, what is left is |U' (W - Q)'|^2. Its term i involves only
   columns up to i, so each column is rounded given the errors before it.

Blocks are visited whole, those with the largest inputs first. Each candidate scale rounds all of a block's 16
columns, and the one with the least loss stays.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import BLOCK_SIZE, LARGEST_SCALE_BYTE, NVFP4Array, block_count

# The sampling noise in H falls as sqrt(K / rows), and so does the damping that gave the least error on
# held-out text. GPTQ's usual 1 % overfits a few thousand tokens.
_DAMPING = 0.75
_LEAST_DAMPING = 0.01


class Statistics(NamedTuple):
    """What a matrix's inputs are reduced to.

    Attributes:
        hessian: Z'Z, `[K, K]`.
        drift: Z'(X - Z), `[K, K]`.
        rows: How many rows of Z were not all zeros.
        largest: The largest magnitude in X.
    """

    hessian: jax.Array
    drift: jax.Array
    rows: jax.Array
    largest: jax.Array

    @classmethod
    def empty(cls, k: int) -> "Statistics":
        return cls(jnp.zeros((k, k), "f4"), jnp.zeros((k, k), "f4"), jnp.zeros((), "i4"), jnp.zeros((), "f4"))


@jax.jit(donate_argnums=0)
def accumulate(statistics: Statistics, z: jax.Array, x: jax.Array | None) -> Statistics:
    """Adds inputs `z [..., K]`, and the dense model's `x` for the same rows if there is one."""
    z = z.reshape(-1, z.shape[-1]).astype(jnp.float32)
    drift, largest = statistics.drift, specification.largest_magnitude(z if x is None else x, None)  # type: ignore[arg-type]
    if x is not None:
        x = x.reshape(z.shape).astype(jnp.float32)
        # A model that routes tokens may put different ones in the same row of the two runs. Such a row is no
        # nearer to its partner than to a neighbour, and fitting it would only shrink the weights.
        paired = 2 * _squared_norms(x - z) < _squared_norms(x - jnp.roll(z, 1, axis=0))
        drift += jnp.matmul(z.T, jnp.where(paired, x - z, 0), precision="highest")
    return Statistics(
        statistics.hessian + jnp.matmul(z.T, z, precision="highest"),
        drift,
        statistics.rows + jnp.any(z != 0, axis=-1).sum(dtype=jnp.int32),
        jnp.where(jnp.isfinite(largest), jnp.maximum(statistics.largest, largest), jnp.nan),
    )


@jax.jit
def gptq(matrix: jax.Array, statistics: Statistics, scale: jax.Array) -> NVFP4Array:
    """Quantizes `matrix [N, K]` under the second-level `scale`."""
    n, k = matrix.shape
    padding = BLOCK_SIZE * block_count(k) - k
    # Weights count in units of the second-level scale, and the Hessian in units of its mean diagonal.
    unit = jnp.mean(jnp.diag(statistics.hessian))
    hessian = _damped(statistics.hessian / unit, statistics.rows)
    # The columns that fill up the last block are zeros, and coupled to nothing.
    hessian = jnp.pad(hessian, (0, padding)) + jnp.diag(jnp.arange(k + padding) >= k) * 1e-9
    order = _visiting_order(jnp.diag(hessian))

    with jax.default_matmul_precision("highest"):
        columns = matrix.T.astype(jnp.float32) / scale
        pull = (statistics.drift / unit) @ columns
        columns, pull = (jnp.pad(a, ((0, padding), (0, 0)))[order] for a in (columns, pull))
        reversed_factor = jnp.linalg.cholesky(hessian[order[::-1]][:, order[::-1]])
        columns += cho_solve((reversed_factor, True), pull[::-1])[::-1]
        limit = float(jnp.finfo(matrix.dtype).max) / scale
        values, scale_bytes = _round_blocks(columns, reversed_factor[::-1, ::-1], limit)

    codes = specification.encode_values(values[jnp.argsort(order)][:k].T, jnp.ones((), jnp.float32))
    block_scales = scale_bytes[jnp.argsort(order[::BLOCK_SIZE])].T
    scale_bits = jnp.full(n, lax.bitcast_convert_type(scale, jnp.uint32))
    return NVFP4Array(specification.pack(codes), block_scales, scale_bits, dtype=matrix.dtype)


def _squared_norms(rows: jax.Array) -> jax.Array:
    return jnp.square(rows).sum(-1, keepdims=True)


def _damped(hessian: jax.Array, rows: jax.Array) -> jax.Array:
    """Damps by each input's own size and the median's: a few huge inputs would dominate the mean."""
    diagonal = jnp.diag(hessian)
    strength = jnp.maximum(_DAMPING * jnp.sqrt(len(diagonal) / rows.astype(jnp.float32)), _LEAST_DAMPING)
    typical = jnp.nanmedian(jnp.where(diagonal > 0, diagonal, jnp.nan))
    return hessian + jnp.diag(strength * (diagonal + typical))


def _visiting_order(diagonal: jax.Array) -> jax.Array:
    sizes = diagonal.reshape(-1, BLOCK_SIZE)
    blocks = jnp.argsort(-sizes.sum(-1))
    return (BLOCK_SIZE * blocks[:, None] + jnp.argsort(-sizes, axis=-1)[blocks]).ravel()


def _round_blocks(columns: jax.Array, factor: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes' values `[K, N]` and the scale bytes `[K/16, N]` for `columns [K, N]`, given U."""

    def visit(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        block = lax.dynamic_slice_in_dim(columns, start, BLOCK_SIZE)
        panel = lax.dynamic_slice_in_dim(factor, start, BLOCK_SIZE, axis=1)
        corner = lax.dynamic_slice_in_dim(panel, start, BLOCK_SIZE)
        # The block's best unrounded values, given the errors so far. Those of later blocks are still zero.
        target = block + solve_triangular(corner.T, panel.T, lower=True) @ errors
        values, scale_bytes = _round_block(jnp.clip(target, -limit, limit), corner, limit)
        error = block - values * specification.decode_scales(scale_bytes)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), (values, scale_bytes)

    starts = jnp.arange(0, len(columns), BLOCK_SIZE)
    _, rounded = lax.scan(visit, jnp.zeros_like(columns), starts)
    values, scale_bytes = rounded
    return values.reshape(columns.shape), scale_bytes


def _round_block(target: jax.Array, corner: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rounds `target [16, N]` under every candidate scale, and keeps each row's best."""
    absmax = specification.encode_scales(jnp.abs(target).max(0) / 6).astype(jnp.int32)
    offsets = np.array(sorted(specification.MSE_OFFSETS), np.int32)[:, None]
    candidates = jnp.clip(absmax + offsets, 1, LARGEST_SCALE_BYTE).astype(jnp.uint8)
    steps = specification.decode_scales(candidates)

    def visit(
        carry: tuple[jax.Array, jax.Array], i: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        errors, loss = carry
        wanted = target[i] + jnp.tensordot(corner[:, i] / corner[i, i], errors, 1)
        value = jnp.sign(wanted) * specification.nearest_magnitude(jnp.abs(wanted) / steps)
        rounded = value * steps
        loss += jnp.where(jnp.abs(rounded) > limit, jnp.inf, jnp.square(corner[i, i] * (wanted - rounded)))
        return (errors.at[i].set(target[i] - rounded), loss), value

    start = jnp.zeros((BLOCK_SIZE, *steps.shape), jnp.float32), jnp.zeros_like(steps)
    (_, loss), values = lax.scan(visit, start, jnp.arange(BLOCK_SIZE))
    best = loss.argmin(0)[None]
    return jnp.take_along_axis(values, best[None], 1)[:, 0], jnp.take_along_axis(candidates, best, 0)[0]
