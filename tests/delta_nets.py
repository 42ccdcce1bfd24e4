"""Random operands for Gated DeltaNet, and what it makes of them in float64, token by token."""

import numpy as np
from oracle import F32, f64

from jax_nvfp4.models._delta_net import DeltaNetSpec

EPSILON = 1e-5
# Heads of this size go to the kernels.
SPEC = DeltaNetSpec(key_heads=2, key_dim=128, value_heads=6, value_dim=128, conv_width=4)


def random_operands(spec, counts, length, dtype=F32, hidden=40):
    """Each sequence has one of `counts` tokens, and NaN after them."""
    rng, batch, heads = np.random.default_rng(length), len(counts), spec.value_heads
    is_token = np.arange(length) < np.array(counts)[:, None]

    def normal(*shape, scale=1.0, dtype=dtype):
        return (rng.normal(size=shape) * scale).astype(dtype)

    def tokens(width):
        return np.where(is_token[..., None], normal(batch, length, width, dtype=F32), np.nan).astype(dtype)

    return {
        "state": normal(batch, heads, spec.key_dim, spec.value_dim, dtype=F32),
        "inputs": normal(batch, spec.conv_width, spec.channels),
        "hidden": tokens(hidden),
        "projected": tokens(spec.channels + heads * spec.value_dim),
        "is_token": is_token,
        "positions": np.arange(batch, dtype=np.int32) * 7,
        "a_weight": normal(heads, hidden, scale=hidden**-0.5),
        "b_weight": normal(heads, hidden, scale=hidden**-0.5),
        "conv_weight": normal(spec.channels, 1, spec.conv_width, scale=0.5),
        "a_log": normal(heads, dtype=F32) - 2,
        "dt_bias": normal(heads, dtype=F32),
        "norm_gain": normal(spec.value_dim),
    }


def expected(spec, operands):
    """Returns the state, the convolution's ring, and the outputs `[tokens, width]` of the tokens alone."""
    o = {name: f64(array).copy() for name, array in operands.items()}
    heads, width, key_width = spec.value_heads, spec.conv_width, spec.key_heads * spec.key_dim

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def unit(x):
        x = x.reshape(spec.key_heads, -1).repeat(heads // spec.key_heads, 0)
        return x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)

    outputs = []
    for b, t in np.argwhere(operands["is_token"]):
        state, ring, x, position = (
            o["state"][b],
            o["inputs"][b],
            o["hidden"][b, t],
            int(o["positions"][b]) + t,
        )
        ring[position % width], gate = np.split(o["projected"][b, t], [spec.channels])
        convolved = (np.roll(ring, -position - 1, 0) * o["conv_weight"][:, 0].T).sum(0)
        q, k, v = np.split(convolved * sigmoid(convolved), [key_width, 2 * key_width])
        q, k = unit(q) / np.sqrt(spec.key_dim), unit(k)
        state *= np.exp(-np.exp(o["a_log"]) * np.logaddexp(o["a_weight"] @ x + o["dt_bias"], 0))[
            :, None, None
        ]
        update = sigmoid(o["b_weight"] @ x)[:, None] * (v.reshape(heads, -1) - (k[:, None] @ state)[:, 0])
        state += k[..., None] * update[:, None]
        y = (q[:, None] @ state)[:, 0]
        y *= o["norm_gain"] / np.sqrt((y**2).mean(-1, keepdims=True) + EPSILON)
        outputs.append(y.ravel() * gate * sigmoid(gate))
    return o["state"], o["inputs"], np.array(outputs)
