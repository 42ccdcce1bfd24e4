"""One product, as a case to time for us and for each thing that we are compared with."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_nvfp4 as nvfp4
from benchmarks import data, timing
from jax_nvfp4._backends.common import extension

_CHECKED_COLUMNS = 64


@dataclasses.dataclass(frozen=True)
class Workload:
    """`[M, K]` activations x a `[K, N]` weight, or with `group_sizes` x a stack of such weights."""

    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    group_sizes: tuple[int, ...] = ()
    quantize_x: bool | str = False  # Ours only.

    @property
    def stack(self) -> tuple[int, ...]:
        return (len(self.group_sizes),) if self.group_sizes else ()

    @property
    def rows_read(self) -> int:
        """Of the weight. Groups with no tokens need not be read."""
        return self.n * int(np.count_nonzero(self.group_sizes or 1))

    @property
    def packed_bytes(self) -> int:
        return data.packed_bytes(self.rows_read, self.k)

    @property
    def rotation(self) -> tuple[int, int]:
        """`timing.rotation` for the packed weight, and for every peer that reads as many bytes."""
        return timing.rotation(
            self.packed_bytes, few_rows=self.m <= timing.FEW_ROWS * self.rows_read // self.n
        )

    def error(self, first_row: np.ndarray) -> float:
        matrix = int(np.flatnonzero(self.group_sizes or 1)[0])
        y = first_row[:_CHECKED_COLUMNS]
        return data.first_row_error(y, self.n, self.k, self.dtype, matrix, fp8=self.quantize_x == "fp8")


def dense_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """For `w` `[N, K]`, the layout in which cuBLAS is fastest."""
    return lax.dot_general(x, w, (((1,), (1,)), ((), ())))


def plain_matmul(x: jax.Array, w: nvfp4.NVFP4Array) -> jax.Array:
    """What JAX offers with no library: its own 4-bit and 8-bit types, cast and multiplied."""
    n = w.codes.shape[0]
    values = lax.bitcast_convert_type(w.codes, jnp.float4_e2m1fn).astype(x.dtype).reshape(n, -1, 16)
    scales = lax.bitcast_convert_type(w.block_scales, jnp.float8_e4m3fn).astype(x.dtype)
    y = dense_matmul(x, (values * scales[..., None]).reshape(n, -1))
    return (y * lax.bitcast_convert_type(w.scale_bits, jnp.float32)).astype(x.dtype)


def _batched_matmul(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """As if all groups were of one size, for `w` `[G, K, N]`: cuBLAS's fastest layout for a batch."""
    return jnp.matmul(x.reshape(len(group_sizes), -1, x.shape[1]), w)


def _jax_case(
    p: Workload,
    label: dict[str, Any],
    op: Callable,
    dense: tuple[int, int] | None = None,
    options: Any = None,
) -> timing.Case:
    """`op(x, w)` or `op(x, w, group_sizes)`, on NVFP4 weights, or on bf16 matrices of the shape `dense`."""
    copies, calls = timing.rotation(2 * p.rows_read * p.k) if dense else p.rotation

    def prepare() -> timing.Run:
        (x,) = data.on_device(p.dtype, (p.m, p.k))
        if dense:
            weights = data.on_device("dense", (*p.stack, *dense), copies)
        else:
            weights = data.packed(p.n, p.k, copies, p.stack)
        sizes = [jax.device_put(np.int32(p.group_sizes))] if p.stack else []
        return timing.repeated(op, [(x, weights[i % copies], *sizes) for i in range(calls)], options)

    return timing.Case(label, prepare, calls, None if dense else lambda ys: p.error(np.asarray(ys[-1])[0]))


def _ours(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    x = jax.ShapeDtypeStruct((p.m, p.k), jnp.dtype(p.dtype))
    plan = nvfp4.explain(x, (*p.stack, p.k, p.n), quantize_x=p.quantize_x)
    op = functools.partial(nvfp4.ragged_dot if p.stack else nvfp4.matmul, quantize_x=p.quantize_x)
    yield _jax_case(p, {**label, "implementation": plan.implementation}, op)


def _bf16(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    op, shape = (_batched_matmul, (p.k, p.n)) if p.stack else (dense_matmul, (p.n, p.k))
    yield _jax_case(p, label, op, shape, timing.CUBLAS)


def _ragged_dot(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    yield _jax_case(p, label, lax.ragged_dot, (p.k, p.n))


def _plain(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    yield _jax_case(p, label, plain_matmul, options=timing.CUBLAS)


def _floor(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    """Only in a build with JAX_NVFP4_BENCHMARK_KERNELS."""
    if jax.default_backend() != "gpu" or not extension.has_handler("read_floor"):
        return
    copies, calls = p.rotation
    read = jax.ffi.ffi_call("nvfp4_read_floor", jax.ShapeDtypeStruct((1,), jnp.uint32))

    def prepare() -> timing.Run:
        buffers = data.on_device("codes", (p.packed_bytes // 16, 16), copies)
        return timing.repeated(read, [(buffers[i % copies],) for i in range(calls)])

    yield timing.Case(label, prepare, calls)


def _humming(p: Workload, label: dict[str, Any]) -> Iterator[timing.Case]:
    """In its default form and with programmatic dependent launch. Tables show the faster."""
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("humming"):
        return
    copies, calls = p.rotation
    for pdl in (False, True):

        def prepare(pdl: bool = pdl) -> timing.Run:
            from benchmarks import humming_peer  # Importing PyTorch takes seconds, so it happens in a thread.

            return humming_peer.prepare(p, pdl, copies, calls)

        yield timing.Case(
            {**label, "pdl": pdl}, prepare, calls, lambda y: p.error(y[0].float().cpu().numpy())
        )


_PEERS = {
    "nvfp4": _ours,
    "humming": _humming,
    "bf16": _bf16,
    "ragged_dot": _ragged_dot,
    "plain": _plain,
    "floor": _floor,
}


def cases(p: Workload, peers: Sequence[str], **label: Any) -> Iterator[timing.Case]:
    """The cases of those `peers` that can run here."""
    for peer in peers:
        yield from _PEERS[peer](p, {**label, "n": p.n, "k": p.k, "m": p.m, "dtype": p.dtype, "peer": peer})
