"""Runs the fused kernels with tilings that the caller chooses."""

import dataclasses
import itertools

import fused_forms
import jax
import numpy as np
from forcing import require
from oracle import error, f64

from jax_nvfp4._backends.common.interface import Plan, Problem
from jax_nvfp4._backends.table import BACKENDS, GRADIENTS
from jax_nvfp4._ops import matmul, ragged_dot
from jax_nvfp4._primitive.devices import default_gpu

# (M, K, N) with tails in each, which between them get every tile and split of K. K = 2304 has nine chunks, so
# every split is uneven. At 2112 and 6464, TMA cannot load the scales. The latter has chunks enough for every
# split of the tiles whose warpgroups interleave.
SHAPES = {
    "mma": [
        (1, 8480, 1000),
        (1, 4128, 2128),
        (2, 4128, 211),
        (3, 2304, 211),
        (7, 96, 4500),
        (13, 4128, 333),
        (50, 1056, 520),
    ],
    "wgmma": [(13, 2304, 200), (37, 6464, 72), (150, 2112, 333), (270, 2304, 136), (700, 64, 520)],
}
NO_TAIL = {"tail_own": 0, "tail_shared": 0, "tail_split": 1}


def problem_of(x, w, dtype, sizes=None):
    *stack, k, n = w.shape
    kind = "dense" if not stack else "stacked" if sizes is None else "ragged"
    return Problem(len(x), n, k, x.dtype, dtype, kind, *stack)


def planned(kernel, x, w, sizes=None):
    """Every tiling that the planner would consider, fastest first."""
    require(kernel)
    return [
        tiling for tiling, _ in BACKENDS[kernel].candidates(problem_of(x, w, x.dtype, sizes), default_gpu())
    ]


def with_few_clusters(kernel, tilings, clusters=2):
    """Tilings that give each cluster many tiles, as large problems do: several passes, or a full pipeline."""
    changed = [tiling | {"split_k": 1, "clusters": clusters} for tiling in tilings]
    if kernel == "mma":
        changed = [tiling | {"pass_tiles": min(tiling["pass_tiles"], 3)} for tiling in changed]
        changed = [tiling for tiling in changed if not tiling["terms"]]
    else:
        changed = [tiling | NO_TAIL for tiling in changed if tiling["tile_n"] > 64]
    return list({tuple(tiling.values()): tiling for tiling in changed}.values())


def with_every_tail(tilings, clusters):
    """For each tile, every number of own and of shared strips, split over 2 to 8 blocks in turn."""
    tiles = sorted({(tiling["tile_m"], tiling["tile_n"]) for tiling in tilings if tiling["tile_n"] > 64})
    splits = itertools.cycle(range(2, 9))
    return [
        {"tile_m": tile_m, "tile_n": tile_n, "split_k": 1, "clusters": clusters}
        | {"tail_own": own, "tail_shared": shared, "tail_split": next(splits) if shared else 1}
        for tile_m, tile_n in tiles
        for own in range(tile_n // 64)
        for shared in range(own == 0, tile_n // 64 - own + 1)
    ]


def run_all(kernel, tilings, x, w, dtype, bias=None, sizes=None):
    """The product under each tiling."""
    problem = problem_of(x, w, dtype, sizes)

    @jax.jit
    def run(x, w, epilogue, sizes):
        plans = [Plan(kernel, "forced", tiling) for tiling in tilings]
        return [BACKENDS[kernel].matmul(plan, problem, x, w, epilogue, sizes) for plan in plans]

    results = run(x, w, {} if bias is None else {"bias": bias}, sizes)
    return results if isinstance(results[0], jax.core.Tracer) else jax.device_get(results)


def _transposed_problem(dy, w, dtype, sizes):
    return dataclasses.replace(problem_of(dy, w, dy.dtype, sizes), out_dtype=dtype)


def transposed_tilings(dy, w, sizes=None):
    """Every tiling that the planner considers, and each tile with few clusters, as in a large problem."""
    require("wgmma")
    found = GRADIENTS["transposed"].candidates(_transposed_problem(dy, w, dy.dtype, sizes), default_gpu())
    tilings = [tiling for tiling, _ in found]
    return tilings + [tiling | {"clusters": 2} for tiling in tilings if tiling["split_n"] == 1]


def run_transposed(tilings, dy, w, dtype, sizes=None):
    """`dy @ w.T` under each tiling."""
    problem, plans = (
        _transposed_problem(dy, w, dtype, sizes),
        [Plan("transposed", "forced", t) for t in tilings],
    )
    return jax.jit(lambda *args: [GRADIENTS["transposed"].compute(plan, problem, *args) for plan in plans])(
        dy, w, sizes
    )


def run_fused(kernel, call, choose=lambda kernel, tilings: tilings):
    """Each chosen tiling, and its results for a call from fused_forms.py with all its forms in the kernel."""
    require(kernel)
    x, w, forms = call["x"], call["w"], [call.get(name) for name in ("norm", "gated", "residual")]
    options = False, None, None, kernel
    if "group_sizes" in call:
        operation, operands = ragged_dot.prepare(
            x, w, *forms, call.get("gather"), call.get("combine"), *options
        )
        operands["group_sizes"] = call["group_sizes"]
    else:
        operation, operands = matmul.prepare(x, w, {"bias": call.get("bias")}, *forms, *options)
    problem, backend = operation.problem(operands), BACKENDS[kernel]
    tilings = choose(kernel, [tiling for tiling, _ in backend.candidates(problem, default_gpu())])

    @jax.jit
    def run(operands):
        return [backend.compute(Plan(kernel, "forced", tiling), problem, operands) for tiling in tilings]

    return list(zip(tilings, jax.device_get(run(operands)), strict=True))


def check_fused(kernel, call, choose):
    """Checks each chosen tiling, also element by element, so that no stray one hides in an average."""
    expected, allowed = fused_forms.expected(**call), fused_forms.allowed(call)
    for tiling, results in run_fused(kernel, call, choose):
        for y, wanted in zip(results, expected, strict=True):
            assert error(y, wanted) < allowed, tiling
            assert np.abs(f64(y) - wanted).max() < 4 * allowed * np.abs(wanted).max(), tiling
