"""The specification of what follows a product's accumulation. ffi/kernels/common/epilogue.h is its kernel.

An epilogue is a dict of optional operands. Their names are those of `matmul`'s arguments and of the custom
calls' operands.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.validation import float_array

Epilogue = dict[str, jax.Array]

# The axes of each operand.
EPILOGUE_AXES = {"bias": "n"}


def check_epilogue(n: int, **operands: Any) -> Epilogue:
    """The epilogue of those operands that are not None, for a result with `n` columns."""
    epilogue = {name: float_array(name, value) for name, value in operands.items() if value is not None}
    for name, operand in epilogue.items():
        if operand.shape != (n,):
            raise ValueError(f"{name} must have shape ({n},), one for each column, got {operand.shape}.")
    return epilogue


def epilogue_in(operands: Mapping[str, Any]) -> Epilogue:
    """The epilogue's part of an operation's operands."""
    return {name: operands[name] for name in EPILOGUE_AXES if name in operands}


def apply_epilogue(epilogue: Epilogue, accumulators: jax.Array, dtype: np.dtype) -> jax.Array:
    """Adds the bias to float32 `[..., N]`, which has its second-level scales already, and rounds once."""
    if "bias" in epilogue:
        accumulators += jnp.broadcast_to(epilogue["bias"].astype(jnp.float32), accumulators.shape)
    return accumulators.astype(dtype)


def epilogue_gradient(name: str, cotangent: jax.Array) -> jax.Array:
    """The float32 gradient of an operand. Each is a term of the result, broadcast over its other axes."""
    return cotangent.sum(range(cotangent.ndim - len(EPILOGUE_AXES[name])), dtype=jnp.float32)
