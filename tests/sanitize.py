"""Launches each kind of kernel a few times, with tails, for compute-sanitizer to watch.

The arguments name the parts to run, by default those that every tool checks in full. docs/architecture.md
has the commands for the others.
"""

import os

# Each buffer gets its own allocation, so that an overrun shows. XLA's autotuner crashes the sanitizer.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import functools
import sys

import attending
import delta_nets
import fused_forms
import jax
import numpy as np
import oracle
from forcing import must_run_here
from fp8_weights import random_fp8
from offsets import run_at_offsets
from oracle import BF16, F16, F32, TOLERANCE, dense, error, f64, normal, random_weight
from tilings import (
    planned,
    run_all,
    run_fused,
    run_transposed,
    transposed_tilings,
    with_every_tail,
    with_few_clusters,
)

import jax_nvfp4 as nvfp4
from jax_nvfp4._ops.w8a16 import w8a16_matmul, w8a16_ragged_dot
from jax_nvfp4._primitive.devices import default_gpu
from jax_nvfp4.models._delta_net import mix
from jax_nvfp4.models._likeliest import likeliest
from jax_nvfp4.models._router import router_logits

PARTS = {}


def part(function):
    PARTS[function.__name__] = function


def check(name, actual, expected):
    assert error(actual, expected) < TOLERANCE[actual.dtype], name
    print(name, flush=True)


def one_of_each_kind(kernel, tilings):
    """The fastest tiling of each kind of reduction, and one that gives a cluster many tiles."""
    kinds = {
        (t["split_k"] > 1, t.get("tile_n") == 64, bool(t.get("terms"))): t
        for t in reversed(tilings)
        if not t.get("tail_shared")
    }
    return [*kinds.values(), with_few_clusters(kernel, tilings, clusters=3)[0]]


def each_tile_m(kernel, tilings):
    """For each tile_m, the widest tiling with split-K, and one that gives a cluster many tiles."""
    by_width = sorted(tilings, key=lambda tiling: tiling["tile_n"])
    split = {tiling["tile_m"]: tiling for tiling in by_width if tiling["split_k"] == 2}
    return [*split.values(), *with_few_clusters(kernel, split.values())]


