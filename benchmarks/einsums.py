"""A model of einsums under `accept_packed`, beside the same model with `matmul` by hand, fused or not."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_nvfp4 as nvfp4
from benchmarks import data, timing
from benchmarks.stack import LAYERS, rms_norm

PEERS = ("accept_packed", "fused by hand", "matmul alone", "bf16")


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of Llama-3.1-8B by default."""

    layers: int = LAYERS
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    hidden: int = 14336

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "q": (self.width, self.heads, self.head_dim),
            "k": (self.width, self.kv_heads, self.head_dim),
            "v": (self.width, self.kv_heads, self.head_dim),
            "o": (self.heads, self.head_dim, self.width),
            "gate": (self.width, self.hidden),
            "up": (self.width, self.hidden),
            "down": (self.hidden, self.width),
        }


def _mix(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Stands for attention. Every column is used, or XLA would skip part of a dense weight."""
    return q + jnp.tile(k * v, (1, q.shape[1] // k.shape[1], 1))


def with_einsums(x: jax.Array, w: dict[str, Any]) -> jax.Array:
    h = rms_norm(x)
    q, k, v = (jnp.einsum("td,dnh->tnh", h, w[name]) for name in "qkv")
    x += jnp.einsum("tnh,nhd->td", _mix(q, k, v), w["o"])
    h = rms_norm(x)
    gate, up = (jnp.einsum("td,df->tf", h, w[name]) for name in ("gate", "up"))
    return x + jnp.einsum("tf,fd->td", jax.nn.silu(gate) * up, w["down"])


def fused_by_hand(head_dim: int, x: jax.Array, w: dict[str, nvfp4.NVFP4Array]) -> jax.Array:
    norm = nvfp4.RMSNorm(epsilon=1e-5)
    q, k, v = (
        y.reshape(len(x), -1, head_dim) for y in nvfp4.matmul(x, [w[name] for name in "qkv"], norm=norm)
    )
    x = nvfp4.matmul(_mix(q, k, v).reshape(len(x), -1), w["o"], residual=x)
    return nvfp4.matmul(nvfp4.matmul(x, (w["gate"], w["up"]), norm=norm, gated="silu"), w["down"], residual=x)


def matmul_alone(head_dim: int, x: jax.Array, w: dict[str, nvfp4.NVFP4Array]) -> jax.Array:
    h = rms_norm(x)
    q, k, v = (nvfp4.matmul(h, w[name]).reshape(len(x), -1, head_dim) for name in "qkv")
    x += nvfp4.matmul(_mix(q, k, v).reshape(len(x), -1), w["o"])
    h = rms_norm(x)
    gate, up = (nvfp4.matmul(h, w[name]) for name in ("gate", "up"))
    return x + nvfp4.matmul(jax.nn.silu(gate) * up, w["down"])


def _filled(target: Any, copies: int) -> list[Any]:
    """Returns copies of a tree of abstract packed weights, with random bytes."""
    leaves = jax.tree.leaves_with_path(target)
    arrays = [data.on_device(path[-1].name, leaf.shape, copies) for path, leaf in leaves]
    return [jax.tree.unflatten(jax.tree.structure(target), copy) for copy in zip(*arrays, strict=True)]


def _as_matrix(weight: Any) -> nvfp4.NVFP4Array:
    return weight.matrices.T if isinstance(weight, nvfp4.PackedWeight) else weight


def program(peer: str, form: str, sizes: Sizes) -> tuple[Callable, Any, jax.Array]:
    """Returns a function that runs every layer, and its arguments."""
    (x,) = data.on_device("bfloat16", (1, sizes.width))
    by_hand = {"fused by hand": fused_by_hand, "matmul alone": matmul_alone}.get(peer)
    layer = jax.jit(functools.partial(by_hand, sizes.head_dim) if by_hand else with_einsums)
    stack, copies = ((sizes.layers,), 1) if form == "scan" else ((), sizes.layers)

    def model(weights: Any, x: jax.Array) -> jax.Array:
        if form == "scan":
            return lax.scan(lambda x, w: (layer(x, w), None), x, weights[0])[0]
        return functools.reduce(layer, weights, x)

    if peer == "bf16":
        arrays = [data.on_device("dense", (*stack, *shape), copies) for shape in sizes.shapes.values()]
        return model, [dict(zip(sizes.shapes, copy, strict=True)) for copy in zip(*arrays, strict=True)], x

    dense = {name: jax.ShapeDtypeStruct(shape, x.dtype) for name, shape in sizes.shapes.items()}
    weights = _filled(nvfp4.quantize_params(lambda w, x: with_einsums(x, w), dense, x)[0], copies)
    weights = jax.jit(functools.partial(_stacked, stack))(weights) if stack else weights
    if by_hand:
        return model, [{name: _as_matrix(w) for name, w in copy.items()} for copy in weights], x
    return nvfp4.accept_packed(model), weights, x


def _stacked(stack: tuple[int, ...], weights: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*stack, *leaf.shape)), weights)


def _prepare(peer: str, form: str, sizes: Sizes) -> timing.Run:
    return timing.compiled(*program(peer, form, sizes), options=timing.CUBLAS if peer == "bf16" else None)


def _prepare_heads(heads: int, n: int, k: int) -> timing.Run:
    fn = nvfp4.accept_packed(lambda w, x: jnp.einsum("hk,hkn->hn", x, w))
    (x,) = data.on_device("bfloat16", (heads, k))
    return timing.repeated(fn, [(w, x) for w in data.packed(n, k, _head_calls(heads, n, k), (heads,))])


def _head_calls(heads: int, n: int, k: int) -> int:
    return timing.rotation(heads * data.packed_bytes(n, k))[1]


def einsums(sizes: Sizes = Sizes(), heads: tuple[int, int, int] = (32, 512, 128)) -> Iterator[timing.Case]:
    """An 8B layer of seven einsums at M = 1, per layer, and 32 stacked weights with one row each."""
    for peer in PEERS:
        label = {"peer": peer, "form": "unrolled"}
        yield timing.Case(label, functools.partial(_prepare, peer, "unrolled", sizes), sizes.layers)
    for peer in PEERS[:3]:
        prepare = functools.partial(_prepare, peer, "scan", sizes)
        yield timing.Case({"peer": peer, "form": "scan"}, prepare, sizes.layers, timer=timing.host_time)
    label = {"peer": PEERS[0], "form": "{} stacked weights of {} x {}".format(*heads)}
    yield timing.Case(label, functools.partial(_prepare_heads, *heads), _head_calls(*heads))
