"""A rewritten model compiles to the work of the same model with `matmul` written by hand."""

import collections
import dataclasses
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

# Last on the path, so that the checkout does not hide an installed package and its kernels.
sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import einsums, timing

SIZES = einsums.Sizes(layers=2, width=64, heads=4, kv_heads=2, head_dim=16, hidden=96)


def operations(lowered):
    """How often each operation occurs with each result type. Calls and reshapes cost nothing."""
    found = re.findall(r"= \"?stablehlo\.(\w+).*(tensor<[^>]*>)\)?$", lowered.as_text(), re.MULTILINE)
    return collections.Counter(pair for pair in found if pair[0] != "reshape")


@pytest.mark.parametrize(("form", "layers"), [("unrolled", 1), ("scan", 2)])
def test_seven_einsums_lower_to_the_operations_of_four_fused_matmuls(form, layers):
    sizes = dataclasses.replace(SIZES, layers=layers)
    programs = [einsums.program(peer, form, sizes) for peer in ("accept_packed", "fused by hand")]
    rewritten, by_hand = (jax.jit(fn).lower(*args) for fn, *args in programs)
    assert operations(rewritten) == operations(by_hand) != {}
    results = [
        lowered.compile()(*args) for lowered, (_, *args) in zip((rewritten, by_hand), programs, strict=True)
    ]
    assert np.isfinite(np.float32(results[0])).all() and np.array_equal(*results)


def test_the_benchmark_runs(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    rows = list(timing.measure(einsums.einsums(SIZES, heads=(2, 16, 32))))
    assert len(rows) == 8 and not any("failed" in row for row in rows)
