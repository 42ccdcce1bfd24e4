"""Swapped Flax layers beside a direct `matmul`, and a LoRA step beside bf16."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import nnx

import jax_nvfp4 as nvfp4
from benchmarks import data, stack, timing
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import nnx as nnx4

N, K = 6144, 4096
LORA_LAYERS, LORA_TOKENS, LORA_RANK = 8, 2048, 16


def _layer_run(form: str, m: int, dtype: str, calls: int) -> timing.Run:
    (x,), (bias,) = data.on_device(dtype, (m, K)), data.on_device(dtype, (N,))
    kernel = data.on_device("dense", (K, N))[0].astype(dtype)
    op: Any
    if form == "matmul":
        op, state = (lambda x, state: nvfp4.matmul(x, *state)), (nvfp4.quantize(kernel), bias)
    elif form == "nnx":
        layer = nnx.Linear(K, N, param_dtype=dtype, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))
        nnx4.quantize_model(layer)
        op, state = (lambda x, layer: layer(x)), layer
    else:
        module, state = linen4.quantize_model(nn.Dense(N), {"params": {"kernel": kernel, "bias": bias}}, x)
        op = lambda x, variables: module.apply(variables, x)  # noqa: E731
    return timing.repeated(op, [(x, jax.device_put(state, may_alias=False)) for _ in range(calls)])


def layers() -> Iterator[timing.Case]:
    """A swapped NNX and Linen layer with a bias, beside the `matmul` that it should come down to."""
    for dtype in ("float32", "bfloat16"):
        for m in (1, 256):
            _, calls = timing.rotation(data.packed_bytes(N, K), few_rows=m <= timing.FEW_ROWS)
            for form in ("matmul", "nnx", "linen"):
                label = {"form": form, "m": m, "n": N, "k": K, "dtype": dtype}
                yield timing.Case(label, functools.partial(_layer_run, form, m, dtype, calls), calls)


def _adapted_layer(name: str, index: int) -> list[nnx.LoRALinear]:
    def linear(n: int, k: int) -> nnx.LoRALinear:
        kernel = data.on_device("dense", (k, n), LORA_LAYERS)[index]
        layer = nnx.LoRALinear(
            k,
            n,
            lora_rank=LORA_RANK,
            lora_dtype=jnp.bfloat16,
            use_bias=False,
            kernel_init=lambda *_: kernel,
            rngs=nnx.Rngs(index),
        )
        if name == "nvfp4":
            nnx4.quantize_model(layer)
        return layer

    return [linear(n, k) for n, k in stack.SHAPES]


def _lora_run(name: str, label: dict[str, Any]) -> timing.Run:
    model = nnx.List(nnx.List(_adapted_layer(name, i)) for i in range(LORA_LAYERS))
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    (x,), optimizer = data.on_device("bfloat16", (LORA_TOKENS, K)), optax.adam(1e-4)
    block = jax.checkpoint(functools.partial(stack.layer, lambda x, linear: linear(x)))

    def step(adapters: Any, moments: Any, frozen: Any, x: jax.Array) -> Any:
        def loss(adapters: Any) -> jax.Array:
            y = functools.reduce(block, nnx.merge(graph, adapters, frozen), x)
            return jnp.square(y.astype(jnp.float32)).mean()

        updates, moments = optimizer.update(jax.grad(loss)(adapters), moments)
        return optax.apply_updates(adapters, updates), moments

    run: Any = timing.compiled(step, adapters, optimizer.init(adapters), frozen, x, options=timing.CUBLAS)
    need = run.func.memory_analysis()
    label["peak_bytes"] = need.argument_size_in_bytes + need.output_size_in_bytes + need.temp_size_in_bytes
    return run


def lora() -> Iterator[timing.Case]:
    """An Adam step of rank-16 adapters on eight layers of the 8B stack, at 2,048 tokens, with remat."""
    for name in ("nvfp4", "bf16"):
        label: dict[str, Any] = {"peer": name}
        yield timing.Case(label, functools.partial(_lora_run, name, label))
