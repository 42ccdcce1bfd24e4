"""The router's kernel against float64."""

import jax
import numpy as np
import pytest
from offsets import run_at_offsets
from oracle import BF16, F16, TOLERANCE, error, f64, normal, same_bits

from jax_nvfp4 import RMSNorm
from jax_nvfp4.models._router import router_logits

pytestmark = pytest.mark.gpu


def logits_of(x, scale, weight):
    return router_logits(x, RMSNorm(scale, epsilon=0.25, offset=1.0), weight, multiplier=0.5)


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "dtype"),
    [(1, 2048, 128, BF16), (5, 72, 3, F16), (7, 8200, 61, BF16)],
    ids=str,
)
def test_norm_and_logits(tokens, k, experts, dtype):
    x, scale, weight = normal(tokens, k, dtype=dtype), normal(k, dtype=dtype), normal(experts, k, dtype=dtype)
    program = jax.jit(logits_of).lower(x, scale, weight)
    assert "nvfp4_router" in program.as_text()
    normalized, logits = program.compile()(x, scale, weight)
    rms = np.sqrt(np.square(f64(x)).mean(1, keepdims=True) + 0.25)
    assert error(normalized, f64(x) / rms * (f64(scale) / 2 + 1)) <= TOLERANCE[dtype]
    assert error(logits, f64(normalized) @ f64(weight).T) < 1e-5


def test_any_offset():
    arrays = normal(4, 128, dtype=BF16), normal(128, dtype=BF16), normal(16, 128, dtype=BF16)
    aligned, *others = run_at_offsets(
        logits_of, arrays, lambda count: [(i,) * count for i in (0, 1, 4)]
    ).values()
    assert all(jax.tree.all(jax.tree.map(same_bits, other, aligned)) for other in others)
