"""A dense head's product for the one row of a generation step on a CPU.

For every call XLA repacks or converts the whole matrix there, which takes longer than the product.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._primitive import sharding
from jax_nvfp4._primitive.define import define
from jax_nvfp4._primitive.operation import Operands, Operation, Results, Shape


def suits(x: jax.Array) -> bool:
    """Says whether `head_product` is the quicker way for `x [B, hidden]`."""
    return jax.default_backend() == "cpu" and extension.cpu is not None and len(x) == 1


def head_product(x: jax.Array, w: jax.Array, *, is_table: bool) -> jax.Array:
    """Multiplies by `w [hidden, vocabulary]`, or by an embedding table's transpose. It has no gradient."""
    return sharding.apply(HeadProduct(is_table, x.dtype), {"w": w.astype(x.dtype), "x": x})[0]


@define("nvfp4_head_product")
@dataclasses.dataclass(frozen=True)
class HeadProduct(Operation):
    is_table: bool
    dtype: np.dtype
    rows = ("x",)

    def axes(self) -> tuple[Mapping[str, str], tuple[str, ...]]:
        return {"w": "vd" if self.is_table else "dv", "x": "d"}, ("v",)

    def result_types(self, operands: Operands) -> Sequence[tuple[Shape, Any]]:
        return [((self._vocabulary(operands),), self.dtype)]

    def max_shards(self, operands: Operands) -> Mapping[str, int]:
        return {"v": self._vocabulary(operands)}

    def compute(self, gpu: Gpu | None, operands: Operands) -> Results:
        x, w = operands["x"], operands["w"]
        if gpu is not None or len(x) != 1:
            return [jnp.dot(x, w.T if self.is_table else w)]
        result = jax.ShapeDtypeStruct((1, self._vocabulary(operands)), self.dtype)
        return [extension.custom_call("cpu_dense", result, (x, w), k_is_last=self.is_table)]

    def _vocabulary(self, operands: Operands) -> int:
        return operands["w"].shape[0 if self.is_table else 1]
