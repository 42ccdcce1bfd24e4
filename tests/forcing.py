"""Runs a test once for each implementation, forced."""

import dataclasses

import jax
import oracle
import pytest

import jax_nvfp4 as nvfp4
from jax_nvfp4 import _kernels


@dataclasses.dataclass(frozen=True)
class Forced:
    """`matmul` on one implementation, and what it should give."""

    implementation: str | None
    quantize_x: bool = False

    def __str__(self):
        return f"{self.implementation}{'-4-bit-x' * self.quantize_x}"

    def obstacle(self, m, k, n, dtype):
        """Why the dispatcher refuses such a call, or None."""
        try:
            nvfp4.explain(jax.ShapeDtypeStruct((m, k), dtype), (k, n), **dataclasses.asdict(self))
        except ValueError as refusal:
            return str(refusal)
        return None

    def runnable(self, shapes, dtype):
        """Those of the (M, K, N) that it takes. Skips the test if that is none."""
        obstacles = {shape: self.obstacle(*shape, dtype) for shape in shapes}
        if all(obstacles.values()):
            pytest.skip(obstacles[shapes[0]])
        return [shape for shape in shapes if not obstacles[shape]]

    def __call__(self, x, w, bias=None, input_scale=None, **options):
        scale = input_scale if self.quantize_x else None
        return nvfp4.matmul(x, w, bias, input_scale=scale, **dataclasses.asdict(self), **options)

    def expected(self, x, w, bias=None, input_scale=None):
        x = oracle.quantized_rows(x, input_scale) if self.quantize_x else oracle.f64(x)
        return x @ oracle.dense(w) + (0 if bias is None else oracle.f64(bias))


def leaves(w):
    """An NVFP4Array as the functions of `_kernels` take it."""
    return _kernels.Weight(w.codes, w.block_scales, w.scale_bits)


def params(names):
    """All but the specification need a GPU."""
    return [
        pytest.param(name, marks=() if str(name).startswith("xla") else pytest.mark.gpu) for name in names
    ]


KERNELS = ("xla", "gemv", "mma", "wgmma", "dequantize")
MATMULS = [*map(Forced, KERNELS), Forced("sm120", quantize_x=True)]

each_matmul = pytest.mark.parametrize("matmul", params(MATMULS), ids=str)
each_4_bit_matmul = pytest.mark.parametrize(
    "matmul", params(Forced(name, quantize_x=True) for name in (*KERNELS, "sm120")), ids=str
)
each_ragged_dot = pytest.mark.parametrize("implementation", params(["xla", "mma", "wgmma", "dequantize"]))
each_quantizer = pytest.mark.parametrize("implementation", params(["xla", "cuda"]))
each_dtype = pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
