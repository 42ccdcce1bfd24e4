"""One weight under calibration: its dense matrices, and those that have been quantized so far."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._swap.calibration.gptq import Statistics, gptq
from jax_nvfp4._swap.calibration.pausing import PausedProduct
from jax_nvfp4._swap.conversion import on_mesh_of, relative_error
from jax_nvfp4._swap.layout import Layout


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A calibrated weight, or one of its matrices. `fitted` counts those that had the data for GPTQ."""

    weight: NVFP4Array
    largest_input: np.ndarray
    error: float
    rows: int
    fitted: int

    def report_fields(self, fallback: str) -> dict[str, Any]:
        """Returns the method, error and note of its line in a report."""
        count, note = self.largest_input.size, ""
        if self.fitted < count:
            note = f"too little calibration data ({self.rows} rows for {self.weight.shape[-1]} inputs)"
            note += (
                f", so {fallback} for {count - self.fitted} of its {count} matrices" if self.fitted else ""
            )
        return {"method": "gptq" if self.fitted else fallback, "error": self.error, "note": note}


class Layer:
    """A dense weight under calibration. Its `[N, K]` matrices are numbered in row-major order.

    Args:
        largest: The magnitude that sets each matrix's second-level scale.
        grouped: Whether a call uses all the matrices along the last leading axis, as experts.
    """

    def __init__(
        self, path: str, dense: Any, layout: Layout, largest: np.ndarray, method: str, grouped: bool
    ):
        self.path, self.dense, self.layout, self.largest, self.method = path, dense, layout, largest, method
        self.per_call = largest.shape[-1] if grouped else 1
        self.multiply_eagerly: Callable[[PausedProduct], jax.Array] | None = None
        self.done: dict[int, Outcome] = {}

    def matrices(self, index: int, count: int) -> jax.Array:
        """Returns `count` dense matrices from `index` on. They lie in one layer of a stack."""
        stack = self.dense.shape[: self.dense.ndim - self.layout.ndim]
        if count > 1 and not self.layout.batch:  # The layout counts the experts as the stack's last axis.
            stack = stack[:-1]
        position, first = divmod(index, self.largest.size // math.prod(stack))
        dense = replicated(
            self.dense[tuple(map(int, np.unravel_index(position, stack)))] if stack else self.dense
        )
        return _matrices(dense, first, self.layout, count)

    def quantize(self, index: int, statistics: Statistics | None) -> None:
        """Quantizes one matrix by GPTQ, or by `method` where fewer rows than inputs leave H singular."""
        matrix, rows, largest = self.matrices(index, 1)[0], 0, np.float32(0)
        if statistics is not None:
            rows, largest = int(statistics.rows), np.float32(statistics.largest)
            if not jnp.isfinite(largest + jnp.trace(statistics.hessian)):
                raise ValueError(f"Calibration gave {self.path} NaN or infinite inputs. Nothing was swapped.")
        scale = specification.second_level_scale(self.largest.flat[index], self.method)
        fitted = statistics is not None and rows >= self.layout.k and jnp.trace(statistics.hessian) > 0
        weight = (
            on_mesh_of(matrix, gptq, PartitionSpec())(matrix, statistics, scale)
            if fitted
            else quantize(matrix, axis=-1, method=self.method, scale=scale)
        )
        self.done[index] = Outcome(
            weight, np.asarray(largest), float(_error(matrix, weight)), rows, int(fitted)
        )

    def outcome(self) -> Outcome | None:
        """Returns the whole weight, or `None` if no batch reached it."""
        if not self.done:
            return None
        for index in set(range(self.largest.size)) - set(self.done):
            self.quantize(index, None)
        parts, shape = [self.done.pop(index) for index in range(self.largest.size)], self.largest.shape
        weight = jax.tree.map(
            lambda *a: jnp.stack(a).reshape(*shape, *a[0].shape), *(p.weight for p in parts)
        )
        largest = np.reshape([part.largest_input for part in parts], shape)
        return Outcome(
            weight,
            np.where(largest > 0, largest, largest.max()),  # An expert with no tokens takes its peers' range.
            math.sqrt(np.mean([part.error**2 for part in parts])),
            min(part.rows for part in parts),
            sum(part.fitted for part in parts),
        )


def replicated(array: Any) -> jax.Array:
    """Gathers an array. GPTQ is sequential, so every device of a mesh does the same work."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return array
    return jax.device_put(array, sharding.update(spec=PartitionSpec()))


@jax.jit(static_argnums=(2, 3))
def _matrices(dense: jax.Array, first: int, layout: Layout, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(layout.fold(dense).reshape(-1, layout.n, layout.k), first, count)


_error = jax.jit(relative_error)
