"""Swapped Flax layers beside a direct `matmul`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

import jax_nvfp4 as nvfp4
from benchmarks import data, timing
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import nnx as nnx4

N, K = 6144, 4096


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
