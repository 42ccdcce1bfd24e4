"""Products that expand one matrix at a time to a dense one, and leave the multiplication to XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._backends.common.groups import for_each_group
from jax_nvfp4._backends.common.interface import Backend, Codec, Plan, Problem
from jax_nvfp4._format import fp8
from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.epilogue import Epilogue, apply_epilogue

_F32 = np.dtype(np.float32)


class ExpandingBackend(Backend):
    """One that expands the weight with its codec."""

    kinds = ("dense", "ragged")
    quantize_x = (False, True, "fp8")

    def rounds_scaled_weight(self, problem: Problem) -> bool:
        """Whether the row scales go into the dense weight, which rounds it, instead of into the result."""
        return False

    def matmul(
        self,
        plan: Plan,
        problem: Problem,
        x: jax.Array,
        w: NVFP4Array,
        epilogue: Epilogue,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        def one_matrix(rows: jax.Array, w: NVFP4Array, epilogue: Epilogue) -> jax.Array:
            return self._dense(
                dataclasses.replace(problem, m=rows.shape[0], x_dtype=rows.dtype), rows, w, epilogue
            )

        if group_sizes is None:
            return one_matrix(x, w, epilogue)
        return for_each_group(
            lambda rows, w: one_matrix(rows, w, {}), x, w, group_sizes, problem.n, problem.out_dtype
        )

    def _dense(self, problem: Problem, x: jax.Array, w: NVFP4Array, epilogue: Epilogue) -> jax.Array:
        x, w = _when_needed(x, w)
        scaled = self.rounds_scaled_weight(problem)
        dense = self.codec.dequantize(w.T, x.dtype, scaled=scaled)
        if problem.quantized_x == "fp8":
            dense = fp8.round_weight(dense)
        y = _dot(x, dense, 1, problem.precision, problem.out_dtype if scaled and not epilogue else _F32)
        return apply_epilogue(epilogue, y if scaled else y * w.to_packed()[2][None], problem.out_dtype)


def transposed_matmul(
    codec: Codec, y: jax.Array, w: NVFP4Array, dtype: np.dtype, precision: str | None
) -> jax.Array:
    """`y @ w.T` for `y` `[M, N]`. The row scales lie along the contraction, so they go into the weight."""
    y, w = _when_needed(y, w)
    if y.dtype != jnp.float16:
        dense = codec.dequantize(w.T, y.dtype)
        return _dot(y, dense, 0, precision, dtype if dtype == y.dtype else _F32).astype(dtype)

    # float16 holds the weight only once the largest scale's power of two is taken out.
    unit = lax.bitcast_convert_type(jnp.clip(w.scale_bits.max(initial=0) >> 23, 1, 253) << 23, jnp.float32)
    w = dataclasses.replace(w, scale_bits=lax.bitcast_convert_type(w.to_packed()[2] / unit, jnp.uint32))
    return (_dot(y, codec.dequantize(w.T, y.dtype), 0, None, _F32) * unit).astype(dtype)


def _when_needed(x: jax.Array, w: NVFP4Array) -> tuple[jax.Array, NVFP4Array]:
    """Makes expanding `w` wait for `x`. Otherwise XLA may expand every layer at once, or keep them."""
    return lax.optimization_barrier((x, w))


def _dot(x: jax.Array, w: jax.Array, w_axis: int, precision: str | None, dtype: np.dtype) -> jax.Array:
    dimensions = ((1,), (w_axis,)), ((), ())
    return lax.dot_general(x, w, dimensions, precision or "default", preferred_element_type=dtype)
