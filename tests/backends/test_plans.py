"""Launch plans and dispatch for every supported GPU. None of this needs one."""

import itertools
import math

import numpy as np
import pytest
from described_gpus import GPUS
from oracle import BF16, F32
from test_tilings import SHAPES

from jax_nvfp4 import _dispatch, _sm120
from jax_nvfp4._backends import extension
from jax_nvfp4._dispatch import Product, plan_product, tilings

pytestmark = pytest.mark.skipif(extension.native is None, reason="needs the compiled module")


def products():
    rng = np.random.default_rng(0)
    for _ in range(150):
        m, n, steps = np.exp(rng.uniform(0, np.log([5000, 300_000, 600]))).astype(int).tolist()
        dtype, groups = (BF16, F32)[rng.integers(2)], (None, None, 3, 1024)[rng.integers(4)]
        yield Product(m, n, 64 * steps, dtype, dtype, groups)


@pytest.mark.parametrize("capability", GPUS)
def test_every_plan_fits_its_gpu(capability):
    gpu = GPUS[capability]
    for product, kernel in itertools.product(products(), ("mma", "wgmma")):
        plans = tilings(kernel, product, gpu)
        assert bool(plans) == (kernel in gpu.kernels), product
        for tiling, time in plans:
            assert (
                getattr(extension.native, f"{kernel}_shared_bytes")(product.workload, tiling)
                <= gpu.shared_memory
            )
            assert 0 < time < math.inf
            assert 1 <= tiling[-1] <= 65535
            assert kernel == "wgmma" or capability == 90 or tiling[4] == 1, "only SM90 gets clusters"


def test_the_forced_tilings_cover_every_tile_and_split():
    def forced(kernel):
        shapes = (Product(m, n, k, BF16, BF16) for m, k, n in SHAPES[kernel])
        return {tiling for product in shapes for tiling, _ in tilings(kernel, product, GPUS[90])}

    def chosen(kernel):
        return {tilings(kernel, product, GPUS[90])[0][0] for product in products()}

    for kernel, fields in ("mma", (0, 1, 2, 4)), ("wgmma", (0, 1, 2)):
        covered, used = ({tuple(t[i] for i in fields) for t in found(kernel)} for found in (forced, chosen))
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
def test_dispatch(capability, m, k, expected):
    assert plan_product(Product(m, 4096, k, BF16, BF16), GPUS[capability]).implementation == expected


def test_the_highest_precision_keeps_float32_off_the_tensor_cores():
    plans = [plan_product(Product(m, 512, 512, F32, F32, precision="highest"), GPUS[90]) for m in (2, 200)]
    assert [plan.implementation for plan in plans] == ["gemv", "dequantize"]
    assert "highest" in plans[0].reason


@pytest.mark.skipif(not _sm120.runs_on(120), reason="the module was built without the SM120 path")
@pytest.mark.parametrize(
    ("m", "n", "k", "cause"),
    [(512, 512, 512, None), (4, 512, 512, "M is below"), (512, 33, 512, "N = 33"), (512, 512, 48, "K = 48")],
)
def test_sm120_says_why_it_falls_back(m, n, k, cause):
    plan = plan_product(Product(m, n, k, BF16, BF16, quantized_x=True), GPUS[120])
    assert (plan.implementation == "sm120") == (cause is None)
    assert cause is None or cause in plan.reason


def test_sizes_past_32_bit_counters_go_to_another_implementation():
    product = Product(2**30, 64, 64, BF16, BF16)
    assert plan_product(product, GPUS[90]).implementation == "dequantize"
    assert "32-bit" in _dispatch.shape_obstacle("mma", product)
    assert "groups" in _dispatch.shape_obstacle("mma", Product(8, 64, 64, BF16, BF16, groups=1025))
