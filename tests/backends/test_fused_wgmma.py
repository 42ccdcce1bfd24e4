"""The fused forms inside the wgmma kernel, under every tile and each kind of reduction."""

import fused_forms
import jax
import numpy as np
import pytest
from forcing import require
from fused_forms import RAGGED, allowed, arguments, worst_error
from offsets import run_at_offsets
from oracle import BF16, F16, F32
from tilings import check_fused, with_every_tail, with_few_clusters

import jax_nvfp4 as nvfp4

pytestmark = pytest.mark.gpu


def tiles_and_some_tails(kernel, tilings):
    has_tails = any(tiling["tail_own"] or tiling["tail_shared"] for tiling in tilings)
    tails = with_every_tail(tilings, clusters=17) if has_tails else []
    return with_few_clusters(kernel, tilings, clusters=3) + (tilings + tails)[::7]


def check_tilings(call):
    check_fused("wgmma", call, tiles_and_some_tails)


@pytest.mark.parametrize(
    ("forms", "m", "k", "n", "dtype"),
    [
        ("residual bias", 270, 2304, 140, BF16),
        ("joined silu bias", 270, 2112, 140, BF16),
        ("three bias", 70, 2112, 332, BF16),
        ("pair gelu_tanh", 70, 2304, 300, F16),
        ("residual", 37, 2304, 200, F16),
        ("pair gelu residual", 37, 2112, 203, BF16),
        ("joined silu bias", 29, 2304, 136, F32),
    ],
    ids=str,
)
def test_dense(forms, m, k, n, dtype):
    check_tilings(arguments(forms, m, k, n, dtype))


@pytest.mark.parametrize(
    ("forms", "m", "groups", "k", "n", "dtype"),
    [
        ("gather joined silu", 400, 5, 512, 204, BF16),
        ("gather pair gelu_tanh", 90, 70, 576, 99, F16),
        ("gather joined gelu combine residual", 60, 4, 320, 72, F32),
        ("pair", 400, 5, 576, 204, BF16),
        ("combine", 400, 5, 512, 204, BF16),
        ("residual", 400, 5, 320, 204, F16),
    ],
    ids=str,
)
def test_ragged(forms, m, groups, k, n, dtype):
    check_tilings(arguments(forms, m, k, n, dtype, groups))


def test_a_residual_of_another_dtype():
    call = arguments("residual", 50, 2304, 72, F32)
    check_tilings(call | {"x": call["x"].astype(BF16)})


def test_every_form_but_the_norm_is_fused():
    require("wgmma")
    for call, forms in [
        (arguments("three norm", 100, 64, 32), {"weights"}),
        (arguments(RAGGED[6], 8, 64, 32, groups=3), {"gather", "gated", "combine", "residual"}),
    ]:
        call.pop("group_sizes", None)
        assert nvfp4.explain(**call, implementation="wgmma").fused == forms


@pytest.mark.parametrize("forms", ["pair silu residual", "gather pair gelu"])
def test_unaligned_operands(forms):
    require("wgmma")
    ragged = "gather" in forms
    call = arguments(forms, 64 if ragged else 4, 256, 64, BF16, 64 * ragged)
    function, arrays = fused_forms.function_of(call | {"implementation": "wgmma"})
    found = run_at_offsets(function, (arrays,), lambda count: [(0,) * count, (1,) * count, (4,) * count])
    for offsets, results in found.items():
        assert worst_error(results, call) < allowed(call), offsets


def test_an_unaligned_slice_of_many_rows_is_copied_for_wgmma():
    """The two kernels sum in different orders, so the same bits show that mma did not stand in."""
    require("wgmma")
    call = arguments("", 256, 1024, 256, BF16)
    x, w = call["x"], call["w"]

    @jax.jit
    def product(flat, w):
        rows = flat[flat.size - x.size :].reshape(x.shape)
        return nvfp4.matmul(rows, w, implementation="wgmma", preferred_element_type=F32)

    np.testing.assert_array_equal(product(np.append(x[0, :1], x), w), product(x.ravel(), w))
