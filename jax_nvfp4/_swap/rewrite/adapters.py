"""Carries a weight's adapter beside its view.

The factors are not cut or reordered with the weight's rows. Each stored row has its number instead, which
goes wherever the row goes, and a product looks its factors up by those numbers.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._swap.lora.factors import LoRA, low_rank, low_rank_update, plus
from jax_nvfp4._swap.rewrite.factors import Axis, Factor, size_of
from jax_nvfp4._swap.rewrite.rows import over_stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """The factors of all of a weight's matrices.

    Attributes:
        a: `[matrices, rank, K]`.
        b: `[matrices, N, rank]`, with the scale in it.
        same_over: The mesh axes along which `shard_map` gave every device the same factors.
    """

    a: Any
    b: Any
    same_over: tuple[Any, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, lora: LoRA) -> "Adapter":
        a, b = (jnp.swapaxes(factor, -1, -2) for factor in lora.scaled())
        return cls(a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]))

    def can_cut(self, factor: Factor) -> bool:
        """Says whether any run of this row factor's values leaves rows that can be told apart by matrix."""
        matrices, n, _ = self.b.shape
        return matrices == 1 or n % factor.end == 0 or factor.stride % n == 0

    def for_steps(self, axis: Axis) -> "Adapter | None":
        """Splits the factors over a scan's steps, if its axis is the slowest that counts the matrices."""
        (matrices, n, _), steps = self.b.shape, size_of(axis)
        if len(axis) != 1 or matrices % steps or (axis[0].stride * steps, axis[0].end) != (matrices * n,) * 2:
            return None
        return jax.tree.map(lambda factor: factor.reshape(steps, -1, *factor.shape[1:]), self)

    def add_to_product(
        self, y: jax.Array, x: jax.Array, numbers: jax.Array, n: Axis, group_sizes: jax.Array | None = None
    ) -> jax.Array:
        """`y` is `x` times the rows that have these `numbers [*stack, N]`, and `n` is the factors of N."""

        def term(adapter: Adapter, x: jax.Array, numbers: jax.Array, group_sizes: Any) -> jax.Array:
            product = functools.partial(low_rank, group_sizes=group_sizes)

            def of_runs(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
                runs = jax.vmap(product, (None, -3, -3), -2)(x, a, b)
                return runs.reshape(*runs.shape[:-2], numbers.shape[-1])

            stack = numbers.ndim - 1 if group_sizes is None else 0
            return over_stack(of_runs, stack)(x, *adapter._look_up(numbers, n))

        return plus(y, term, self, x, numbers, group_sizes)

    def add_to_rows(self, values: jax.Array, numbers: jax.Array, rows: Axis) -> jax.Array:
        """`values [..., K]` are the dequantized rows that have these `numbers`, and those factors."""

        def term(adapter: Adapter, numbers: jax.Array) -> jax.Array:
            return low_rank_update(*adapter._look_up(numbers.ravel(), rows)).reshape(values.shape)

        return plus(values.astype(np.float32), term, self, numbers).astype(values.dtype)

    def _look_up(self, numbers: jax.Array, n: Axis) -> tuple[jax.Array, jax.Array]:
        """Returns `a [..., runs, K, rank]` and `b [..., runs, rank, length]`, for runs within one matrix."""
        matrices, rows, rank = self.b.shape
        numbers = numbers.reshape(*numbers.shape[:-1], -1, self._run_length(n)) % np.uint32(matrices * rows)
        a, b = self.a[numbers[..., 0] // np.uint32(rows)], self.b.reshape(-1, rank)[numbers]
        return a.swapaxes(-1, -2), b.swapaxes(-1, -2)

    def _run_length(self, n: Axis) -> int:
        matrices, rows, _ = self.b.shape
        for i, factor in enumerate(n):
            if matrices == 1 or rows % factor.end == 0:
                return size_of(n[i:])
            if rows % factor.stride == 0 and rows > factor.stride:
                return math.gcd(factor.size, rows // factor.stride) * size_of(n[i + 1 :])
        return 1
