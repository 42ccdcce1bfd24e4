"""Sends tokens to experts, in the form that `ragged_dot` takes."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._format import validation
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape

# The kernel's limits, from ffi/kernels/routing_sm80/routing.h.
_MAX_EXPERTS, _MAX_TOP_K = 512, 32


class Routing(NamedTuple):
    """Which experts `T` tokens chose, and the `T x top_k` rows that this makes, sorted by expert.

    Attributes:
        weights: float32 `[T, top_k]`. The softmax of the logits, at the chosen experts.
        experts: int32 `[T, top_k]`. Those experts, from the largest logit down.
        positions: int32 `[T, top_k]`. The row of each choice.
        gather: int32 `[T x top_k]`. The token of each row. An expert's tokens keep their order.
        group_sizes: int32 `[G]`. How many rows each expert has.
    """

    weights: jax.Array
    experts: jax.Array
    positions: jax.Array
    gather: jax.Array
    group_sizes: jax.Array


@define("nvfp4_route")
@dataclasses.dataclass(frozen=True)
class Route(Operation):
    top_k: int
    normalize: bool

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"logits": "tg"}, ("tc", "tc", "tc", "m", "g")

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        tokens, groups = operands["logits"].shape
        choices = tokens, self.top_k
        indices = choices, choices, (tokens * self.top_k,), (groups,)
        return [(choices, np.float32), *((shape, np.int32) for shape in indices)]

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        logits = operands["logits"]
        tokens, groups = logits.shape
        if has_routing_kernels(gpu) and tokens and groups <= _MAX_EXPERTS and self.top_k <= _MAX_TOP_K:
            types = [jax.ShapeDtypeStruct(*result) for result in self.result_types(operands)]
            return extension.custom_call("route", types, [logits], normalize=self.normalize)
        return self.specification(logits)

    def specification(self, logits: jax.Array) -> Routing:
        experts = lax.top_k(logits, self.top_k)[1]
        order = jnp.argsort(experts.ravel()).astype(jnp.int32)
        positions = jnp.argsort(order).astype(jnp.int32).reshape(experts.shape)
        sizes = _is_chosen(logits, experts).sum((0, 1), jnp.int32)
        return Routing(self.weights(logits, experts), experts, positions, order // self.top_k, sizes)

    def weights(self, logits: jax.Array, experts: jax.Array) -> jax.Array:
        weights = jnp.where(_is_chosen(logits, experts), jax.nn.softmax(logits)[:, None], 0).sum(-1)
        return weights / weights.sum(-1, keepdims=True) if self.normalize else weights


def _is_chosen(logits: jax.Array, experts: jax.Array) -> jax.Array:
    """`[T, top_k, G]`. XLA fuses it into the sum that follows, whose gradient then needs no scatter."""
    return experts[..., None] == jnp.arange(logits.shape[-1], dtype=jnp.int32)[None, None]


def has_routing_kernels(gpu: Gpu | None) -> bool:
    return gpu is not None and gpu.architecture >= 80


def route(logits: ArrayLike, top_k: int, *, normalize: bool = True) -> Routing:
    """Chooses each token's `top_k` experts, and sorts the choices for `ragged_dot`.

    Gradients reach the logits through the weights.

    Args:
        logits: `[T, G]`, a router's result. Of equal ones, the lower expert wins. A NaN makes its own token's
            weights NaN.
        top_k: How many experts a token goes to.
        normalize: Whether a token's weights are scaled to sum to 1.
    """
    logits, top_k = validation.float_array("logits", logits), operator.index(top_k)
    validation.check_option("normalize", normalize, (False, True))
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape [tokens, experts], got {logits.shape}.")
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"top_k must be from 1 to the {logits.shape[1]} experts, got {top_k}.")
    validation.check_dimensions(M=logits.shape[0] * top_k, G=logits.shape[1])
    return _route(Route(top_k, bool(normalize)), logits)


@functools.partial(jax.jit, static_argnums=0)
def _route(operation: Route, logits: jax.Array) -> Routing:
    logits, layout = logits.astype(jnp.float32), jax.typeof(logits).sharding
    if layout.mesh.explicit_axes:  # The sort needs every token.
        logits = jax.sharding.reshard(logits, layout.update(spec=jax.P()))
    routing = Routing(*sharding.apply(operation, {"logits": lax.stop_gradient(logits)}))
    return routing._replace(weights=_differentiable(operation, routing.weights, logits, routing.experts))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(operation: Route, weights: jax.Array, logits: jax.Array, experts: jax.Array) -> jax.Array:
    """`weights`, with the derivative that they have in the specification."""
    return weights


@_differentiable.defjvp
def _derivative(operation: Route, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, logits, experts = primals
    return jax.jvp(lambda logits: operation.weights(logits, experts), (logits,), (tangents[1],))
