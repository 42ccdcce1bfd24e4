"""Linen's linear layers over a packed kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.core import meta

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._swap import contraction
from jax_nvfp4._swap.contraction import Equation
from jax_nvfp4._swap.conversion import LEAVES
from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.modes import zero
from jax_nvfp4.linen._variables import COLLECTION, KernelBox, pack

_STOCK_CALLS = tuple(inspect.unwrap(layer.__call__) for layer in (nn.Dense, nn.DenseGeneral, nn.Einsum))


class Dense(nn.Module):
    """`nn.Dense` with its kernel in NVFP4, in the `"nvfp4"` collection. The bias is in `params`.

    Attributes:
        method: How `init` quantizes the kernel: "mse" or "absmax".
        quantize_x: Whether each input row is quantized too.
    """

    features: int
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: Any = nn.linear.default_kernel_init
    bias_init: Any = nn.initializers.zeros_init()
    method: str = "mse"
    quantize_x: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_option("quantize_x", self.quantize_x, (False, True))
        if self.has_variable("params", "kernel"):
            raise ValueError(
                f"An NVFP4 Dense reads its weight from {COLLECTION!r}, but 'params' holds a kernel for it."
            )
        layout = Layout.of_dot_general((jnp.shape(inputs)[-1], self.features), 1)

        def initialize() -> dict[str, Any]:
            return pack(
                self.kernel_init(self.make_rng("params"), layout.shape, self.param_dtype), layout, self.method
            )[0]

        leaves = self.variable(COLLECTION, "kernel", initialize).value
        bias = (
            self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        )
        x, _, _ = nn.dtypes.promote_dtype(inputs, zero(self.param_dtype), bias, dtype=self.dtype)
        weight = NVFP4Array(*(leaves[leaf] for leaf in LEAVES), dtype=self.param_dtype)
        return matmul(x, weight.T, bias, quantize_x=self.quantize_x)


def is_stock_call(context: Any) -> bool:
    """Whether Flax's own code for a layer is about to run. A subclass gets here through `super()`."""
    return inspect.unwrap(context.orig_method.func) in _STOCK_CALLS


def layout_of(layer: Any, shape: tuple[int, ...], inputs: jax.Array, einsum_str: str | None = None) -> Layout:
    """How a call uses a kernel of this shape. Raises `UnsupportedLayerError` if it has no NVFP4 form."""
    for hook in ("dot_general", "dot_general_cls"):
        if getattr(layer, hook, None) not in (None, jax.lax.dot_general):
            raise UnsupportedLayerError(f"it has its own {hook}")
    if isinstance(layer, nn.Einsum):
        return Equation.parse(einsum_str or layer.einsum_str or "").layout(shape)
    return Layout.of_dot_general(shape, *map(len, _axes(layer, inputs)))


def run_packed(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """The interceptor that stands in for each stock layer whose kernel is packed."""
    box = context.module.get_variable("params", "kernel") if is_stock_call(context) else None
    return (
        _call(context.module, box, *args, **kwargs)
        if isinstance(box, KernelBox)
        else proceed(*args, **kwargs)
    )


def _call(layer: Any, box: KernelBox, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
    bias = meta.unbox(layer.get_variable("params", "bias")) if layer.use_bias else None
    if layer.use_bias and bias is None:
        raise ValueError(f"The variables have no bias for {'.'.join(layer.path) or 'the model'} in 'params'.")
    x, _, _ = layer.promote_dtype(inputs, zero(box.weight.dtype), bias, dtype=layer.dtype)
    options: dict[str, Any] = {
        "quantize_x": box.quantize_x,
        "preferred_element_type": getattr(layer, "preferred_element_type", None),
    }
    one = functools.partial(matmul, **options)

    def product(x: jax.Array, bias: jax.Array | None) -> jax.Array:
        return contraction.over_batch(one, box.layout)(x, box.weight.T, bias)

    if isinstance(layer, nn.Einsum):
        return contraction.einsum(product, box.layout, einsum_str or layer.einsum_str or "", x, bias)
    return contraction.dot_general(product, box.layout, x, bias, *_axes(layer, x))


def _axes(layer: Any, x: jax.Array) -> list[list[int]]:
    """The input's contracting and batch axes, ascending: the order in which Flax pairs them."""
    groups = (layer.axis, layer.batch_dims) if isinstance(layer, nn.DenseGeneral) else (-1, ())
    return [sorted(int(i) % jnp.ndim(x) for i in np.atleast_1d(group)) for group in groups]
