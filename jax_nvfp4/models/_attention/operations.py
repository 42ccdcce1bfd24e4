"""Attention's three cases as primitives: whole sequences, a chunk after a cache, and one token after a cache.

As primitives, they choose their form for the device that a program is lowered for, and a mesh splits them by
sequence and by KV head. Their axes are t (new tokens), s (cache entries), h (KV heads), g (group) and d.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape
from jax_nvfp4._primitive.product import default_precision
from jax_nvfp4.models._attention import cudnn, kernel, plain
from jax_nvfp4.models._attention.plain import KeysValues, Preparation
from jax_nvfp4.models._rope import Rotation


@dataclasses.dataclass(frozen=True)
class _AfterCache(Operation):
    """The plain form is traced only at lowering, so this keeps the precision that was set at the call."""

    precision: str | None = dataclasses.field(default_factory=default_precision, kw_only=True)

    def attend_plainly(
        self,
        gpu: Gpu | None,
        q: jax.Array,
        cache: KeysValues,
        first: jax.Array,
        scale: float,
        window: int | None,
    ) -> jax.Array:
        # On a GPU, each turn of the loop over blocks waits for the host.
        block = 128 if gpu is None else 4096 if q.shape[1] == 1 else 512
        with jax.default_matmul_precision(self.precision):
            return plain.attend_cache(q, cache, first, scale, window, block)


@define("nvfp4_attend_sequence")
@dataclasses.dataclass(frozen=True)
class AttendSequence(Operation):
    scale: float
    window: int | None
    dtype: np.dtype

    rows = ("q", "k", "v")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"q": "thgd", "k": "thd", "v": "thd"}, ("thgd",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [(operands["q"].shape, self.dtype)]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        return {"h": operands["q"].shape[1]}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        return [self.attend(gpu, operands["q"], operands["k"], operands["v"])]

    def attend(self, gpu: Gpu | None, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        attend: Any = cudnn.attend_sequence if cudnn.takes(gpu, q) else plain.attend_sequence
        return attend(q, KeysValues(k, v), self.scale, self.window)


@define("nvfp4_attend_sequence_gradient")
@dataclasses.dataclass(frozen=True)
class SequenceGradient(AttendSequence):
    """It runs the forward pass again, because what that would save depends on the device."""

    rows = ("q", "k", "v", "cotangent")  # type: ignore[assignment]

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {**super().axes()[0], "cotangent": "thgd"}, ("thgd", "thd", "thd")

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [(operands[name].shape, self.dtype) for name in "qkv"]

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        _, pull_back = jax.vjp(functools.partial(self.attend, gpu), *(operands[name] for name in "qkv"))
        return pull_back(operands["cotangent"])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_sequence(scale: float, window: int | None, operands: Operands) -> jax.Array:
    return sharding.apply(AttendSequence(scale, window, operands["q"].dtype), operands)[0]


def _forward(scale: float, window: int | None, operands: Operands) -> tuple[jax.Array, Operands]:
    return _attend_sequence(scale, window, operands), operands


def _backward(scale: float, window: int | None, operands: Operands, cotangent: jax.Array) -> tuple[Operands]:
    operation = SequenceGradient(scale, window, cotangent.dtype)
    return (dict(zip("qkv", sharding.apply(operation, operands | {"cotangent": cotangent}), strict=True)),)


_attend_sequence.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=(2, 3))
def attend_sequence(q: jax.Array, new: KeysValues, scale: float, window: int | None) -> jax.Array:
    if not cudnn.suits(q):  # No device has a choice, and so JAX may differentiate it in every mode.
        return plain.attend_sequence(q, new, scale, window)
    return _attend_sequence(scale, window, {"q": q, "k": new.keys, "v": new.values})


@define("nvfp4_attend_chunk")
@dataclasses.dataclass(frozen=True)
class AttendChunk(AttendSequence, _AfterCache):
    """`keys` and `values` are in order, and hold the chunk's own, `k` and `v`, from entry `first` on."""

    rows = ("q", "k", "v", "keys", "values", "first")  # type: ignore[assignment]

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {**super().axes()[0], "keys": "shd", "values": "shd", "first": ""}, ("thgd",)

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        q, cache, first = operands["q"], KeysValues(operands["keys"], operands["values"]), operands["first"]
        if not cudnn.takes(gpu, q):
            return [self.attend_plainly(gpu, q, cache, first, self.scale, self.window)]
        if self.window is not None:
            return [cudnn.attend_window(q, cache, first, self.scale, self.window)]
        return [cudnn.attend_chunk(q, KeysValues(operands["k"], operands["v"]), cache, first, self.scale)]


