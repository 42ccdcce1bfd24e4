"""Calls of `matmul` and `ragged_dot` with fused forms, at any size."""

import math

import jax
import numpy as np
import oracle
from oracle import F32, TOLERANCE, dense, f64, normal, random_weight

import jax_nvfp4 as nvfp4

# Each form alone, and those that a decoder combines.
DENSE = [
    "norm",
    "residual bias",
    "three bias",
    "joined silu bias",
    "pair gelu",
    "three norm offset",
    "pair gelu_tanh bare_norm bias",
    "joined silu norm residual",
]
RAGGED = [
    "gather",
    "pair norm",
    "gather joined silu norm",
    "gather pair gelu_tanh",
    "combine",
    "combine residual",
    "gather joined gelu combine residual",
    "residual",
]
_STATIC = ("gated", "quantize_x", "implementation", "preferred_element_type")


def arguments(forms, m, k, n, dtype=F32, groups=None):
    """Those of a call with these forms, on the host. With `groups`, it is one of `ragged_dot`."""
    forms, rng, stack = forms.split(), np.random.default_rng(m), [groups] if groups else []
    gated = next((name for name in ACTIVATIONS if name in forms), None)
    widths = (
        [n, n // 2 + 8, 32 if n % 16 == 0 else 24] if "three" in forms else [n, n] if "pair" in forms else [n]
    )
    w = tuple(random_weight(*stack, k, n * (1 + ("joined" in forms)), seed=i) for i, n in enumerate(widths))
    tokens = m // 2 + 1
    x = normal(tokens if "gather" in forms else m, k) * rng.uniform(0.5, 2, (1, k))
    call = {"x": (x * rng.uniform(0.2, 2, (len(x), 1))).astype(dtype), "w": w if len(w) > 1 else w[0]}
    if groups:  # One group is empty, and the last row is in none.
        call["group_sizes"] = np.int32(
            [0, *rng.multinomial(max(m - 1, 1), [1 / (groups - 1)] * (groups - 1))]
        )
    if gated:
        call["gated"] = gated
    if "bias" in forms:
        biases = [normal(one.shape[-1], dtype=dtype, seed=2 + i) for i, one in enumerate(w)]
        call["bias"] = (*biases[:-2], None, biases[-1]) if len(w) > 1 else biases[0]
    if "norm" in forms:
        call["norm"] = nvfp4.RMSNorm(normal(k, dtype=dtype, seed=5), 0.05, float("offset" in forms))
    if "bare_norm" in forms:
        call["norm"] = nvfp4.RMSNorm()
    if "gather" in forms:  # Some indices are out of range.
        call["gather"] = rng.integers(-1, tokens + 1, m, np.int32)
    if "combine" in forms:
        call["combine"] = rng.integers(-1, m + 1, (tokens, 3), np.int32), normal(tokens, 3, seed=6)
    if "residual" in forms:
        call["residual"] = normal(tokens if "combine" in forms else m, n, dtype=dtype, seed=7)
    return call


def function_of(call):
    """A function that makes the call and returns a list, and the dict of arrays that it takes."""
    static = {name: call[name] for name in _STATIC if name in call}

    def function(arrays):
        operation = nvfp4.ragged_dot if "group_sizes" in arrays else nvfp4.matmul
        return jax.tree.leaves(operation(**arrays, **static))

    return function, {name: value for name, value in call.items() if name not in static}


def run(call):
    function, arrays = function_of(call)
    return function(arrays)


ACTIVATIONS = {
    "silu": lambda g: g * (1 + np.tanh(g / 2)) / 2,
    "gelu": lambda g: g * (1 + np.vectorize(math.erf, otypes=[float])(g / 2**0.5)) / 2,
    "gelu_tanh": lambda g: g * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2,
}


def expected(x, w, bias=None, *, group_sizes=None, rounding=lambda x: x, **forms):
    """The results of `matmul` or `ragged_dot` as a list. `rounding` is what the normalized x goes through."""
    x, norm = f64(x), forms.get("norm")
    if norm is not None:
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + norm.epsilon)
        x = x if norm.gain is None else x * (norm.offset + f64(norm.gain))
    x = rounding(x)
    x = x.take(forms["gather"], 0, mode="clip") if "gather" in forms else x
    weights, biases = (w, bias or [None] * len(w)) if isinstance(w, tuple) else ([w], [bias])
    ys = [
        x @ dense(w) if group_sizes is None else oracle.ragged_dot(x, dense(w), group_sizes) for w in weights
    ]
    ys = [y if b is None else y + f64(b) for y, b in zip(ys, biases, strict=True)]
    if forms.get("gated"):
        gate, up = ys if len(ys) == 2 else np.split(ys[0], 2, -1)
        ys = [ACTIVATIONS[forms["gated"]](gate) * up]
    if "combine" in forms:
        positions, factors = forms["combine"]
        ys = [np.einsum("tjn,tj->tn", ys[0].take(positions, 0, mode="clip"), f64(factors))]
    return [ys[0] + f64(forms["residual"])] if "residual" in forms else ys


def worst_error(results, call, **options):
    return np.max([oracle.error(y, one) for y, one in zip(results, expected(**call, **options), strict=True)])


def allowed(call):
    """A norm rounds x, and a gate multiplies two products that each carry that error."""
    return TOLERANCE[call["x"].dtype] * (1 + ("norm" in call) / 2) * (1 + ("gated" in call) / 2)
