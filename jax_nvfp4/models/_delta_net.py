"""Gated DeltaNet: a short convolution over time, the gated delta rule, and a gated norm."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Results, Shape
from jax_nvfp4._primitive.shortcut import Shortcut, take_shortcut
from jax_nvfp4.models._builder import Builder, Projections, RMSNorm, along_last_axis, apply_layer, inverse_rms
from jax_nvfp4.models._delta_rule import KERNEL_HEAD, gated_delta_rule, plain_delta_rule
from jax_nvfp4.models._step import Step

_L2_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    """The hyperparameters of Gated DeltaNet. Each key head serves several consecutive value heads."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The width of all queries, keys and values, which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def empty_cache(self, batch: int, dtype: DTypeLike) -> "DeltaNetCache":
        state = jnp.zeros((batch, self.value_heads, self.key_dim, self.value_dim), jnp.float32)
        return DeltaNetCache(state, jnp.zeros((batch, self.conv_width, self.channels), dtype))


class DeltaNetCache(NamedTuple):
    """What a layer keeps of the tokens so far.

    Attributes:
        state: That of `gated_delta_rule`.
        inputs: `[B, width, channels]`: a ring of the convolution's last inputs, by position modulo `width`.
    """

    state: jax.Array
    inputs: jax.Array


class CausalConvolution(nnx.Module):
    """The weight of a depthwise convolution over time: `[channels, 1, width]`, as checkpoints have it."""

    def __init__(self, channels: int, width: int, build: Builder) -> None:
        initialize = nnx.initializers.normal(width**-0.5)
        self.weight = nnx.Param(initialize(build.rngs.params(), (channels, 1, width), build.dtype))


