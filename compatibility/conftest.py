"""Checks a library's model, and prints the share of its weights that was packed."""

import warnings

import jax
import numpy as np
import pytest

import jax_nvfp4 as nvfp4

_lines = []


def _randomized(params):
    """Replaces the zeros and the tiny values of a fresh model, which would hide a wrong product."""
    random = np.random.default_rng(0)

    def add_noise(leaf):
        is_float = jax.numpy.issubdtype(leaf.dtype, np.floating)
        return leaf + 0.1 * random.standard_normal(leaf.shape, np.float32) if is_float else leaf

    return jax.tree.map(add_noise, params)


def _error(got, expected):
    """The largest difference in any result, relative to that result's largest value."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
    return max(np.abs(np.float64(a) - np.float64(b)).max() / np.abs(np.float64(b)).max() for a, b in pairs)


@pytest.fixture
def check(request):
    def run(fn, params, *args, not_multiplied):
        """`not_multiplied` holds parts of the paths of the arrays that no product uses, such as norms."""
        packed, report = nvfp4.quantize_params(fn, _randomized(params), *args)
        dense = [line for line in report.skipped if not any(part in line.path for part in not_multiplied)]
        packed_bytes = sum(line.bytes_before for line in report.swapped)
        share = packed_bytes / (packed_bytes + sum(line.bytes_before for line in dense))
        with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
            warnings.filterwarnings("error", "The packed weight")
            got = jax.jit(nvfp4.accept_packed(fn))(packed, *args)
            error = _error(got, jax.jit(fn)(nvfp4.dequantize_params(packed), *args))
        left = "; ".join(sorted({line.note for line in dense}))
        _lines.append(f"{request.node.name:50} {share:7.1%} packed, error {error:.1e}  {left}")
        assert share >= 0.95, report
        assert error <= 1e-4

    return run


def pytest_terminal_summary(terminalreporter):
    for line in _lines:
        terminalreporter.write_line(line)
