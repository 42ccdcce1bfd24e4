"""The attention layer: its projections, its cache, and the operation that each kind of step takes."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_nvfp4.models._attention import operations, plain
from jax_nvfp4.models._attention.plain import KeysValues, Preparation
from jax_nvfp4.models._builder import Builder, Projections, apply_layer
from jax_nvfp4.models._rope import Rope
from jax_nvfp4.models._step import Step


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The hyperparameters of one block's attention.

    Attributes:
        scale: Multiplies the scores.
        window: How many tokens a query sees, its own included. `None` for all.
        qk_norm: Whether each head's query and key are normalized before RoPE.
        value_norm: Whether each head's value is normalized, with no gain.
        gated: Whether `q_proj` gives, for each head, its query and then a gate for its output.
        projections: `"qkv"`; `"qk"`, where `k_proj` gives the values too; or `"q"`, where the keys and values
            are those of the last earlier block with the same `shared_as`.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    gated: bool = False
    projections: str = "qkv"
    shared_as: Hashable = None

    def empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KeysValues | None:
        """Returns keys and values `[B, S, KV heads, D]`. A window that fits in `capacity` sets S."""
        shape = batch, min(capacity, self.window or capacity), self.num_kv_heads, self.head_dim
        return None if self.projections == "q" else KeysValues(*(jnp.zeros(shape, dtype) for _ in "kv"))


class _Visible(NamedTuple):
    """What a step's queries attend to.

    Attributes:
        new: The step's own keys and values.
        cache: Those of earlier steps and then these, which start at entry `first [B]`.
        window: The window, if `cache` reaches beyond it.
    """

    new: Any = None
    cache: KeysValues | None = None
    first: Any = None
    window: int | None = None


class Attention(Projections):
    """Llama's attention layer, with the options of `AttentionSpec`."""

    def __init__(self, size: int, spec: AttentionSpec, build: Builder) -> None:
        width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        widths = ((1 + spec.gated) * width, kv_width, kv_width)[: len(spec.projections)]
        make = functools.partial(build.linear, size, bias=spec.qkv_bias)
        super().__init__(f"{spec.projections}_proj", widths, make, build)
        self.o_proj = build.linear(width, size, spec.output_bias)
        self.spec = spec
        self.preparation = Preparation(build.norm_epsilon, build.norm_offset, spec.value_norm, spec.gated)
        for name in spec.projections[:2] if spec.qk_norm else ():
            setattr(self, f"{name}_norm", build.norm(spec.head_dim))

    def __call__(
        self, x: jax.Array, step: Step, past: Any, norm: Any = None, residual: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """Returns `residual` plus the output for `norm(x) [B, T, size]`, and `past` with the tokens added."""
        outputs = self.outputs(x, norm=norm)
        attend = self._attend_token if step.is_cached and x.shape[1] == 1 else self._attend_tokens
        mixed, present = attend(outputs, step, past)
        return apply_layer(self.o_proj, mixed.reshape(*x.shape[:2], -1), residual=residual), present

    def _gains(self) -> dict[str, jax.Array]:
        names = self.spec.projections[:2] if self.spec.qk_norm else ""
        return {f"{name}_gain": getattr(self, f"{name}_norm").scale[...] for name in names}

    def _heads(self, outputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """Splits the projections' results into q and any k and v, each `[..., KV heads, features]`."""
        if len(outputs) < len(self.widths):
            outputs = jax.lax.split(outputs[0], self.widths, axis=outputs[0].ndim - 1)
        q, *own = (y.reshape(*y.shape[:-1], self.spec.num_kv_heads, -1) for y in outputs)
        return {"q": q, "k": own[0], "v": own[-1]} if own else {"q": q}

    def _attend_token(self, outputs: Sequence[jax.Array], step: Step, past: Any) -> tuple[jax.Array, Any]:
        spec, outputs, appends = self.spec, [y[:, 0] for y in outputs], len(self.widths) > 1
        if len(outputs) < len(self.widths):
            heads, offsets = {"joined": outputs[0]}, (self.widths[0], sum(self.widths[:-1]))
        else:
            heads, offsets = self._heads(outputs), None
        cos, sin = (x[:, 0, 0] for x in step.rotation(spec.rope, spec.head_dim))
        cache = past if appends else step.shared["attention", spec.shared_as].cache
        operands = {
            **heads,
            **self._gains(),
            **cache._asdict(),
            "positions": step.start,
            "cos": cos,
            "sin": sin,
        }
        group = spec.num_heads // spec.num_kv_heads
        operation = operations.AttendToken(
            self.preparation, spec.scale, group, appends, offsets, cache.keys.dtype
        )
        mixed, *written = operations.attend_token(operation, operands)
        if not appends:
            return mixed, None
        return mixed, self._share(step, _Visible(cache=KeysValues(*written))).cache

    def _share(self, step: Step, visible: _Visible) -> _Visible:
        if self.spec.shared_as is not None:
            step.shared["attention", self.spec.shared_as] = visible
        return visible

    def _attend_tokens(self, outputs: Sequence[jax.Array], step: Step, past: Any) -> tuple[jax.Array, Any]:
        spec, heads, gains, present = self.spec, self._heads(outputs), self._gains(), None
        rotate = step.rotation(spec.rope, spec.head_dim)
        if "k" in heads:
            new = self.preparation.keys_values(heads["k"], heads["v"], gains.get("k_gain"), rotate)
            visible, present = _append(past, new, step, spec.window)
            new, cache, first, window = self._share(step, visible)
        else:
            new, cache, first, window = step.shared["attention", spec.shared_as]
        q = self.preparation.queries(heads["q"], gains.get("q_gain"), rotate, spec.head_dim)
        if cache is None:
            mixed = operations.attend_sequence(q, new, spec.scale, window)
        else:
            mixed = operations.attend_chunk(q, new, cache, first, spec.scale, window)
        return self.preparation.output(mixed, heads["q"]), present


def _append(past: KeysValues | None, new: KeysValues, step: Step, window: int | None) -> tuple[_Visible, Any]:
    """Returns what a step of several tokens attends to, and the new cache."""
    if past is None:
        return _Visible(new, window=window), None
    present = plain.append(past, new, step.start, step.counts)
    if window is None or past.keys.shape[1] < window:
        return _Visible(new, present, step.start), present

    # The chunk's first queries need entries that its last keys replace. So they get a copy, put in order.
    first = jnp.minimum(step.start, window)
    offsets = jnp.arange(window + new.keys.shape[1], dtype=jnp.int32)[None] - first[:, None]
    sources = jnp.where(offsets < 0, (step.start[:, None] + offsets) % window, window + offsets)
    recent = jax.tree.map(lambda *parts: plain.take_tokens(jnp.concatenate(parts, 1), sources), past, new)
    return _Visible(new, recent, first, window), present
