"""Launch plans and the choice of a backend, for every supported GPU. None of this needs one."""

import dataclasses
import itertools
import math

import forcing
import numpy as np
import pytest
from described_gpus import GPUS
from oracle import BF16, F32
from sm120_support import needs_build
from tilings import SHAPES

from jax_nvfp4._backends import sm120, table
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Problem

pytestmark = pytest.mark.skipif(extension.native is None, reason="needs the compiled module")


def tilings(kernel, problem, gpu):
    return table.BACKENDS[kernel].candidates(problem, gpu)


def problems():
    rng = np.random.default_rng(0)
    for _ in range(150):
        m, n, steps = np.exp(rng.uniform(0, np.log([5000, 300_000, 600]))).astype(int).tolist()
        dtype, groups = (BF16, F32)[rng.integers(2)], (1, 1, 3, 1024)[rng.integers(4)]
        yield Problem(m, n, 64 * steps, dtype, dtype, "ragged" if groups > 1 else "dense", groups)


def least_shared_memory(kernel, problem, t):
    """What the kernel's design cannot do without, counted here and not by the planner's own function."""
    group_table = 8 * problem.groups * (problem.kind != "dense")
    if kernel == "mma":
        x = t["warps"] * t["tile_m"] * 256 * problem.x_dtype.itemsize
        tile = t["tile_m"] * 16 * 4
        return x + t["pass_tiles"] * (tile * (t["k_warps"] + (t["split_k"] > 1)) + 16 * 8) + group_table
    double_buffered = 2 * (t["tile_m"] * 64 * 2 + t["tile_n"] * 256 * 9 // 16)
    return max(double_buffered, t["tile_m"] * t["tile_n"] * 4 * (t["split_k"] > 1)) + group_table


def test_the_tests_force_every_backend():
    assert set(table.BACKENDS) == set(forcing.CONTRACTS)
    assert set(table.names_for("ragged")) == {*forcing.RAGGED_DOTS, "wgmma_fp8"}


@pytest.mark.parametrize("capability", GPUS)
def test_every_plan_fits_its_gpu(capability):
    gpu = GPUS[capability]
    for problem, kernel in itertools.product(problems(), ("mma", "wgmma")):
        plans = tilings(kernel, problem, gpu)
        assert bool(plans) == (kernel in gpu.implementations), problem
        for tiling, time in plans:
            assert least_shared_memory(kernel, problem, tiling) <= gpu.shared_memory, (problem, tiling)
            assert 0 < time < math.inf
            assert 1 <= tiling["clusters"] <= 65535
            assert tiling["split_k"] <= (8 if capability == 90 else 1), "only SM90 gets clusters"


@pytest.mark.parametrize("capability", GPUS)
def test_fp8_activations_get_their_kernel_on_hopper_at_any_size_and_precision(capability):
    for problem in problems():
        plan = table.plan(
            dataclasses.replace(problem, quantized_x="fp8", precision="highest"), GPUS[capability]
        )
        assert plan.implementation == ("wgmma_fp8" if capability == 90 else "dequantize"), problem


def test_the_forced_tilings_cover_every_tile_and_split():
    def forced(kernel):
        shapes = (Problem(m, n, k, BF16, BF16) for m, k, n in SHAPES[kernel])
        return [tiling for problem in shapes for tiling, _ in tilings(kernel, problem, GPUS[90])]

    def chosen(kernel):
        return [tilings(kernel, problem, GPUS[90])[0][0] for problem in problems()]

    for kernel, fields in {"mma": "tile_m warps k_warps split_k", "wgmma": "tile_m tile_n split_k"}.items():
        covered, used = (
            {tuple(map(t.get, fields.split())) for t in found(kernel)} for found in (forced, chosen)
        )
        assert used <= covered


@pytest.mark.parametrize(
    ("capability", "m", "k", "expected"),
    [
        (75, 1, 4096, "gemv"),
        (75, 200, 4096, "dequantize"),
        (80, 1, 4096, "mma"),
        (80, 64, 4096, "mma"),
        (80, 2048, 4096, "dequantize"),
        (89, 64, 4096, "mma"),
        (90, 1, 576, "mma"),
        (90, 1, 4112, "gemv"),
        (90, 128, 4096, "wgmma"),
        (90, 4096, 4096, "wgmma"),
        (90, 4096, 4112, "dequantize"),
        (120, 8, 4096, "mma"),
    ],
)
def test_the_choice(capability, m, k, expected):
    assert table.plan(Problem(m, 4096, k, BF16, BF16), GPUS[capability]).implementation == expected


def test_the_highest_precision_keeps_float32_off_the_tensor_cores():
    plans = [table.plan(Problem(m, 512, 512, F32, F32, precision="highest"), GPUS[90]) for m in (2, 200)]
    assert [plan.implementation for plan in plans] == ["gemv", "dequantize"]
    assert "highest" in plans[0].reason


@needs_build
@pytest.mark.skipif(sm120.is_emulated(), reason="the emulation is never chosen")
@pytest.mark.parametrize(
    ("m", "n", "k", "cause"),
    [(512, 512, 512, None), (4, 512, 512, "M is below"), (512, 33, 512, "N = 33"), (512, 512, 48, "K = 48")],
)
def test_sm120_says_why_it_falls_back(m, n, k, cause):
    plan = table.plan(Problem(m, n, k, BF16, BF16, quantized_x=True), GPUS[120])
    assert (plan.implementation == "sm120") == (cause is None)
    assert cause is None or cause in plan.reason


@pytest.mark.parametrize(
    ("m", "n", "result_bytes", "sm_count", "tile_m"),
    [
        (128, 28672, 2, 188, 128),  # The large tile would be half empty.
        (512, 4096, 2, 188, 128),  # It would leave two SMs in three idle.
        (8192, 8192, 2, 188, 256),
        (2048, 6144, 2, 48, 256),
        (8192, 8192, 4, 188, 128),  # It has no float32 form.
    ],
)
def test_the_large_sm120_tile_is_for_large_problems(m, n, result_bytes, sm_count, tile_m):
    assert extension.native.sm120_tiling(m, n, result_bytes, sm_count)["tile_m"] == tile_m


def test_sm120_bands_add_few_empty_tiles():
    assert extension.native.sm120_tiling(16384, 16384, 2, 188)["band"] == 8
    for m, n in itertools.product([1, 129, 1100, 4097, 8000, 2**29], [8, 1152, 4096, 11008]):
        tiling = extension.native.sm120_tiling(m, n, 2, 170)
        down, across, band = -(-m // tiling["tile_m"]), -(-n // 128), tiling["band"]
        assert band in (1, 2, 4, 8)
        assert (down + -down % band) * (across + -across % band) <= 1.04 * down * across


def test_sizes_past_32_bit_counters_go_to_another_backend():
    problem, mma = Problem(2**30, 64, 64, BF16, BF16), table.BACKENDS["mma"]
    assert table.plan(problem, GPUS[90]).implementation == "dequantize"
    assert "32-bit" in mma.shape_obstacle(problem)
    assert "groups" in mma.shape_obstacle(Problem(8, 64, 64, BF16, BF16, "ragged", 1025))
    assert "block scales" in sm120.BACKEND.shape_obstacle(
        Problem(2**29, 64, 64, BF16, BF16, quantized_x=True)
    )
