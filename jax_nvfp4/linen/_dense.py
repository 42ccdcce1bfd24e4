"""A `Dense` that is NVFP4 from the start."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.forms import QUANTIZE_X
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._swap.conversion import LEAVES, pack
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.modes import zero
from jax_nvfp4.linen._plan import COLLECTION, leaves_of, value_of


class Dense(nn.Module):
    """`nn.Dense` with its weight in NVFP4, in the `"nvfp4"` collection. The bias is in `params`.

    Attributes:
        method: How `init` quantizes the weight: "mse" or "absmax".
        quantize_x: As for `jax_nvfp4.matmul`.
    """

    features: int
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: Any = nn.linear.default_kernel_init
    bias_init: Any = nn.initializers.zeros_init()
    method: str = "mse"
    quantize_x: bool | str = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_option("quantize_x", self.quantize_x, QUANTIZE_X)
        if self.has_variable("params", "kernel"):
            raise ValueError(
                f"An NVFP4 Dense reads its weight from {COLLECTION!r}, but 'params' holds a kernel for it."
            )
        layout = Layout.of_dot_general((jnp.shape(inputs)[-1], self.features), 1)

        def initialize() -> dict[str, Any]:
            dense = self.kernel_init(self.make_rng("params"), layout.shape, self.param_dtype)
            return leaves_of(
                pack(".".join(self.path), value_of(dense), layout, self.method)[0], dense, layout
            )

        leaves = self.variable(COLLECTION, "kernel", initialize).value
        bias = (
            self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        )
        x, _, _ = nn.dtypes.promote_dtype(inputs, zero(self.param_dtype), bias, dtype=self.dtype)
        weight = NVFP4Array(*(leaves[leaf] for leaf in LEAVES), dtype=self.param_dtype)
        return matmul(x, weight.T, bias, quantize_x=self.quantize_x)
