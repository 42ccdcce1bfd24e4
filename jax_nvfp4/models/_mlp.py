"""The gated MLP, and the mixture of experts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jax_nvfp4._format import fusion
from jax_nvfp4._ops.route import Routing, route
from jax_nvfp4.models._builder import Builder, Gate, Projections, RMSNorm, apply_layer
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._router import router_logits

# The value of `gated` for each of a config's names.
_GATES = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
ACTIVATIONS = {name: fusion.ACTIVATIONS[gated] for name, gated in _GATES.items()}


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The shape of a model's mixture-of-experts layers.

    Attributes:
        layers: The indices of the blocks that have experts.
        normalize_weights: Whether the chosen experts' weights are scaled to sum to 1.
    """

    layers: tuple[int, ...]
    num_experts: int
    experts_per_token: int
    intermediate_size: int
    normalize_weights: bool

    @classmethod
    def read(cls, fields: Fields, layers: range | list[int], top_k_key: str, normalize: bool) -> "Mixture":
        count = fields.count("num_local_experts" if fields.get("num_local_experts") else "num_experts")
        top_k, width = fields.count(top_k_key, limit=count), fields.count("moe_intermediate_size")
        return cls(tuple(layers), count, top_k, width, normalize)

    def route(self, logits: jax.Array) -> Routing:
        return route(logits, self.experts_per_token, normalize=self.normalize_weights)


class MLP(Projections):
    """Computes `down(activation(gate(x)) * up(x))`. `make(inputs, outputs)` builds each of the layers."""

    def __init__(
        self, size: int, width: int, activation: str, make: Callable[[int, int], Any], build: Builder
    ) -> None:
        super().__init__("gate_up_proj", (width, width), functools.partial(make, size), build)
        self.down_proj = make(width, size)
        self.activation = activation

    def __call__(
        self, x: jax.Array, *group_sizes: jax.Array, norm: Any = None, gather: Any = None, **after: Any
    ) -> jax.Array:
        """`norm` and `gather` come before it. `after` holds `residual` and, for experts, `combine`."""
        gated = _GATES[self.activation]
        [hidden] = self.outputs(x, *group_sizes, norm=norm, gather=gather, gated=gated)
        return apply_layer(self.down_proj, hidden, *group_sizes, **after)


class ExpertMLPs(MLP):
    """One MLP for each expert, with the weights stacked."""

    def __init__(self, size: int, mixture: Mixture, activation: str, build: Builder) -> None:
        make = functools.partial(build.experts, mixture.num_experts)
        super().__init__(size, mixture.intermediate_size, activation, make, build)

    def mix(self, tokens: jax.Array, routing: Routing, **forms: Any) -> jax.Array:
        """Returns the weighted sum of each token's experts. `forms` are `norm` and `residual`."""
        combine = routing.positions, routing.weights
        return self(tokens, routing.group_sizes, gather=routing.gather, combine=combine, **forms)


class MixtureOfExperts(nnx.Module):
    """Routes each token by `gate` to some of `experts`."""

    def __init__(self, size: int, mixture: Mixture, activation: str, build: Builder) -> None:
        self.mixture = mixture
        self.gate = build.gate(size, mixture.num_experts)
        self.experts = ExpertMLPs(size, mixture, activation, build.at("experts"))

    def __call__(self, x: jax.Array, *, norm: Any = None, residual: jax.Array | None = None) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        if type(norm) is RMSNorm and type(self.gate) is Gate:
            tokens, logits = router_logits(tokens, norm.form, self.gate.weight[...])
        else:  # The user has put in other layers.
            tokens = tokens if norm is None else norm(tokens)
            logits = self.gate(tokens)
        residual = self.add_shared(tokens, None if residual is None else residual.reshape(tokens.shape))
        return self.experts.mix(tokens, self.mixture.route(logits), residual=residual).reshape(x.shape)

    def add_shared(self, tokens: jax.Array, residual: jax.Array | None) -> jax.Array | None:
        """Adds to `residual` what a family's experts for all tokens give."""
        return residual
