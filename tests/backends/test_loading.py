"""Kernels are loaded before a program runs, and so before any of its collectives."""

import subprocess
import sys

import pytest

from jax_nvfp4._backends.common import extension

pytestmark = pytest.mark.skipif(extension.native is None, reason="needs the compiled module")

NEVER_LAUNCHED = """
import jax, numpy as np, jax_nvfp4 as nvfp4
from jax_nvfp4._backends.common.extension import native

w = nvfp4.NVFP4Array.from_packed(np.zeros((8, 32), np.uint8), np.zeros((8, 4), np.uint8), 1.0).T
run = jax.jit(lambda x, taken: jax.lax.cond(taken, lambda: x @ w, lambda: x[:, :8]))
program = run.lower(np.ones((1, 64), np.float32), False).compile()
counts = [native.loaded_sources()]
for _ in range(2):
    assert (program(np.ones((1, 64), np.float32), False) == 1).all()
    counts.append(native.loaded_sources())
print(*counts)
"""


def test_every_handler_takes_part_in_the_initialize_stage():
    assert {frozenset(stages) for stages in extension.native.handlers().values()} == {
        frozenset({"initialize", "execute"})
    }


@pytest.mark.gpu
def test_a_kernel_is_loaded_once_although_its_branch_is_never_taken():
    before, first, second = map(int, subprocess.check_output([sys.executable, "-c", NEVER_LAUNCHED]).split())
    assert before == 0 < first == second
