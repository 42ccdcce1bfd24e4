"""A round trip through NVFP4, for quantization-aware training."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_nvfp4._format import validation
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.quantize import quantize


def fake_quantize(a: ArrayLike, **options: Any) -> jax.Array:
    """`dequantize(quantize(a, **options))` with the identity's gradient, for quantization-aware training."""
    a = validation.float_array("a", a)
    return _straight_through(a, dequantize(quantize(a, **options)))


@jax.custom_jvp
def _straight_through(a: jax.Array, rounded: jax.Array) -> jax.Array:
    sharding = jax.typeof(a).sharding
    return jax.sharding.reshard(rounded, sharding) if sharding.mesh.explicit_axes else rounded


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))
