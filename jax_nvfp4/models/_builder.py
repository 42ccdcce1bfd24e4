"""Makes the small layers that every family's block is composed of."""

import dataclasses
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_nvfp4._format import fusion
from jax_nvfp4.nnx import DenseExperts
from jax_nvfp4.nnx._fusing import call_layers


def along_last_axis(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `vector` in float32 with the rank of `x`, as JAX's strict promotion modes require."""
    return vector.astype(jnp.float32).reshape(*[1] * (x.ndim - 1), -1)


def inverse_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """Computes float32 `[..., 1]`: one over the root mean square of the last axis."""
    return jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    """Normalizes the last axis in float32, and multiplies it by `offset + scale`."""

    def __init__(self, size: int, epsilon: float, offset: float, dtype: np.dtype) -> None:
        self.epsilon, self.offset = epsilon, offset
        self.scale = nnx.Param(jnp.full(size, 1 - offset, dtype))

    @property
    def form(self) -> fusion.RMSNorm:
        """This norm as `matmul` takes it."""
        return fusion.RMSNorm(self.scale[...], self.epsilon, self.offset)

    def __call__(self, x: jax.Array) -> jax.Array:
        if math.prod(x.shape[:-1]) != 1:
            return self.form(x)
        # XLA makes one kernel of a norm over several rows, but two for a single row. So add a second.
        signs = 1 - 2 * jax.lax.broadcasted_iota(x.dtype, (2, x.shape[-1]), 0)
        return self.form(x.reshape(1, -1) * signs)[0].reshape(x.shape)


def apply_layers(
    layers: Sequence[Any], x: jax.Array, *arguments: Any, norm: Any = None, **forms: Any
) -> list[jax.Array]:
    """`call_layers` with a `norm` that is a module. This is how a block calls any layer that it can fuse."""
    if norm is not None and type(norm) is not RMSNorm:  # The user has put in another.
        x, norm = norm(x), None
    return call_layers(layers, x, *arguments, norm=None if norm is None else norm.form, **forms)


def apply_layer(layer: Any, x: jax.Array, *arguments: Any, **forms: Any) -> jax.Array:
    return apply_layers([layer], x, *arguments, **forms)[0]


class Gate(nnx.Module):
    """A small projection with a float32 result, such as a router.

    It is no `nnx.Linear`, so that no swap quantizes it: that would save little, and cost much accuracy.
    """

    def __init__(self, inputs: int, outputs: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        initialize = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
        self.weight = nnx.Param(initialize(rngs.params(), (outputs, inputs), dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.dot(x, self.weight[...].T, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the layers of the module at `path` with the decoder's dtype and random numbers.

    Attributes:
        joins: The family's `Config.joins`.
        fuse: Whether to join layers, or the paths of the joined layers to make.
    """

    dtype: np.dtype
    rngs: nnx.Rngs
    norm_epsilon: float
    norm_offset: float
    joins: Mapping[str, tuple[str, ...]]
    fuse: bool | Container[str]
    path: str = ""

    def at(self, name: str) -> "Builder":
        """Returns the builder of the submodule `name`."""
        return dataclasses.replace(self, path=f"{self.path}{name}.")

    def fuses(self, name: str) -> bool:
        return self.fuse if isinstance(self.fuse, bool) else self.path + name in self.fuse

    def linear(self, inputs: int, outputs: int, bias: bool = False) -> nnx.Linear:
        return nnx.Linear(inputs, outputs, use_bias=bias, **self._options)

    def experts(self, count: int, inputs: int, outputs: int) -> DenseExperts:
        return DenseExperts(count, inputs, outputs, **self._options)

    def embedding(self, count: int, size: int) -> nnx.Embed:
        return nnx.Embed(count, size, **self._options)

    def norm(self, size: int) -> RMSNorm:
        return RMSNorm(size, self.norm_epsilon, self.norm_offset, self.dtype)

    def gate(self, inputs: int, outputs: int) -> Gate:
        return Gate(inputs, outputs, self.dtype, self.rngs)

    @property
    def _options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.dtype, "rngs": self.rngs}


class Projections(nnx.Module):
    """A module that starts with several projections of its input, held as the one layer `name` or apart.

    Joining them pays because a decode step is bound by the number of kernels as much as by memory.
    """

    def __init__(
        self, name: str, widths: tuple[int, ...], make: Callable[[int], Any], build: Builder
    ) -> None:
        joined = len(build.joins.get(name, ())) < 2 or build.fuses(name)
        self.widths = widths
        self.projections = (name,) if joined else build.joins[name]
        for attribute, width in zip(self.projections, (sum(widths),) if joined else widths, strict=True):
            setattr(self, attribute, make(width))
        if joined and len(build.joins.get(name, ())) > 1:
            getattr(self, name).parts = tuple(zip(build.joins[name], widths, strict=True))

    def outputs(self, x: jax.Array, *arguments: Any, **forms: Any) -> list[jax.Array]:
        """Returns the output of each layer as it is held, so one if they are joined. See `apply_layers`."""
        return apply_layers([getattr(self, name) for name in self.projections], x, *arguments, **forms)
