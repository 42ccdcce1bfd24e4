"""`implementation="xla"`: the specification, in plain JAX, on any device."""

import jax
import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.expanded import ExpandingBackend
from jax_nvfp4._backends.common.gradient import ExpandingGradient
from jax_nvfp4._backends.common.interface import Codec, Gpu, Plan, Problem
from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array


class XlaCodec(Codec):
    name = "xla"
    priority = 100
    handler = None

    def quantize(
        self, a: jax.Array, scale: jax.Array, axis: int, method: str
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        return specification.quantize(a.swapaxes(axis, -1), scale, method)

    def dequantize(self, w: NVFP4Array, dtype: np.dtype, *, scaled: bool = True) -> jax.Array:
        rows = specification.dequantize(w.codes, w.block_scales, w.scale_bits if scaled else None, dtype)
        return rows.swapaxes(w.axis, -1)


CODEC = XlaCodec()


class XlaBackend(ExpandingBackend):
    name = "xla"
    priority = 100
    handler = None
    codec = CODEC

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return Plan(self.name, (gpu.trouble if gpu else extension.cpu_obstacle()) or "no kernel fits")


class XlaGradient(ExpandingGradient):
    name = "xla"
    priority = 100
    handler = None
    codec = CODEC

    def plan(self, problem: Problem, gpu: Gpu | None) -> Plan:
        return BACKEND.plan(problem, gpu)


BACKEND = XlaBackend()
GRADIENT = XlaGradient()
