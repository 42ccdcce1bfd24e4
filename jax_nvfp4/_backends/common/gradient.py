"""Implementations of the transposed product, which gives the gradient of `x`."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_nvfp4._backends.common.expanded import transposed_matmul
from jax_nvfp4._backends.common.groups import for_each_group
from jax_nvfp4._backends.common.interface import Codec, Gpu, Implementation, Plan, Problem
from jax_nvfp4._format.array import NVFP4Array


class Gradient(Implementation):
    """Computes `dy @ dequantize(w).T`. In its `Problem`, N and K are the weight's, and `dy` stands for x."""

    def shape_obstacle(self, problem: Problem) -> str | None:
        """Why it should not take this problem, which is not empty, on any device."""
        return None

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        raise NotImplementedError

    def compute(
        self, plan: Plan, problem: Problem, dy: jax.Array, w: NVFP4Array, group_sizes: jax.Array | None
    ) -> jax.Array:
        """`[M, K]`, for `dy` `[M, N]`."""
        raise NotImplementedError


class ExpandingGradient(Gradient):
    """One that expands a matrix at a time with its codec, and leaves the multiplication to XLA."""

    codec: ClassVar[Codec]

    def compute(
        self, plan: Plan, problem: Problem, dy: jax.Array, w: NVFP4Array, group_sizes: jax.Array | None
    ) -> jax.Array:
        def product(rows: jax.Array, matrix: NVFP4Array) -> jax.Array:
            return transposed_matmul(self.codec, rows, matrix, problem.out_dtype, problem.precision)

        if problem.is_empty:
            return jnp.zeros((problem.m, problem.k), problem.out_dtype)
        if group_sizes is not None:
            return for_each_group(product, dy, w, group_sizes, problem.k, problem.out_dtype)
        if w.ndim == 2:
            return product(dy, w)
        stack = dy.reshape(problem.groups, problem.m // problem.groups, problem.n), w
        return lax.map(lambda one: product(*one), stack).reshape(problem.m, problem.k)
