"""Truncates a distribution to its likeliest tokens with no sort, for top-k and top-p sampling."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape

UNLIMITED = 2**31  # As a budget. The amounts of a row must sum to less.
_MAX_ROWS, _MAX_TOKENS = 65535, 2**24  # From ffi/kernels/likeliest_sm90/likeliest.h.


def likeliest(logits: jax.Array, amounts: jax.Array, budget: jax.Array) -> jax.Array:
    """Marks the likeliest tokens of each row, until their `amounts` reach `budget`. Ties go to the first.

    Args:
        logits: float32 `[B, vocabulary]`.
        amounts: uint32 of that shape. Integers sum to the same in any order, and so on every device.
        budget: uint32 `[]` or `[B]`, from 1 up.
    """
    operands = {"logits": logits, "amounts": amounts, "budgets": jnp.broadcast_to(budget, len(logits))}
    return sharding.apply(Likeliest(), operands)[0]


@define("nvfp4_likeliest")
@dataclasses.dataclass(frozen=True)
class Likeliest(Operation):
    rows = ("logits", "amounts", "budgets")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"logits": "v", "amounts": "v", "budgets": ""}, ("v",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [(operands["logits"].shape, np.dtype(bool))]

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        logits, _, budgets = arrays = [operands[name] for name in self.rows]
        if gpu is None:
            everything = functools.partial(jnp.ones, logits.shape, bool)
            is_unlimited = (budgets == np.uint32(UNLIMITED)).all()
            return [jax.lax.cond(is_unlimited, everything, lambda: _search(*arrays, width=1, unroll=False))]
        if gpu.architecture >= 90 and len(logits) <= _MAX_ROWS and logits.shape[1] <= _MAX_TOKENS:
            return [extension.custom_call("likeliest", jax.ShapeDtypeStruct(logits.shape, bool), arrays)]
        # On a GPU, a branch would wait for the host, and each launch costs more than its comparisons.
        return [_search(*arrays, width=4, unroll=True)]


def _search(
    logits: jax.Array, amounts: jax.Array, budgets: jax.Array, *, width: int, unroll: bool
) -> jax.Array:
    """Searches for the last token's logit, `width` bits at a time."""
    bits, budgets = jax.lax.bitcast_convert_type(logits, jnp.uint32), budgets[:, None]
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | np.uint32(2**31))  # Ordered as the logits are.

    def narrow(i: jax.Array, cutoff: jax.Array) -> jax.Array:
        shift = (32 - width * (i + 1)).astype(jnp.uint32)
        tried = cutoff + (jnp.arange(1, 2**width, dtype=jnp.uint32)[None] << shift)
        sums = jnp.where(ranks[:, None] >= tried[..., None], amounts[:, None], 0).sum(-1, jnp.uint32)
        return jnp.where(sums >= budgets, tried, cutoff).max(-1, keepdims=True)

    cutoff = jax.lax.fori_loop(
        np.int32(0), np.int32(32 // width), narrow, jnp.zeros_like(budgets), unroll=unroll
    )
    above = jnp.where(ranks > cutoff, amounts, 0).sum(-1, jnp.uint32, keepdims=True)
    tied = jnp.where(ranks == cutoff, amounts, 0)
    return (ranks > cutoff) | ((ranks == cutoff) & (above + (tied.cumsum(-1) - tied) < budgets))