def tensor_cores(kernel, m, k, dtype, groups=None, sizes=None, choose=one_of_each_kind):
    x, w, bias = normal(m, k, dtype=dtype), random_weight(k, 201), normal(201, dtype=dtype)
    expected = f64(x) @ dense(w) + f64(bias)
    if groups:
        w, bias = random_weight(groups, k, 137), None
        expected = oracle.ragged_dot(x, dense(w), [m // groups] * groups if sizes is None else sizes)
    tilings = choose(kernel, planned(kernel, x, w, sizes))
    for tiling, y in zip(tilings, run_all(kernel, tilings, x, w, dtype, bias, sizes), strict=True):
        check(f"{kernel} {tiling} {m} x {k} {dtype} {groups} {sizes}", y, expected)


@part
def gemv_and_codec():
    for dtype in (BF16, F32):
        x, w = normal(5, 90, dtype=dtype), random_weight(90, 33)
        check("gemv", nvfp4.matmul(x, w, implementation="gemv"), f64(x) @ dense(w))
        for shape, axis in (((90, 34), -2), ((34, 90), -1), ((96, 64), -2), ((64, 96), -1)):
            w = nvfp4.quantize(
                normal(*shape, dtype=dtype), axis=axis, method="mse" if dtype == BF16 else "absmax"
            )
            check("codec", nvfp4.dequantize(w), dense(w))


@part
def products():
    for kernel in filter(must_run_here, ("mma", "wgmma")):
        for m, k, dtype in ((1, 1792, BF16), (13, 1088, F32), (29 if kernel == "mma" else 140, 1792, BF16)):
            tensor_cores(kernel, m, k, dtype)
        for sizes in (None, np.int32([3, 0, 30, 1]), np.int32([-5, 9, 2**31 - 1, 7])):
            tensor_cores(kernel, 40, 576, BF16, 4, sizes)


@part
def wgmma_tiles():
    if must_run_here("wgmma"):
        tensor_cores("wgmma", 270, 1280, BF16, choose=each_tile_m)


def transposed(m, n, dtype, groups=(), sizes=None, row_scale=None, unaligned=False, by="tile_k"):
    """For each value of the tiling's field `by`: unsplit, split, and many tiles for each block."""
    dy, w = normal(m, n, dtype=BF16), random_weight(*groups, 320, n)
    w = w if row_scale is None else oracle.weight(w.codes, w.block_scales, row_scale)
    expected = oracle.ragged_dot(dy, dense(w).mT, sizes) if groups else f64(dy) @ dense(w).T
    found = reversed(transposed_tilings(dy, w, sizes))
    tilings = [*{(t[by], t["split_n"] > 1, t["clusters"] == 2): t for t in found}.values()]
    for tiling, dx in zip(tilings, run_transposed(tilings, dy, w, dtype, sizes), strict=True):
        check(f"transposed {tiling} {m} x {n} {dtype} {sizes}", dx, expected)
    if unaligned:
        first = functools.partial(run_transposed, tilings[:1], dtype=dtype, sizes=sizes)
        (dx,) = run_at_offsets(lambda dy, w: first(dy, w)[0], (dy, w), lambda count: [(1,) * count]).values()
        check("transposed, unaligned", dx, expected)


@part
def gradients():
    if must_run_here("wgmma"):
        transposed(13, 1160, F32, row_scale=3e-4)
        transposed(270, 392, BF16)
        transposed(270, 904, BF16, by="tile_m")
        transposed(16, 256, BF16, unaligned=True)
        transposed(40, 136, BF16, (4,), np.int32([3, -1, 30, 1]))


def fused(kernel, forms, m, k, n, dtype, groups):
    call = fused_forms.arguments(forms, m, k, n, dtype, groups)
    for tiling, results in run_fused(kernel, call, one_of_each_kind):
        assert fused_forms.worst_error(results, call) < fused_forms.allowed(call), tiling
        print(kernel, forms, tiling, flush=True)


@part
def fused_mma():
    if must_run_here("mma"):
        for forms, m, dtype, groups in (
            ("three norm offset bias", 1, BF16, None),
            ("pair gelu norm residual", 13, F16, None),
            ("gather joined silu norm", 21, BF16, 5),
            ("gather pair silu norm", 3, BF16, 140),
            ("combine residual", 7, BF16, 40),
        ):
            fused("mma", forms, m, 1056, 75 if m > 8 else 80, dtype, groups)


@part
def fused_wgmma():
    if must_run_here("wgmma"):
        for forms, m, n, dtype, groups in (
            ("three bias", 40, 75, BF16, None),
            ("residual", 140, 76, BF16, None),
            ("pair silu", 21, 76, F16, None),
            ("gather joined gelu combine residual", 90, 75, BF16, 5),
        ):
            fused("wgmma", forms, m, 1088, n, dtype, groups)


@part
def wgmma_tails():
    if must_run_here("wgmma"):
        tensor_cores("wgmma", 20, 2112, BF16, choose=lambda _, found: with_every_tail(found, 8)[2::23])


@part
def unaligned():
    for kernel in filter(must_run_here, ("gemv", "mma", "wgmma")):
        x, w = normal(5, 384, dtype=F32), random_weight(384, 64)
        product = functools.partial(nvfp4.matmul, implementation=kernel)
        (y,) = run_at_offsets(product, (x, w), lambda count: [(1,) * count]).values()
        check(f"{kernel}, unaligned", y, f64(x) @ dense(w))


def fp8(forms, m, k, n, dtype=BF16, groups=None, offset=0):
    call = fused_forms.arguments(forms, m, k, n, dtype, groups) | {"quantize_x": "fp8"}
    function, arrays = fused_forms.function_of(call)
    (ys,) = (
        run_at_offsets(function, (arrays,), lambda count: [(offset,) * count]).values()
        if offset
        else [function(arrays)]
    )
    with jax.default_device("cpu"):  # Under a sanitizer, compiling the specification for a GPU can hang.
        specified = fused_forms.run(call | {"implementation": "xla"})
    for y, expected in zip(ys, specified, strict=True):
        assert error(y, expected) < 1e-2, forms
    print("fp8", forms, flush=True)


@part
def fp8_activations():
    if must_run_here("wgmma_fp8"):
        x, w = normal(270, 1280, dtype=BF16), random_weight(1280, 200)
        tilings = each_tile_m("wgmma_fp8", planned("wgmma_fp8", x, w))
        for tiling, y in zip(tilings, run_all("wgmma_fp8", tilings, x, w, BF16), strict=True):
            check(f"fp8 {tiling}", y, oracle.fp8_rows(x) @ oracle.fp8_weight(w))
        fp8("three norm bias", 3, 16448, 33, F32)
        fp8("joined silu norm", 70, 320, 72)
        fp8("residual", 70, 512, 72)
        fp8("gather pair gelu combine residual", 45, 192, 72, groups=4)
        fp8("norm residual", 8, 384, 64, offset=1)


@part
def routing():
    for tokens, experts in ((3, 61), (37, 300)):
        x, weight = normal(tokens, 264, dtype=BF16), normal(experts, 264, dtype=BF16)
        normalized, logits = router_logits(x, nvfp4.RMSNorm(weight[0]), weight)
        check("router", logits, f64(normalized) @ f64(weight).T)
        assert np.array_equal(nvfp4.route(logits, 5).experts, np.argsort(-f64(logits), kind="stable")[:, :5])


@part
def attention():
    if must_run_here("mma"):
        for token in attending.TOKENS[3:]:
            operands = token.operands()
            for tiling in attending.tilings(default_gpu())[:3]:
                results = jax.jit(functools.partial(token.run_kernel, tiling=tiling))(operands)
                token.assert_close(results, token.expected(operands))
                print("attention", token.head_dim, tiling, flush=True)


@part
def fp8_weights():
    for m, k, tile_k in ((3, 1424, 0), (13, 3088, 128), (300, 272, 0)):  # On Hopper, the second splits K.
        (w, values), x = random_fp8(2, 140, k, tile_k=tile_k), normal(m, k, dtype=BF16)
        residual, sizes = normal(m, 140, dtype=BF16), np.int32([m - 2, 1])
        check("w8a16", w8a16_matmul(x, w[0], residual), f64(x) @ values[0] + f64(residual))
        check("w8a16, grouped", w8a16_ragged_dot(x, w, sizes), oracle.ragged_dot(x, values, sizes))


@part
def delta_net():
    for counts, length in (((1, 0, 1), 1), ((19, 2), 19)):
        operands = delta_nets.random_operands(delta_nets.SPEC, counts, length, BF16)
        state, _, _ = mix(delta_nets.SPEC, delta_nets.EPSILON, operands)
        assert error(state, delta_nets.expected(delta_nets.SPEC, operands)[0]) < 1.5e-3
        print("delta_net", length, flush=True)


@part
def sampling():
    logits = normal(3, 9001, dtype=F32)
    kept = jax.jit(likeliest)(logits, np.ones(logits.shape, np.uint32), np.uint32([1, 50, 10000]))
    assert np.asarray(kept).sum(-1).tolist() == [1, 50, 9001]
    print("likeliest", flush=True)


@part
def sm120():
    if must_run_here("sm120"):
        x, w = normal(33, 96, dtype=BF16), random_weight(96, 136)
        check(
            "sm120",
            nvfp4.matmul(x, w, quantize_x=True, implementation="sm120"),
            oracle.quantized_rows(x) @ dense(w),
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in PARTS if name not in ("gradients", "wgmma_tails", "sm120")]:
        PARTS[name]()
