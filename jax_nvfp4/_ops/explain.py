"""Which implementation a call gets, without making the call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._backends import table
from jax_nvfp4._backends.common.interface import Gpu, Plan
from jax_nvfp4._format.array import NVFP4Array, abstract_array
from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._ops import forms, matmul, ragged_dot
from jax_nvfp4._ops.adapted import separate
from jax_nvfp4._primitive import devices


def explain(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    norm: RMSNorm | None = None,
    gated: str | None = None,
    residual: Any = None,
    gather: Any = None,
    combine: Any = None,
    quantize_x: bool | str = False,
    input_scale: Any = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> Plan:
    """The `implementation` that `matmul` would use on this device and the `reason`, or the call's error.

    The plan's `fused` names the forms that the kernel computes. Arrays may be abstract, and `x` and each
    weight may be shapes, which stand for bfloat16. If `w` is `[G, K, N]`, the answer is for `ragged_dot`.
    Under a mesh, pass one device's shapes.
    """
    gpu = _gpu_of(x, w)
    x = jax.ShapeDtypeStruct(x, jnp.bfloat16) if isinstance(x, tuple | list) else x
    several = forms.is_several(w) and not all(isinstance(size, int | np.integer) for size in w)
    given, adapters = separate(w if several else [w])
    weights = [
        one if isinstance(one, NVFP4Array) else _abstract_weight(tuple(getattr(one, "shape", one)))
        for one in given
    ]
    if isinstance(input_scale, jax.ShapeDtypeStruct):  # No plan depends on its value.
        input_scale = np.ones(input_scale.shape, input_scale.dtype)
    ragged = gather is not None or combine is not None or any(one.ndim == 3 for one in weights)
    if ragged and bias is not None:
        raise ValueError("ragged_dot takes no bias, and matmul's w must have shape [K, N].")
    problems = []

    def describe(x: Any, w: Any, bias: Any, norm: Any, residual: Any, gather: Any, combine: Any) -> None:
        options = quantize_x, input_scale, preferred_element_type, implementation
        operation: ragged_dot.RaggedDot | matmul.Matmul
        if ragged:
            operation, operands = ragged_dot.prepare(x, w, norm, gated, residual, gather, combine, *options)
        else:
            operation, operands = matmul.prepare(x, w, {"bias": bias}, norm, gated, residual, *options)
        problems.append(operation.problem(operands))

    jax.eval_shape(describe, x, weights if several else weights[0], bias, norm, residual, gather, combine)
    # With an adapter, every form is plain JAX around each weight's product.
    return table.plan(problems[0].launches()[0] if any(adapters) else problems[0], gpu, implementation)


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
    return abstract_array((*stack, n, k)).T
