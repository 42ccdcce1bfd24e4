"""Llama-3.1-8B's layers without attention, in one `jax.jit`: four matmuls, RMSNorm, SiLU and residuals."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_nvfp4 as nvfp4
from benchmarks import data, peers, timing

LAYERS = 32
SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # (N, K) of q/k/v, o, gate/up and down
_MATMULS = {
    "nvfp4": nvfp4.matmul,
    "bf16": peers.dense_matmul,
    "bf16, autotuned": peers.dense_matmul,
    "plain": peers.plain_matmul,
}


def rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def layer(matmul: Callable, x: jax.Array, weights: Sequence[Any]) -> jax.Array:
    qkv, o, gate_up, down = weights
    q, kv = jnp.split(matmul(rms_norm(x), qkv), [x.shape[1]], axis=1)
    # Every column is used, or XLA would skip part of a dense weight.
    x += matmul(q + jnp.tile(kv, (1, 2)), o)
    gate, up = jnp.split(matmul(rms_norm(x), gate_up), 2, axis=1)
    return x + matmul(jax.nn.silu(gate) * up, down)


def _prepare(peer: str, form: str) -> timing.Run:
    one = jax.jit(functools.partial(layer, _MATMULS[peer]))
    options = timing.CUBLAS if peer in ("bf16", "plain") else None
    (x,) = data.on_device("bfloat16", (1, SHAPES[0][1]))
    if form == "scan":
        stack = jax.jit(lambda ws: jax.tree.map(lambda a: jnp.broadcast_to(a, (LAYERS, *a.shape)), ws))
        stacked = stack([data.packed(n, k)[0] for n, k in SHAPES])
        return timing.compiled(lambda x, ws: lax.scan(lambda x, w: (one(x, w), None), x, ws)[0], x, stacked)
    weights = [
        data.on_device("dense", shape, LAYERS) if "bf16" in peer else data.packed(*shape, LAYERS)
        for shape in SHAPES
    ]
    layers = list(zip(*weights, strict=True))
    return timing.compiled(lambda x, ws: functools.reduce(one, ws, x), x, layers, options=options)


def stack() -> Iterator[timing.Case]:
    """32 layers of an 8B model at M = 1, unrolled and under scan. Times are per layer."""
    scan = functools.partial(_prepare, "nvfp4", "scan")
    yield timing.Case({"peer": "nvfp4", "form": "scan"}, scan, LAYERS, timer=timing.host_time)
    for peer in _MATMULS:
        yield timing.Case(
            {"peer": peer, "form": "unrolled"}, functools.partial(_prepare, peer, "unrolled"), LAYERS
        )
