"""Products with FP8 weights, against float64."""

import jax
import numpy as np
import oracle
import pytest
from described_gpus import compile_for_gpu, kernels_in, needs_compiler
from fp8_weights import E4M3, random_fp8
from offsets import run_at_offsets
from oracle import BF16, F16, F32, TOLERANCE, error, f64, normal

from jax_nvfp4._backends.common.extension import custom_call
from jax_nvfp4._ops.w8a16 import FP8Array, w8a16_matmul, w8a16_ragged_dot

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("m", "k", "tile_k", "dtype"),
    [
        (1, 2704, 0, BF16),
        (7, 144, 128, F16),
        (13, 2704, 128, BF16),
        (29, 1040, 0, F16),
        (200, 256, 0, BF16),
        (3, 90, 32, F32),
    ],
)
def test_a_product_with_a_residual(device, m, k, tile_k, dtype):
    (w, dense), x, residual = (
        random_fp8(70, k, tile_k=tile_k),
        normal(m, k, dtype=dtype),
        normal(m, 70, dtype=dtype),
    )
    with jax.default_device(device):
        y = w8a16_matmul(x, w, residual)
    assert y.dtype == dtype and error(y, f64(x) @ dense + f64(residual)) < 1.5 * TOLERANCE[dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_value_is_exact(device, dtype):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    values[7::8, 15] = 0
    with jax.default_device(device):
        y = w8a16_matmul(np.eye(16, dtype=dtype), FP8Array(values, np.ones((16, 1), F32).view(np.uint32), 0))
    np.testing.assert_array_equal(f64(y).T, f64(values.view(E4M3)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "tile_k"), [(6, 0), (90, 128)])
def test_experts(device, m, tile_k):
    (w, dense), x = random_fp8(5, 40, 272, tile_k=tile_k), normal(m, 272, dtype=BF16)
    with jax.default_device(device):
        for sizes in ([1, 0, m // 2, 0, 1], [-5, 2, 2**31 - 1, 7, 0]):
            y = w8a16_ragged_dot(x, w, np.int32(sizes))
            assert error(y, oracle.ragged_dot(x, dense, sizes)) < 1.5 * TOLERANCE[BF16]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grouped", "tile_k", "dtype"), [(False, 0, BF16), (False, 128, F16), (True, 0, F16)]
)
def test_every_tiling_on_hopper(grouped, tile_k, dtype):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs SM90")
    (w, dense), x = random_fp8(3, 268, 1424, tile_k=tile_k), normal(300, 1424, dtype=dtype)
    sizes, residual = np.int32([270, 0, 19]), normal(300, 268, dtype=dtype)
    w, optional = (w, {"group_sizes": sizes}) if grouped else (w[0], {"residual": residual})
    right = oracle.ragged_dot(x, dense, sizes) if grouped else f64(x) @ dense[0] + f64(residual)
    tilings = [
        {"tile_m": m, "split_k": s} for m in (16, 32, 64, 128, 256)[: 4 if tile_k else 5] for s in (1, 8)
    ]

    def products(*operands):
        return [custom_call("w8a16_wgmma", residual, operands, optional, tiling) for tiling in tilings]

    for tiling, y in zip(tilings, jax.jit(products)(x, w.values, w.scale_bits), strict=True):
        assert error(y, right) < TOLERANCE[dtype], tiling


@pytest.mark.gpu
def test_operands_at_odd_addresses():
    (w, dense), x, residual = random_fp8(64, 3072), normal(10, 3072, dtype=BF16), normal(10, 64, dtype=BF16)
    [y] = run_at_offsets(w8a16_matmul, (x, w, residual), lambda count: [(1,) * count]).values()
    assert error(y, f64(x) @ dense + f64(residual)) < TOLERANCE[BF16]


def test_gradients_reach_x_and_the_residual():
    (w, dense), x, cotangent = random_fp8(2, 24, 48, tile_k=32), normal(5, 48), normal(5, 24)
    of_x, of_residual = jax.vjp(lambda x, r: w8a16_matmul(x, w[0], r), x, cotangent)[1](cotangent)
    assert error(of_x, cotangent @ dense[0].T) < 1e-3 and error(of_residual, cotangent) == 0
    [of_x] = jax.vjp(lambda x: w8a16_ragged_dot(x, w, np.int32([3, 1])), x)[1](cotangent)
    assert error(of_x, oracle.ragged_dot(cotangent, dense.swapaxes(1, 2), [3, 1])) < 1e-3


@pytest.mark.parametrize("tile_k", [0, 32])
@pytest.mark.parametrize("spec", [("x", None), (None, "x")])
def test_a_sharded_weight_is_not_gathered(spec, tile_k):
    (w, dense), x, residual = random_fp8(24, 64, tile_k=tile_k), normal(2, 3, 64), normal(2, 3, 24)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "x")
    specs = FP8Array(jax.P(*spec), jax.P(*spec[: 2 if tile_k else 1]), tile_k)
    w = jax.device_put(w, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))
    program = jax.jit(w8a16_matmul).lower(x, w, residual).compile()
    assert "all-gather" not in program.as_text()
    assert error(program(x, w, residual), f64(x) @ dense + residual) < 1e-6


@needs_compiler
@pytest.mark.parametrize(("length", "kernel"), [(1, "w8a16"), (300, "w8a16_wgmma")])
def test_the_weight_reaches_a_kernel_in_8_bits(length, kernel):
    program = compile_for_gpu(w8a16_matmul, normal(2, length, 256, dtype=BF16), random_fp8(64, 256)[0])
    assert kernels_in(program) == [kernel]
