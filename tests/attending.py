"""Random inputs for attention, and its results in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from oracle import f64

from jax_nvfp4.models._attention import kernel
from jax_nvfp4.models._attention.operations import AttendToken
from jax_nvfp4.models._attention.plain import Preparation


def mix(q, keys, values, scale):
    """`[heads, D]` from queries of that shape, and all of `[S, KV heads, D]`."""
    q = q.reshape(keys.shape[1], -1, q.shape[-1])
    scores = q @ keys.transpose(1, 2, 0) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values.swapaxes(0, 1)).reshape(-1, q.shape[-1])


@dataclasses.dataclass(frozen=True)
class Token:
    """One decode step with joined projections. `spare` fills what a cache does not hold yet."""

    kv_heads: int
    group: int
    head_dim: int
    capacity: int
    positions: tuple[int, ...]
    dtype: type = jnp.bfloat16
    rotary_dim: int | None = None
    normalized: bool = False
    gated: bool = False
    appends: bool = True
    spare: float = np.nan

    @property
    def operation(self):
        width, kv_width = self.kv_heads * self.group * self.head_dim, self.kv_heads * self.head_dim
        offsets = (1 + self.gated) * width, (1 + self.gated) * width + kv_width
        preparation = Preparation(1e-6, float(self.gated), self.normalized, self.gated)
        scale, dtype = 2 * self.head_dim**-0.5, np.dtype(self.dtype)
        return AttendToken(preparation, scale, self.group, self.appends, offsets, dtype)

    def operands(self):
        rng, batch = np.random.default_rng(0), len(self.positions)

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(self.dtype)

        operands = {
            name: normal(batch, self.capacity, self.kv_heads, self.head_dim) for name in ("keys", "values")
        }
        for row, position in enumerate(self.positions):
            for cache in operands.values():
                cache[row, position + (not self.appends) :] = self.spare
        angles = rng.uniform(0, 7, (batch, (self.rotary_dim or self.head_dim) // 2)).astype(np.float32)
        gains = ("q_gain", "k_gain")[: self.normalized * (1 + self.appends)]
        return operands | {
            "joined": normal(batch, self.operation.offsets[1] + self.kv_heads * self.head_dim),
            "positions": np.int32(self.positions),
            "cos": np.cos(np.concatenate([angles, angles], -1)),
            "sin": np.sin(np.concatenate([-angles, angles], -1)),
            **{name: (normal(self.head_dim) / 4 + (not self.gated)).astype(self.dtype) for name in gains},
        }

    def run_kernel(self, operands, tiling, **attributes):
        operation, heads = self.operation, dict.fromkeys("qkv" if self.appends else "q", operands["joined"])
        offsets = dict(zip("kv", operation.offsets, strict=True))
        return kernel.attend_token(
            operands | heads,
            self.group,
            offsets,
            operation.preparation,
            operation.scale,
            tiling,
            **attributes,
        )

    def expected(self, operands):
        """The output and the new cache."""
        keys, values, batch = f64(operands["keys"]), f64(operands["values"]), len(self.positions)
        parts = np.split(f64(operands["joined"]), self.operation.offsets, -1)
        q, k, v = (part.reshape(batch, -1, self.head_dim) for part in parts)
        q, gates = (q[:, 0::2], q[:, 1::2]) if self.gated else (q, np.full(q.shape, np.inf))

        def normalized(x, gain):
            rms = np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)
            return f64((x / rms * gain).astype(self.dtype)) if self.normalized else x

        def prepared(x, name):
            x, dim = normalized(x, f64(operands.get(name, 0)) + self.gated), operands["cos"].shape[-1]
            turned = x[..., :dim] * operands["cos"][:, None]
            turned += np.roll(x[..., :dim], dim // 2, -1) * operands["sin"][:, None]
            return f64(np.concatenate([turned, x[..., dim:]], -1).astype(self.dtype))

        q, k, v, mixed = prepared(q, "q_gain"), prepared(k, "k_gain"), normalized(v, 1), []
        for row, position in enumerate(self.positions):
            if self.appends:
                keys[row, position % self.capacity], values[row, position % self.capacity] = k[row], v[row]
            mixed.append(
                mix(q[row], keys[row, : position + 1], values[row, : position + 1], self.operation.scale)
            )
        mixed = (np.stack(mixed) / (1 + np.exp(-gates))).reshape(batch, self.kv_heads, -1)
        return [mixed, keys, values][: 1 + 2 * self.appends]

    def assert_close(self, results, expected):
        tolerance = 3 * float(jnp.finfo(self.dtype).eps) + 1e-5
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(f64(result), wanted, rtol=tolerance, atol=tolerance)


TOKENS = [
    Token(8, 4, 128, 640, (517, 0, 639, 16)),
    Token(2, 8, 128, 300, (299, 300, 1000, 15), normalized=True),
    Token(1, 7, 64, 2100, (2047, 5), jnp.float16),
    Token(3, 1, 96, 50, (49, 77), rotary_dim=48),
    Token(2, 6, 256, 330, (320, 31), rotary_dim=64, normalized=True, gated=True),
    Token(1, 8, 512, 330, (329, 64), normalized=True),
    Token(1, 19, 320, 200, (130, 900), jnp.float16, normalized=True, appends=False),
    Token(2, 2, 16, 7, (3, 12)),
]


def tilings(gpu):
    """One of each way to merge, and both sizes of block."""
    clusters = (2, 8) if gpu.architecture >= 90 else ()
    return [
        kernel.Tiling(1, False, 4),
        kernel.Tiling(19, False, 8),
        *(kernel.Tiling(n, True, 4 if n == 2 else 8) for n in clusters),
    ]
