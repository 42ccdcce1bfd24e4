"""`x @ w` and its transpose on one device, by each implementation. Lowering rules trace these."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4 import _kernels
from jax_nvfp4._dispatch import Plan, Product
from jax_nvfp4._format import specification
from jax_nvfp4._kernels import Weight

_ONE_BITS = 0x3F800000

# From this many rows on, a float32 copy of the result is worth avoiding. Rounding the scaled weight to
# bfloat16 instead adds as much error as rounding the result does.
_ROUNDED_WEIGHT_ROWS = 256


def expand(w: Weight, dtype: np.dtype, *, on_kernels: bool, scaled: bool) -> jax.Array:
    """The dense `[N, K]`. Unless `scaled`, it lacks the row scales, and is then exact."""
    if not on_kernels:
        return specification.dequantize(w.codes, w.block_scales, w.scale_bits if scaled else None, dtype)
    return _kernels.dequantize(
        w if scaled else w._replace(scale_bits=jnp.full_like(w.scale_bits, _ONE_BITS)), dtype
    )


def _when_needed(x: jax.Array, w: Weight) -> tuple[jax.Array, Weight]:
    """Makes expanding `w` wait for `x`. Otherwise XLA may expand every layer at once, or keep them."""
    return lax.optimization_barrier((x, w))


def _dot(x: jax.Array, w: jax.Array, w_axis: int, precision: str | None, dtype: np.dtype) -> jax.Array:
    dimensions = ((1,), (w_axis,)), ((), ())
    return lax.dot_general(x, w, dimensions, precision or "default", preferred_element_type=dtype)


def finish(sums: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Adds the bias to float32 `[..., N]`, and rounds."""
    if bias is not None:
        sums = sums + jnp.broadcast_to(bias.astype(jnp.float32), sums.shape)
    return sums.astype(dtype)


def matmul(plan: Plan, product: Product, x: jax.Array, w: Weight, bias: jax.Array | None) -> jax.Array:
    """`x @ w.T + bias` for `x` `[M, K]`, on anything but `sm120`."""
    dtype = product.out_dtype
    if plan.implementation == "gemv":
        return _kernels.gemv(x, w, bias, dtype)
    if plan.implementation in ("mma", "wgmma"):
        return _kernels.tensor_core_matmul(plan.implementation, plan.tiling, x, w, bias, dtype)

    x, w = _when_needed(x, w)
    on_kernels, float32 = plan.implementation == "dequantize", np.dtype(np.float32)
    many_rows = isinstance(product.m, int) and product.m >= _ROUNDED_WEIGHT_ROWS
    if on_kernels and many_rows and x.dtype == dtype == jnp.bfloat16:
        sums = _dot(
            x, expand(w, x.dtype, on_kernels=True, scaled=True), 1, None, dtype if bias is None else float32
        )
    else:
        exact = expand(w, x.dtype, on_kernels=on_kernels, scaled=False)
        sums = _dot(x, exact, 1, product.precision, float32) * w.scale[None]
    return finish(sums, bias, dtype)


def transposed_matmul(
    y: jax.Array, w: Weight, dtype: np.dtype, precision: str | None, on_kernels: bool
) -> jax.Array:
    """`y @ w` for `y` `[M, N]`. The row scales lie along the sum, so they go into the weight."""
    y, w = _when_needed(y, w)
    if y.dtype != jnp.float16:
        dense = expand(w, y.dtype, on_kernels=on_kernels, scaled=True)
        return _dot(y, dense, 0, precision, dtype if dtype == y.dtype else np.dtype(np.float32)).astype(dtype)

    # float16 holds the weight only once the largest scale's power of two is taken out.
    unit = lax.bitcast_convert_type(jnp.clip(w.scale_bits.max(initial=0) >> 23, 1, 253) << 23, jnp.float32)
    w = w._replace(scale_bits=lax.bitcast_convert_type(w.scale / unit, jnp.uint32))
    dense = expand(w, y.dtype, on_kernels=on_kernels, scaled=True)
    return (_dot(y, dense, 0, None, np.dtype(np.float32)) * unit).astype(dtype)