class GatedDeltaNet(Projections):
    def __init__(self, size: int, spec: DeltaNetSpec, build: Builder) -> None:
        width = spec.value_heads * spec.value_dim
        super().__init__("in_proj_qkvz", (spec.channels, width), functools.partial(build.linear, size), build)
        self.spec = spec
        self.in_proj_b = build.gate(size, spec.value_heads)
        self.in_proj_a = build.gate(size, spec.value_heads)
        self.conv1d = CausalConvolution(spec.channels, spec.conv_width, build)
        # Checkpoints store these in float32, because the decay compounds over the whole sequence.
        self.A_log = nnx.Param(jnp.zeros(spec.value_heads, jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(spec.value_heads, jnp.float32))
        self.norm = RMSNorm(spec.value_dim, build.norm_epsilon, 0.0, build.dtype)
        self.out_proj = build.linear(width, size)

    def __call__(
        self, x: jax.Array, step: Step, past: DeltaNetCache | None, residual: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        past = self.spec.empty_cache(len(x), x.dtype) if past is None else past
        operands = {
            **past._asdict(),
            "hidden": x,
            "projected": jnp.concatenate(self.outputs(x), -1),
            "is_token": step.is_token,
            "positions": step.start,
            "a_weight": self.in_proj_a.weight[...],
            "b_weight": self.in_proj_b.weight[...],
            "conv_weight": self.conv1d.weight[...],
            "a_log": self.A_log[...],
            "dt_bias": self.dt_bias[...],
            "norm_gain": self.norm.scale[...],
        }
        state, inputs, mixed = mix(self.spec, self.norm.epsilon, operands)
        return apply_layer(self.out_proj, mixed, residual=residual), DeltaNetCache(state, inputs)


def mix(spec: DeltaNetSpec, norm_epsilon: float, operands: Operands) -> Results:
    """Computes all that lies between the projections. Returns the new cache, and the input of `out_proj`."""
    if operands["hidden"].shape[1] == 1:
        return take_shortcut(DeltaStep(spec, norm_epsilon, operands["hidden"].dtype), operands)
    # Or XLA may leave every layer's ring to the end, and keep all their projections until then.
    return jax.lax.optimization_barrier(_mix_by(spec, norm_epsilon, gated_delta_rule, **operands))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _mix_by(
    spec: DeltaNetSpec,
    norm_epsilon: float,
    rule: Callable[..., tuple[jax.Array, jax.Array]],
    *,
    state: jax.Array,
    inputs: jax.Array,
    hidden: jax.Array,
    projected: jax.Array,
    is_token: jax.Array,
    positions: jax.Array,
    a_weight: jax.Array,
    b_weight: jax.Array,
    conv_weight: jax.Array,
    a_log: jax.Array,
    dt_bias: jax.Array,
    norm_gain: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    qkv, gate = jnp.split(projected, [spec.channels], -1)
    convolved, inputs = _convolve(qkv, conv_weight, inputs, is_token, positions)
    key_width = spec.key_heads * spec.key_dim
    q, k, v = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], -1)
    q, k = _unit_heads(q, spec.key_dim) * spec.key_dim**-0.5, _unit_heads(k, spec.key_dim)

    # Padding neither decays the state nor writes to it.
    a, b = (jnp.dot(hidden, weight.T, preferred_element_type=jnp.float32) for weight in (a_weight, b_weight))
    log_decay = -jnp.exp(along_last_axis(a_log, a)) * jax.nn.softplus(a + along_last_axis(dt_bias, a))
    log_decay, beta = (jnp.where(is_token[..., None], x, 0) for x in (log_decay, jax.nn.sigmoid(b)))
    mixed, state = rule(q, k, v.reshape(*v.shape[:2], -1, spec.value_dim), log_decay, beta, state)

    mixed *= inverse_rms(mixed, norm_epsilon) * along_last_axis(norm_gain, mixed)
    gated = mixed.reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
    return state, inputs, gated.astype(hidden.dtype)


def _convolve(
    x: jax.Array, weight: jax.Array, ring: jax.Array, is_token: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 convolution of `x [B, T, channels]`, and the ring with its tokens appended."""
    length, width, zero = x.shape[1], ring.shape[1], np.zeros((), ring.dtype)
    x = jnp.where(is_token[..., None], x, 0).astype(ring.dtype)
    slots = jnp.arange(width, dtype=jnp.int32)[None]
    earlier = jnp.take_along_axis(ring, ((positions[:, None] + slots[:, 1:]) % width)[..., None], 1)

    def term(tap: int) -> jax.Array:
        # XLA fuses padding into the sum, but would write a concatenation to memory.
        delayed = jax.lax.pad(x, zero, [(0, 0, 0), (width - 1 - tap, tap + 1 - width, 0), (0, 0, 0)])
        before = jax.lax.pad(earlier, zero, [(0, 0, 0), (-tap, length + tap + 1 - width, 0), (0, 0, 0)])
        return (delayed.astype(jnp.float32) + before.astype(jnp.float32)) * along_last_axis(
            weight[:, 0, tap], x
        )

    last = jnp.where(is_token, jnp.arange(length, dtype=jnp.int32)[None], -1).max(1, keepdims=True)
    newest = (last - (positions[:, None] + last - slots) % width)[..., None]  # The token for each slot.
    ring = jnp.where(newest >= 0, jnp.take_along_axis(x, jnp.maximum(newest, 0), 1), ring)
    return functools.reduce(jnp.add, map(term, range(width))), ring


def _unit_heads(x: jax.Array, size: int) -> jax.Array:
    """Splits queries or keys into heads of length 1."""
    x = x.reshape(*x.shape[:2], -1, size)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _L2_EPSILON)


# In the order in which the kernel takes them.
_SEQUENCE_AXES = {
    "state": "hkv",
    "inputs": "wc",
    "hidden": "td",
    "projected": "tp",
    "is_token": "t",
    "positions": "",
}
_WEIGHT_AXES = {
    "a_weight": "hd",
    "b_weight": "hd",
    "conv_weight": "cow",
    "a_log": "h",
    "dt_bias": "h",
    "norm_gain": "v",
}


@define("nvfp4_delta_step")
@dataclasses.dataclass(frozen=True)
class DeltaStep(Shortcut):
    """`mix` for one token of each sequence, in one kernel that updates the cache in place."""

    spec: DeltaNetSpec
    norm_epsilon: float
    dtype: np.dtype

    handler = "delta_step"
    rows = tuple(_SEQUENCE_AXES)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return _SEQUENCE_AXES | _WEIGHT_AXES, ("hkv", "wc", "ty")

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        mixed = (1, self.spec.value_heads * self.spec.value_dim)
        return (
            (operands["state"].shape, np.float32),
            (operands["inputs"].shape, self.dtype),
            (mixed, self.dtype),
        )

    def fits(self, operands: Operands) -> bool:
        fixed = {"is_token": bool, "positions": np.int32} | dict.fromkeys(("state", "a_log", "dt_bias"), "f4")
        return (
            operands["state"].shape[2:] == KERNEL_HEAD
            and operands["hidden"].shape[-1] % 8 == 0
            and self.dtype.name in ("bfloat16", "float16", "float32")
            and all(array.dtype == fixed.get(name, self.dtype) for name, array in operands.items())
        )

    def plain(self, operands: Operands) -> Results:
        return _mix_by(self.spec, self.norm_epsilon, plain_delta_rule, **operands)

    def kernel(self, operands: Operands) -> Results:
        flat = operands | {name: operands[name][:, 0] for name in ("hidden", "projected", "is_token")}
        flat["state"] = jax.lax.collapse(operands["state"], 2)
        shape = flat["state"].shape[0], self.spec.value_heads * self.spec.value_dim
        results = flat["state"], flat["inputs"], jax.ShapeDtypeStruct(shape, self.dtype)
        state, inputs, mixed = jax.ffi.ffi_call(
            "nvfp4_delta_step", results, input_output_aliases={0: 0, 1: 1}
        )(
            *(flat[name] for name in self.axes()[0]),
            key_heads=np.int32(self.spec.key_heads),
            norm_epsilon=np.float32(self.norm_epsilon),
        )
        return state.reshape(operands["state"].shape), inputs, mixed[:, None]
