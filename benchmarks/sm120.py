"""The native NVFP4 x NVFP4 GEMM of SM120 beside bf16."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_nvfp4 as nvfp4
from benchmarks import data, peers, timing
from jax_nvfp4._backends.sm120 import is_emulated

SIZES = (2048, 4096, 8192, 16384)
_CHECKED_ROWS = 8


def native_case(size: int, peer: str, implementation: str = "sm120") -> timing.Case:
    copies, calls = timing.rotation(data.packed_bytes(size, size))
    quantize_rows = functools.partial(nvfp4.quantize, axis=-1, method="absmax", per_row=True)

    def prepare() -> timing.Run:
        (x,) = data.on_device("bfloat16", (size, size))
        weights = [nvfp4.prepack(w) for w in data.packed(size, size, copies)]
        packed = peer == "nvfp4, x packed"
        op = functools.partial(nvfp4.matmul, quantize_x=not packed, implementation=implementation)
        operand = quantize_rows(x) if packed else x
        return timing.repeated(op, [(operand, weights[i % copies]) for i in range(calls)])

    def error(results: Any) -> float:
        (x,), (w,) = data.on_device("bfloat16", (size, size)), data.packed(size, size)
        expected = nvfp4.matmul(
            x[-_CHECKED_ROWS:], w, quantize_x=True, preferred_element_type=jnp.float32, implementation="xla"
        )
        return float(jnp.linalg.norm(results[-1][-_CHECKED_ROWS:] - expected) / jnp.linalg.norm(expected))

    return timing.Case({"n": size, "k": size, "m": size, "peer": peer}, prepare, calls, error)


def sm120() -> Iterator[timing.Case]:
    """Square products on SM120's 4-bit tensor cores, with and without the time to quantize x."""
    if is_emulated():
        print("sm120 is left out: this build emulates its MMA instruction")
        return
    try:
        nvfp4.explain((SIZES[0],) * 2, (SIZES[0],) * 2, quantize_x=True, implementation="sm120")
    except ValueError as refusal:
        print(f"sm120 is left out on {jax.devices()[0].device_kind}: {refusal}")
        return
    for size in SIZES:
        yield native_case(size, "nvfp4")
        yield native_case(size, "nvfp4, x packed")
        yield from peers.cases(peers.Workload(size, size, size), ["bf16"])
