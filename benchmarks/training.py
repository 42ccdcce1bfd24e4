"""The gradients of `matmul` and `ragged_dot`, and LoRA steps on whole decoders."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_nvfp4 as nvfp4
from benchmarks import data, decoder, moe, peers, timing
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4
from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4.nnx._parts import PartAdapter, attach

SHAPES = ((4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096))
BATCHES = (16, 64, 128, 256, 512, 1024, 4096)
EXPERTS_TOKENS = 1024
TOKENS, RANK = 4096, 16
_LEAVES = ("codes", "block_scales", "scale_bits")


def _gradient_of(product: Callable[..., jax.Array], k: int) -> Callable[..., jax.Array]:
    """The gradient of `x` alone. Nothing needs the product itself, so it is not computed."""

    def gradient(dy: jax.Array, *operands: Any) -> jax.Array:
        return jax.vjp(lambda x: product(x, *operands), jnp.zeros((len(dy), k), dy.dtype))[1](dy)[0]

    return gradient


def _gradient_case(p: peers.Workload, peer: str, **label: Any) -> timing.Case:
    is_dense = peer == "bf16"
    copies, calls = timing.rotation(2 * p.rows_read * p.k if is_dense else p.packed_bytes)

    def prepare() -> timing.Run:
        (dy,) = data.on_device(p.dtype, (p.m, p.n))
        weights = (
            data.on_device("dense", (p.n, p.k), copies)
            if is_dense
            else data.packed(p.n, p.k, copies, p.stack)
        )
        product = peers.dense_matmul if is_dense else nvfp4.ragged_dot if p.stack else nvfp4.matmul
        sizes = [jax.device_put(np.int32(p.group_sizes))] if p.stack else []
        arguments = [(dy, weights[i % copies], *sizes) for i in range(calls)]
        return timing.repeated(_gradient_of(product, p.k), arguments, timing.CUBLAS)

    return timing.Case({**label, "n": p.n, "k": p.k, "m": p.m, "peer": peer}, prepare, calls)


def gradients() -> Iterator[timing.Case]:
    """The gradient of `matmul`'s x, for Llama-3.1-8B's layers, beside bf16's."""
    for m in BATCHES:
        for n, k in SHAPES:
            yield from (_gradient_case(peers.Workload(m, n, k), peer) for peer in ("nvfp4", "bf16"))


def ragged_gradients() -> Iterator[timing.Case]:
    """The gradient of `ragged_dot`'s x, for Qwen3-30B-A3B's experts, beside the forward pass."""
    for layer, (n, k) in moe.LAYERS.items():
        for routing in ("uniform", "skewed"):
            sizes = moe.group_sizes(EXPERTS_TOKENS, routing)
            product = peers.Workload(sum(sizes), n, k, group_sizes=sizes)
            yield from peers.cases(product, ["nvfp4"], layer=layer, routing=routing)
            yield _gradient_case(product, "gradient", layer=layer, routing=routing)


def _adapted(config: Mapping[str, Any], peer: str, include: str) -> models.Decoder:
    """A decoder with a dense embedding and head. Its blocks share their arrays, which outgrow any cache."""

    def make() -> models.Decoder:
        model, rngs = models.Decoder(models.Config.from_dict(config), rngs=nnx.Rngs(0)), nnx.Rngs(0)
        block = model.layers[0]
        if peer == "nvfp4":
            nnx4.quantize_model(block)
            nnx4.add_lora(block, RANK, include=include.split(), rngs=rngs)
        for _, layer in list(nnx.iter_modules(block)) if peer == "bf16" else ():
            if isinstance(layer, nnx.Linear):
                lora = LoRA.initial(rngs.params(), layer.kernel.shape[::-1], RANK, 1.0, jnp.float32)
                attach(layer, "all", PartAdapter(lora, 0))
        return model

    def random(path: Any, leaf: Any) -> jax.Array:
        name = jax.tree_util.keystr(path)
        # Embeddings are as large as what the blocks add, so that different tokens go to different experts.
        kind = next((kind for kind in _LEAVES if kind in name), "bfloat16" if "embed" in name else "dense")
        if leaf.ndim == 1 and kind == "dense":
            return jax.device_put(np.ones(leaf.shape, leaf.dtype))
        return data.tiled(kind, leaf.shape, leaf.dtype)

    config, count = {**config, "num_hidden_layers": 1}, config["num_hidden_layers"]
    model = jax.tree.map_with_path(random, nnx.eval_shape(make))
    model.layers = nnx.List(nnx.clone(model.layers[0]) for _ in range(count))
    return model


def _lora_run(config: Mapping[str, Any], label: dict[str, Any]) -> timing.Run:
    model = _adapted(config, label["peer"], label["adapted"])
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    optimizer = optax.adamw(1e-4)
    ids = jax.device_put(
        np.random.default_rng(0).integers(config["vocab_size"], size=(1, TOKENS), dtype=np.int32)
    )

    def step(adapters: Any, moments: Any, frozen: Any, ids: jax.Array) -> Any:
        def loss(adapters: Any) -> jax.Array:
            return models.token_losses(nnx.merge(graph, adapters, frozen), ids).mean()

        value, gradient = jax.value_and_grad(loss)(adapters)
        updates, moments = optimizer.update(gradient, moments, adapters)
        return value, optax.apply_updates(adapters, updates), moments

    zeros = jax.eval_shape(optimizer.init, adapters)
    moments = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), zeros)
    run: Any = timing.compiled(step, adapters, moments, frozen, ids, options=timing.CUBLAS)
    need = run.func.memory_analysis()
    label["peak_bytes"] = need.argument_size_in_bytes + need.output_size_in_bytes + need.temp_size_in_bytes
    label["loss"] = round(float(run()[0]), 2)
    return run


def lora() -> Iterator[timing.Case]:
    """An AdamW step of rank-16 adapters on whole decoders, at 4,096 tokens."""
    for name, config, peer, adapted in (
        ("Llama-3.1-8B", decoder.LLAMA_8B, "nvfp4", "self_attn mlp"),
        ("Llama-3.1-8B", decoder.LLAMA_8B, "bf16", "self_attn mlp"),
        ("Qwen3-30B-A3B, 12 layers", decoder.QWEN3_30B_A3B, "nvfp4", "self_attn experts"),
    ):
        label: dict[str, Any] = {"model": name, "peer": peer, "adapted": adapted}
        timer = functools.partial(timing.device_time, repeats=2)
        yield timing.Case(label, functools.partial(_lora_run, config, label), timer=timer)