@functools.partial(jax.jit, static_argnums=(4, 5))
def attend_chunk(
    q: jax.Array, new: KeysValues, cache: KeysValues, first: jax.Array, scale: float, window: int | None
) -> jax.Array:
    operands = {"q": q, "k": new.keys, "v": new.values, **cache._asdict(), "first": first}
    return sharding.apply(AttendChunk(scale, window, q.dtype), operands)[0]


@define("nvfp4_attend_token")
@dataclasses.dataclass(frozen=True)
class AttendToken(_AfterCache):
    """Prepares one token's heads, appends its key and value if it has any, and attends.

    The heads are `q`, `k` and `v`, or lie in `joined`, which the kernel then reads in place.

    Attributes:
        offsets: Where in `joined` the keys and the values start.
    """

    preparation: Preparation
    scale: float
    group: int
    appends: bool
    offsets: tuple[int, int] | None
    dtype: np.dtype

    rows = ("keys", "values", "positions", "cos", "sin", "joined", "q", "k", "v")

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        operands = {"keys": "shd", "values": "shd", "positions": "", "cos": "r", "sin": "r", "joined": "j"}
        operands |= {"q": "hq", "k": "hd", "v": "hd", "q_gain": "d", "k_gain": "d"}
        return operands, ("ho", "shd", "shd") if self.appends else ("ho",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        _, kv_heads, head_dim = shape = operands["keys"].shape
        return [((kv_heads, self.group * head_dim), self.dtype), *[(shape, self.dtype)] * (2 * self.appends)]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        return {} if self.offsets else {"h": operands["keys"].shape[1]}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        batch, capacity, kv_heads, head_dim = operands["keys"].shape
        heads: dict[str, Any]
        if self.offsets:
            heads = dict.fromkeys("qkv", operands["joined"])
        else:
            heads = {name: operands[name].reshape(batch, -1) for name in "qkv" if name in operands}
        offsets = dict(zip("kv", self.offsets or (0, 0), strict=True))
        if kernel.takes(gpu, operands):
            tiling = kernel.plan(gpu, batch, capacity, kv_heads, self.group, head_dim) if gpu else None
            return kernel.attend_token(
                operands | heads, self.group, offsets, self.preparation, self.scale, tiling
            )

        def heads_of(name: str, count: int = 1) -> jax.Array:
            features = heads[name][:, offsets.get(name, 0) :][:, : kv_heads * count * head_dim]
            return features.reshape(batch, 1, kv_heads, -1)

        cache, positions = KeysValues(operands["keys"], operands["values"]), operands["positions"]
        rotate = Rotation(operands["cos"][:, None, None], operands["sin"][:, None, None])
        if self.appends:
            new = self.preparation.keys_values(heads_of("k"), heads_of("v"), operands.get("k_gain"), rotate)
            cache = plain.append(cache, new, positions, jnp.ones_like(positions))
        raw = heads_of("q", self.group * (1 + self.preparation.gated))
        q = self.preparation.queries(raw, operands.get("q_gain"), rotate, head_dim)
        # A ring that has wrapped holds just the window, and the order of keys does not matter.
        mixed = self.attend_plainly(gpu, q, cache, positions, self.scale, None)
        return [
            self.preparation.output(mixed, raw).reshape(batch, kv_heads, -1),
            *(cache if self.appends else ()),
        ]


@functools.partial(jax.jit, static_argnums=0)
def attend_token(operation: AttendToken, operands: Operands) -> Results:
    return sharding.apply(operation, operands)
