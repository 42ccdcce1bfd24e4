"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): linear attention with a state of constant size.

For each head, with the state S `[key size, value size]` and the decay a = exp(log_decay), token t computes

    u_t = beta_t (v_t - a_t S^T k_t)        S <- a_t S + k_t u_t^T        output_t = S^T q_t

Within a chunk that starts from S, let c_t = a_1 ... a_t, and D_tj = c_t / c_j for j <= t. Unrolled, the
updates U solve a triangular system, and everything else is a matrix product:

    (I + A) U = beta (V - c K S)            where A_tj = beta_t D_tj (k_t . k_j) for j < t
    outputs = c Q S + (D * Q K^T) U         S <- c_last S + (D_last K)^T U

On a GPU, heads of 128 x 128 go to kernels that keep S in registers. Like XLA, they multiply in TF32.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Results, Shape
from jax_nvfp4._primitive.shortcut import Shortcut, take_shortcut

_CHUNK = 64
KERNEL_HEAD = (128, 128)
_KERNEL_CHUNK, _SUMMARY_FLOATS = 16, 416  # From ffi/kernels/delta_net_sm80/delta_net.h.


def gated_delta_rule(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs `[B, T, heads, value size]` and the new state. Everything is float32.

    Args:
        q, k: `[B, T, key heads, key size]`. Each key head serves several consecutive heads.
        v: `[B, T, heads, value size]`.
        log_decay, beta: `[B, T, heads]`. A token for which both are 0 leaves the state as it is.
        state: `[B, heads, key size, value size]`.
    """
    operands = {"state": state, "q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    state, outputs = take_shortcut(DeltaScan(), operands)
    return outputs, state


@define("nvfp4_delta_scan")
@dataclasses.dataclass(frozen=True)
class DeltaScan(Shortcut):
    handler = "delta_scan"
    rows = ("state", "q", "k", "v", "log_decay", "beta")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return dict(zip(self.rows, ("hkv", "tgk", "tgk", "thv", "th", "th"), strict=True)), ("hkv", "thv")

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [(operands[name].shape, np.float32) for name in ("state", "v")]

    def fits(self, operands: Operands) -> bool:
        return operands["state"].shape[2:] == KERNEL_HEAD and self.precision in (
            None,
            "default",
            "tensorfloat32",
            "bfloat16",
        )

    def plain(self, operands: Operands) -> Results:
        return plain_delta_rule(**operands)[::-1]

    def kernel(self, operands: Operands) -> Results:
        flat = [jax.lax.collapse(operands[name], 2) for name in self.rows]
        batch, length, heads = operands["beta"].shape
        scratch = jax.ShapeDtypeStruct(
            (batch, -(-length // _KERNEL_CHUNK), heads * _SUMMARY_FLOATS), np.float32
        )
        call = jax.ffi.ffi_call("nvfp4_delta_scan", (flat[0], flat[3], scratch), input_output_aliases={0: 0})
        state, outputs, _ = call(*flat)
        return state.reshape(operands["state"].shape), outputs.reshape(operands["v"].shape)


def plain_delta_rule(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The specification of `gated_delta_rule`."""
    q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    log_decay, beta = log_decay[..., None], beta[..., None]
    if q.shape[1] == 1:
        return _one_token(q[:, 0], k[:, 0], v[:, 0], log_decay[:, 0], beta[:, 0], state)

    # A chunk's products give later tokens the weight 0, and 0 x NaN is NaN. So a token that is not finite is
    # left out, and the NaN is put where the recurrence would have taken it.
    written = k, v, log_decay, beta
    finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all(-1, keepdims=True) for x in written))
    outputs, state = _in_chunks([q, *(jnp.where(finite, x, 0) for x in written)], state)
    spoiled = (~finite).cumsum(1) > 0
    return jnp.where(spoiled, jnp.nan, outputs), jnp.where(spoiled[:, -1, ..., None], jnp.nan, state)


def _one_token(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    state = state * jnp.exp(log_decay)[..., None]
    update = beta * (v - (state * k[..., None]).sum(-2))
    state = state + k[..., None] * update[..., None, :]
    return (state * q[..., None]).sum(-2)[:, None], state


def _in_chunks(inputs: list[jax.Array], state: jax.Array) -> tuple[jax.Array, jax.Array]:
    batch, length, heads, _ = inputs[0].shape
    size = min(length, _CHUNK)

    def by_chunk(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(batch, -1, size, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    q, k, v, log_decay, beta = map(by_chunk, inputs)  # [chunks, B, heads, size, ...]
    up_to, before = (np.tri(size, k=diagonal, dtype=bool)[None, None, None] for diagonal in (0, -1))
    # Summed for each j on its own: a difference of two running sums would lose digits.
    between = jnp.where(up_to, jnp.exp(jnp.where(before, log_decay, 0).cumsum(-2)), 0)
    from_start = jnp.exp(log_decay.cumsum(-2))
    # U is linear in S, so all chunks solve at once, for V and for K. Only A's lower triangle is read.
    solved = jax.lax.linalg.triangular_solve(
        beta * between * (k @ k.mT),
        beta * jnp.concatenate([v, from_start * k], -1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    chunks = (
        solved,
        from_start * q,
        between * (q @ k.mT),
        between[..., -1, :, None] * k,
        from_start[..., -1:, :],
    )

    def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        solved, decayed_q, scores, decayed_k, total_decay = chunk
        from_v, from_k = jnp.split(solved, [v.shape[-1]], -1)
        updates = from_v - from_k @ state
        return total_decay * state + decayed_k.mT @ updates, decayed_q @ state + scores @ updates

    state, outputs = jax.lax.scan(advance, state, chunks)
    return outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[-1])[:, :length], state
