"""Which implementation a call gets, without making the call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu, Plan
from jax_nvfp4._format.array import NVFP4Array, block_count
from jax_nvfp4._ops import matmul, ragged_dot
from jax_nvfp4._primitive import devices


def explain(
    x: Any,
    w: NVFP4Array | tuple[int, ...],
    bias: Any = None,
    *,
    quantize_x: bool = False,
    input_scale: Any = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> Plan:
    """The `implementation` that `matmul` would use on this device and the `reason`, or the call's error.

    `x` and `w` may be arrays, abstract arrays or shapes. A shape stands for bfloat16. If `w` is
    `[G, K, N]`, the answer is for `ragged_dot`. Under a mesh, pass one device's shapes.
    """
    gpu = _gpu_of(x, w)
    x = jax.ShapeDtypeStruct(x, jnp.bfloat16) if isinstance(x, tuple | list) else x
    w = w if isinstance(w, NVFP4Array) else _abstract_weight(tuple(getattr(w, "shape", w)))
    problems = []

    def describe(x: Any, w: NVFP4Array, bias: Any) -> None:
        operation: ragged_dot.RaggedDot | matmul.Matmul
        if w.ndim == 3 and not quantize_x and bias is None and input_scale is None:
            operation, operands = ragged_dot.prepare(x, w, preferred_element_type, implementation)
        else:
            options = quantize_x, input_scale, preferred_element_type, implementation
            operation, operands = matmul.prepare(x, w, {"bias": bias}, *options)
        problems.append(operation.problem(operands["x"], w))

    jax.eval_shape(describe, x, w, bias)
    return table.plan(problems[0], gpu, implementation)


def _gpu_of(*arguments: Any) -> Gpu | None:
    """That of the first argument that is committed to a device, or else the default one."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return devices.describe(next(iter(leaf.devices())))
    return devices.default_gpu()


def _abstract_weight(shape: tuple[int, ...]) -> NVFP4Array:
    if len(shape) < 2 or shape[-2] % 2:
        raise ValueError(f"w must have shape [K, N] or [G, K, N] with an even K, got {shape}.")
    *stack, k, n = shape
    leaves: Any = (
        jax.ShapeDtypeStruct((*stack, n, k // 2), np.uint8),
        jax.ShapeDtypeStruct((*stack, n, block_count(k)), np.uint8),
        jax.ShapeDtypeStruct((*stack, n), np.uint32),
    )
    return NVFP4Array(*leaves, axis=-2)
