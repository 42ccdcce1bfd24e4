"""The truncation of sampling, against a sort."""

import jax
import numpy as np
import pytest
from offsets import run_at_offsets

from jax_nvfp4.models._likeliest import UNLIMITED, likeliest


def problem(rows, tokens):
    """Every other row has many ties. Budgets end at the first token, at the last, past it, or anywhere."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(rows, tokens)).astype(np.float32) * 3
    logits[::2] = np.ceil(logits[::2]) + 0.5
    logits[:, 1] = -np.inf
    amounts = rng.integers(0, 4, logits.shape, np.uint32) * np.uint32(1000)
    budgets = rng.integers(1, amounts.sum(-1)).astype(np.uint32)
    budgets[:4] = 1, amounts[1].sum(), UNLIMITED, 5000
    return logits, amounts, budgets


def by_sorting(logits, amounts, budgets):
    order, kept = np.argsort(-logits, kind="stable"), np.empty(logits.shape, bool)
    in_order = np.take_along_axis(amounts, order, 1)
    np.put_along_axis(kept, order, in_order.cumsum(-1) - in_order < budgets[:, None], 1)
    return kept


@pytest.mark.parametrize("shape", [(9, 300), pytest.param((40, 151_937), marks=pytest.mark.gpu)], ids=str)
def test_it_keeps_what_a_sort_would(shape):
    arrays = problem(*shape)
    np.testing.assert_array_equal(jax.jit(likeliest)(*arrays), by_sorting(*arrays))


@pytest.mark.gpu
def test_any_offset():
    arrays = problem(64, 256)
    for kept in run_at_offsets(
        lambda *x: likeliest(*x).astype(np.uint8), arrays, lambda count: [(1,) * count]
    ).values():
        np.testing.assert_array_equal(kept, by_sorting(*arrays))
