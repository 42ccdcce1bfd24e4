"""Runs a test once for each implementation, forced.

What each must take is stated here, as the manual has it, and never asked of the table under test. So a kernel
that refuses a shape that it should take fails the test.
"""

import dataclasses
from collections.abc import Container

import jax
import oracle
import pytest

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends import sm120
from jax_nvfp4._backends.common import extension


@dataclasses.dataclass(frozen=True)
class Contract:
    capabilities: Container[int] | None  # None where it needs no GPU.
    k_step: int = 2
    n_step: int = 1
    quantize_x: tuple = (False, True)


CONTRACTS = {
    "xla": Contract(None),
    "cpu": Contract(None),
    "gemv": Contract(range(75, 1000)),
    "mma": Contract(range(80, 1000), k_step=32),
    "wgmma": Contract([90], k_step=64),
    "wgmma_fp8": Contract([90], k_step=64, quantize_x=("fp8",)),
    "dequantize": Contract(range(75, 1000)),
    "sm120": Contract([90] if sm120.is_emulated() else [120, 121], k_step=32, n_step=8, quantize_x=(True,)),
    "scaled_matmul": Contract(range(90, 1000), k_step=64, quantize_x=(True,)),
}


def must_run_here(implementation):
    """Whether the default device has the instructions for it, and the module was built for those."""
    capabilities = CONTRACTS[implementation].capabilities
    if implementation == "cpu":
        return jax.default_backend() == "cpu" and not isinstance(
            extension.cpu_load_error, ModuleNotFoundError
        )
    if capabilities is None:
        return True
    if jax.default_backend() != "gpu":
        return False
    capability = round(10 * float(jax.devices()[0].compute_capability.rstrip("af")))
    return capability in capabilities and any(built in capabilities for built in extension.architectures())


def require(implementation):
    if not must_run_here(implementation):
        pytest.skip(f"this device or this build is not for {implementation}")


@dataclasses.dataclass(frozen=True)
class Forced:
    """`matmul` on one implementation, and what it should give."""

    implementation: str | None
    quantize_x: bool = False

    def __str__(self):
        return f"{self.implementation}{'-4-bit-x' * self.quantize_x}"

    def must_take(self, shapes):
        """Those of the (M, K, N) that its contract covers."""
        contract = CONTRACTS[self.implementation]
        return [(m, k, n) for m, k, n in shapes if k % contract.k_step == n % contract.n_step == 0]

    def __call__(self, x, w, bias=None, input_scale=None, **options):
        if self.implementation:
            require(self.implementation)
        scale = input_scale if self.quantize_x else None
        return nvfp4.matmul(x, w, bias, input_scale=scale, **dataclasses.asdict(self), **options)

    def expected(self, x, w, bias=None, input_scale=None):
        x = oracle.quantized_rows(x, input_scale) if self.quantize_x else oracle.f64(x)
        return x @ oracle.dense(w) + (0 if bias is None else oracle.f64(bias))


def params(names):
    """All but the specification and the CPU's kernel need a GPU."""
    return [
        pytest.param(name, marks=() if str(name).startswith(("xla", "cpu")) else pytest.mark.gpu)
        for name in names
    ]


# "wgmma_fp8" has a specification and tests of its own.
FOUR_BIT = [name for name, contract in CONTRACTS.items() if True in contract.quantize_x]
MATMULS = [Forced(name, CONTRACTS[name].quantize_x[0]) for name in FOUR_BIT]
RAGGED_DOTS = ["xla", "cpu", "mma", "wgmma", "dequantize"]

each_matmul = pytest.mark.parametrize("matmul", params(MATMULS), ids=str)
each_4_bit_matmul = pytest.mark.parametrize(
    "matmul", params(Forced(name, quantize_x=True) for name in FOUR_BIT), ids=str
)
each_ragged_dot = pytest.mark.parametrize("implementation", params(RAGGED_DOTS))
each_quantizer = pytest.mark.parametrize("implementation", params(["xla", "cuda"]))
each_dtype = pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
