"""Launches each kind of kernel a few times, with tails, for compute-sanitizer to watch."""

import os

# Each buffer gets its own allocation, so that an overrun shows. XLA's autotuner crashes the sanitizer.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import jax
import numpy as np
import oracle
from forcing import leaves
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight

import jax_nvfp4 as nvfp4
from jax_nvfp4 import _dispatch, _kernels, _sm120

GPU = _dispatch.default_gpu()


def check(name, actual, expected):
    assert error(actual, expected) < TOLERANCE[actual.dtype], name
    print(name, flush=True)


def one_of_each_kind(kernel, product):
    """The fastest tiling with and without a split or turns, and one that gives a cluster many tiles."""
    tilings = [tiling for tiling, _ in _dispatch.tilings(kernel, product, GPU)]
    kinds = {t[4] if kernel == "mma" else (t[2] > 1, t[1] == 1): t for t in reversed(tilings)}
    best = tilings[0]
    return [*kinds.values(), (*best[:3], 1, 1, 2) if kernel == "mma" else (best[0], max(best[1], 2), 1, 2)]


def tensor_cores(kernel, m, k, dtype, sizes=None):
    x, groups = normal(m, k, dtype=dtype), sizes and len(sizes)
    if sizes:
        w, call, last = random_weight(groups, k, 137), _kernels.tensor_core_ragged_dot, np.int32(sizes)
        expected = oracle.ragged_dot(x, dense(w), sizes)
    else:
        w, call, last = random_weight(k, 201), _kernels.tensor_core_matmul, normal(201, dtype=dtype)
        expected = f64(x) @ dense(w) + f64(last)
    for tiling in one_of_each_kind(kernel, _dispatch.Product(m, w.shape[-1], k, dtype, dtype, groups)):
        run = jax.jit(call, static_argnums=(0, 1, 5))
        y = run(kernel, tiling, x, leaves(w), last, dtype)
        check(f"{kernel} {tiling} {m} x {k} {dtype} {sizes}", y, expected)


for dtype in (BF16, F32):
    x, w = normal(5, 90, dtype=dtype), random_weight(90, 33)
    check("gemv", nvfp4.matmul(x, w, implementation="gemv"), f64(x) @ dense(w))
    for shape, axis in (((90, 34), -2), ((34, 90), -1), ((96, 64), -2), ((64, 96), -1)):
        w = nvfp4.quantize(
            normal(*shape, dtype=dtype), axis=axis, method="mse" if dtype == BF16 else "absmax"
        )
        check("codec", nvfp4.dequantize(w), dense(w))

for kernel in sorted(GPU.kernels & {"mma", "wgmma"}):
    for m, k, dtype in ((1, 1792, BF16), (13, 1088, F32), (29 if kernel == "mma" else 140, 1792, BF16)):
        tensor_cores(kernel, m, k, dtype)
    for sizes in ((3, 0, 30, 1), (-5, 9, 2**31 - 1, 7)):
        tensor_cores(kernel, 40, 576, BF16, sizes)

if _sm120.runs_on(GPU.capability):
    x, w = normal(33, 96, dtype=BF16), random_weight(96, 136)
    check(
        "sm120",
        nvfp4.matmul(x, w, quantize_x=True, implementation="sm120"),
        oracle.quantized_rows(x) @ dense(w),
    )
