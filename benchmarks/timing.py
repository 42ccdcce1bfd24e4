"""Device time with a cold L2 cache, taken the same way for us and for every peer.

A measurement is one program of many calls, which rotate through more copies of the weights than L2 holds.
Its time runs from the first kernel's start to the last one's end, so gaps and helper kernels count, and the
host's dispatch does not.
"""

import dataclasses
import functools
import math
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks import cupti

COLD_BYTES = 300_000_000  # Five times an H200's L2.
FEW_ROWS = 32  # Up to this many for each matrix, reading the weights sets the time.
_FEWEST_CALLS = 6  # XLA makes no CUDA graph of fewer than five.
_MOST_CALLS = 128

# Dense dots go to cuBLAS under its own heuristics, as in PyTorch.
CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

Run = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    us: float  # The median over the repeats.
    spread: float  # (slowest - fastest) / median
    busy_us: float  # The sum of the kernels' own times, which leaves out the gaps.
    kernels: int


def _traced(run: Run) -> list[tuple[int, int]]:
    jax.block_until_ready(run())
    return cupti.take()


def _clocked(run: Run) -> list[tuple[int, int]]:
    start = time.perf_counter_ns()
    jax.block_until_ready(run())
    return [(start, time.perf_counter_ns())]


def device_time(run: Run, repeats: int = 5) -> Timing:
    """Times `run()` on the GPU, after warming it up. With no GPU, the host's clock stands in."""
    for _ in range(2):
        jax.block_until_ready(run())
    if jax.default_backend() == "gpu":
        with cupti.tracing():
            traces = [_traced(run) for _ in range(repeats + 1)][1:]  # The first pays for CUPTI's set-up.
    else:
        traces = [_clocked(run) for _ in range(repeats)]
    spans = [(max(end for _, end in trace) - min(start for start, _ in trace)) / 1e3 for trace in traces]
    busy = statistics.median(sum(end - start for start, end in trace) / 1e3 for trace in traces)
    time.sleep(min(3 * sum(spans) / 1e6, 0.2))  # Heavy work lowers the clocks for whatever comes next.
    median = statistics.median(spans)
    return Timing(median, (max(spans) - min(spans)) / median, busy, len(traces[-1]))


def host_time(run: Run, repeats: int = 5, runs: int = 10) -> Timing:
    """Times `run()` by the host's clock. It is for loops that the host drives, which tracing would slow."""
    spans = [_clocked(lambda: [run() for _ in range(runs)])[0] for _ in range(repeats + 1)][1:]
    times = [(end - start) / 1e3 / runs for start, end in spans]
    median = statistics.median(times)
    return Timing(median, (max(times) - min(times)) / median, median, 0)


def rotation(weight_bytes: int, *, few_rows: bool = False) -> tuple[int, int]:
    """How many copies of a weight keep L2 cold, and how many calls one measurement makes.

    A kernel that streams the codes through L2 leaves the block scales there, and they are a ninth of the
    bytes. So with `few_rows`, where reading sets the time, there are enough copies for the scales alone to
    outgrow L2. There are at most 128, so a very small weight may stay in L2.
    """
    cold_bytes = 4 * COLD_BYTES if few_rows else COLD_BYTES
    copies = min(max(2, math.ceil(cold_bytes / weight_bytes)), _MOST_CALLS)
    return copies, copies * math.ceil(_FEWEST_CALLS / copies)


def compiled(function: Callable, *args: Any, options: dict[str, Any] | None = None) -> Run:
    """`function(*args)` under `jax.jit`, compiled now. `options` are XLA's, for a GPU."""
    options = options if jax.default_backend() == "gpu" else None
    return functools.partial(jax.jit(function).lower(*args).compile(options), *args)


def repeated(op: Callable, calls: Sequence[tuple], options: dict[str, Any] | None = None) -> Run:
    """One program that returns `op(*args)` for each `args` in `calls`.

    Each call's arguments are parameters of their own, so XLA can neither merge nor drop any work, even where
    the same array is passed twice.
    """
    op = jax.jit(op)  # Traced once.
    return compiled(lambda calls: [op(*args) for args in calls], list(calls), options=options)


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of results."""

    label: dict[str, Any]
    prepare: Callable[[], Run]  # Compiles and places data. It runs beside other cases', in a thread.
    calls: int = 1  # How many calls one run makes. The row's times are per call.
    error: Callable[[Any], float] | None = None  # Of what a run returns, against a reference.
    timer: Callable[[Run], Timing] = device_time


def _failure(case: Case, error: Exception) -> dict[str, Any]:
    traceback.print_exception(error, limit=-3)
    return {**case.label, "failed": repr(error)[:500]}


def measure(cases: Iterable[Case]) -> Iterator[dict[str, Any]]:
    """Prepares all cases in parallel, then times them in order. A failure gives a row that says so."""
    cases = list(cases)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        prepared = [pool.submit(case.prepare) for case in cases]
    for case in cases:
        try:
            run = prepared.pop(0).result()
            timing = case.timer(run)
            row = {
                **case.label,
                "us": round(timing.us / case.calls, 3),
                "busy_us": round(timing.busy_us / case.calls, 3),
                "kernels": round(timing.kernels / case.calls, 2),
                "spread": round(timing.spread, 3),
            }
            if case.error:
                row["error"] = float(f"{case.error(run()):.2g}")
        except Exception as error:
            row = _failure(case, error)
        yield row
