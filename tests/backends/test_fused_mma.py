"""The fused forms inside the mma kernel, under every tiling."""

import fused_forms
import jax
import pytest
from forcing import require
from fused_forms import DENSE, RAGGED, allowed, arguments, worst_error
from offsets import run_at_offsets
from oracle import BF16, F16, F32, same_bits
from tilings import check_fused, with_few_clusters

import jax_nvfp4 as nvfp4

pytestmark = pytest.mark.gpu


def all_and_with_few_clusters(kernel, tilings):
    return tilings + with_few_clusters(kernel, tilings, clusters=3)


def check_every_tiling(call, choose=all_and_with_few_clusters):
    check_fused("mma", call, choose)


@pytest.mark.parametrize("forms", DENSE)
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (1, 4384, 203, BF16),
        (13, 2336, 333, BF16),
        (37, 800, 136, BF16),
        (2, 2336, 99, F16),
        (19, 1056, 99, F32),
    ],
    ids=str,
)
def test_dense(forms, m, k, n, dtype):
    check_every_tiling(arguments(forms, m, k, n, dtype))


@pytest.mark.parametrize("forms", RAGGED)
@pytest.mark.parametrize(
    ("m", "groups", "k", "n", "dtype"),
    [(8, 70, 800, 203, BF16), (50, 3, 544, 99, BF16), (30, 4, 544, 99, F16), (12, 4, 288, 72, F32)],
    ids=str,
)
def test_ragged(forms, m, groups, k, n, dtype):
    check_every_tiling(arguments(forms, m, k, n, dtype, groups))


def single_rows(kernel, tilings):
    chosen = [tiling for tiling in tilings if tiling["terms"]]
    assert chosen
    return chosen + [
        t | {"clusters": 3, "pass_tiles": 32} for t in chosen if t["warps"] == 16 and t["terms"] == 1
    ]


@pytest.mark.parametrize("forms", DENSE)
@pytest.mark.parametrize(("k", "n"), [(4384, 208), (96, 432)])
def test_a_block_for_one_dense_row(forms, k, n):
    check_every_tiling(arguments(forms, 1, k, n, BF16), single_rows)


@pytest.mark.parametrize(
    "forms", [forms for forms in RAGGED if not {"gather", "combine"} <= {*forms.split()}]
)
@pytest.mark.parametrize(("m", "groups", "k", "n"), [(8, 300, 800, 208), (21, 3, 2336, 48)])
def test_a_block_for_each_ragged_row(forms, m, groups, k, n):
    check_every_tiling(
        arguments(forms, m, k, n, BF16 if m == 8 or "norm" in forms else F16, groups), single_rows
    )


@pytest.mark.parametrize(
    ("dtype", "gain_dtype"), [(BF16, F32), (BF16, F16), (F16, BF16), (F32, BF16)], ids=str
)
@pytest.mark.parametrize("m", [1, 5])
def test_a_gain_and_a_residual_of_another_dtype(m, dtype, gain_dtype):
    call = arguments("norm residual", m, 800, 80, gain_dtype)
    check_every_tiling(call | {"x": call["x"].astype(dtype)})


def test_every_form_is_fused():
    require("mma")
    for call, forms in [
        (arguments("three norm offset", 4, 64, 32), {"weights", "norm", "norm_offset"}),
        (arguments(RAGGED[6], 8, 64, 32, groups=3), {"gather", "gated", "combine", "residual"}),
    ]:
        call.pop("group_sizes", None)
        assert nvfp4.explain(**call, implementation="mma").fused == forms


@pytest.mark.parametrize(
    ("forms", "m", "groups"),
    [
        ("pair silu norm residual", 4, 0),
        ("pair silu norm residual", 1, 0),
        ("gather pair gelu norm", 64, 64),
        ("combine residual", 126, 64),
    ],
)
def test_unaligned_operands_give_the_same_bits(forms, m, groups):
    require("mma")
    call = arguments(forms, m, 256, 128, BF16, groups)
    function, arrays = fused_forms.function_of(call | {"implementation": "mma"})
    found = run_at_offsets(function, (arrays,), lambda count: [(0,) * count, (1,) * count])
    aligned, unaligned = found.values()
    assert worst_error(aligned, call) < allowed(call)
    assert all(jax.tree.map(same_bits, aligned, unaligned))
