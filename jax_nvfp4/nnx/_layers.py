"""The NVFP4 form of each NNX layer.

A swap keeps the layer object. It replaces the weight, and slips one of these classes between the layer's
own class and Flax's, so that a subclass keeps its code and reaches ours through `super().__call__`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.conversion import pack
from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.lora.merging import pack_merged
from jax_nvfp4._swap.modes import default_modes, zero
from jax_nvfp4.nnx import _contraction
from jax_nvfp4.nnx._param import PackedParam, SwappedParam

# The attribute in which a layer that was merged dense notes the second-level scales of its NVFP4 base.
BASE_SCALES = "nvfp4_base_scales"

_expert_init = nnx.initializers.lecun_normal(batch_axis=0)


def _while_swapped(method: Callable[..., jax.Array]) -> Any:
    """Makes a method of a swapped layer honour `precision`, and give way to Flax's if it is dense again."""

    @functools.wraps(method)
    def call(layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
        if not isinstance(param_of(layer), SwappedParam):  # The user has assigned it a new `nnx.Param`.
            stock = next(stock for stock in _FORMS if isinstance(layer, stock))
            return getattr(stock, method.__name__)(layer, *args, **kwargs)
        exact = getattr(layer, "precision", None) in ("highest", "float32", lax.Precision.HIGHEST)
        with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
            return method(layer, *args, **kwargs)

    return call


class DenseExperts(nnx.Module):
    """One linear map per expert, over `jax.lax.ragged_dot`. `quantize_model` turns it into `Experts`.

    The kernel is `[num_experts, in_features, out_features]`. The options are those of `nnx.Linear`.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Any = _expert_init,
        kernel_metadata: dict[str, Any] | None = None,
        rngs: nnx.Rngs,
    ):
        self.num_experts, self.in_features, self.out_features = num_experts, in_features, out_features
        self.dtype = dtype
        kernel = kernel_init(rngs.params(), (num_experts, in_features, out_features), param_dtype)
        self.kernel: Any = nnx.Param(kernel, **(kernel_metadata or {}))

    def __call__(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """`x [M, in_features]` is sorted by expert, and `group_sizes` counts each expert's rows."""
        x, kernel = dtypes.promote_dtype((x, self.kernel[...]), dtype=self.dtype)
        return lax.ragged_dot(x, kernel, group_sizes)


class Experts(DenseExperts):
    """`DenseExperts` in NVFP4, each expert with its own second-level scale."""

    def __init__(self, *args: Any, method: str = "mse", **options: Any):
        super().__init__(*args, **options)
        _quantize_layer(self, method)

    @_while_swapped
    def __call__(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        x, _ = dtypes.promote_dtype((x, zero(self.kernel.dtype)), dtype=self.dtype)
        return self.kernel.multiply_groups(x, group_sizes)


class Linear(nnx.Linear):
    """`nnx.Linear` with its weight in NVFP4. It takes the same arguments, and the quantizer's `method`."""

    kernel: Any

    def __init__(self, in_features: int, out_features: int, *, method: str = "mse", **options: Any):
        super().__init__(in_features, out_features, **options)
        _quantize_layer(self, method)

    @classmethod
    def from_linear(cls, linear: nnx.Linear, *, method: str = "mse") -> "Linear":
        """A quantized copy of `linear`. A subclass keeps its behaviour, so `nnx.LoRALinear` its adapter."""
        if not isinstance(linear, nnx.Linear):
            raise TypeError(f"from_linear takes an nnx.Linear, got {type(linear).__name__}.")
        layer = nnx.clone(linear)
        _quantize_layer(layer, method)
        return layer  # type: ignore[return-value]

    @_while_swapped
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, bias = _operands(self, inputs)
        return _resharded(self.kernel.multiply(x, bias, self.preferred_element_type), out_sharding)


class LinearGeneral(nnx.LinearGeneral):
    """A swapped `nnx.LinearGeneral`."""

    kernel: Any

    @_while_swapped
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, bias = _operands(self, inputs)
        # Flax pairs the kernel's axes with the input's in ascending order, however they were listed.
        axes = (sorted(i % x.ndim for i in group) for group in (self.axis, self.batch_axis))
        y = _contraction.dot_general(_multiplier(self), self.kernel.layout, x, bias, *axes)
        return _resharded(y, out_sharding)


class Einsum(nnx.Einsum):
    """A swapped `nnx.Einsum`."""

    kernel: Any

    @_while_swapped
    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        x, bias = _operands(self, inputs)
        y = _contraction.einsum(_multiplier(self), self.kernel.layout, einsum_str or self.einsum_str, x, bias)
        return _resharded(y, out_sharding)


class Embed(nnx.Embed):
    """A swapped `nnx.Embed`. A lookup dequantizes only its rows, and `attend` is a 4-bit matmul."""

    embedding: Any

    @_while_swapped
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"An embedding is indexed by integers, got {inputs.dtype}.")
        indices = jnp.zeros_like(inputs) if self.num_embeddings == 1 else inputs
        rows = functools.partial(self.embedding.rows, dtype=self.dtype)
        if out_sharding is None:
            return rows(indices)
        lookup = jax.sharding.auto_axes(lambda table, i: table.rows(i, self.dtype), out_sharding=out_sharding)
        return lookup(self.embedding, indices)

    @_while_swapped
    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        query, _ = self.promote_dtype((query, zero(self.embedding.dtype)), dtype=self.dtype)
        return _resharded(self.embedding.multiply(query, None), out_sharding)


_FORMS: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.Einsum: Einsum,
    nnx.Embed: Embed,
    DenseExperts: Experts,
}
SWAPPABLE = tuple(_FORMS)


def param_name(layer: nnx.Module) -> str:
    return "embedding" if isinstance(layer, nnx.Embed) else "kernel"


def param_of(layer: nnx.Module) -> Any:
    return getattr(layer, param_name(layer), None)


def is_quantized(layer: nnx.Module) -> bool:
    """Whether this very layer holds an NVFP4 weight."""
    return isinstance(param_of(layer), PackedParam)


def layout_of(layer: nnx.Module) -> Layout:
    """How the layer uses its weight. Raises `UnsupportedLayerError` if it has no NVFP4 form."""
    if not isinstance(layer, SWAPPABLE):
        raise UnsupportedLayerError(f"{type(layer).__name__} has no NVFP4 form")
    param = param_of(layer)
    if isinstance(param, SwappedParam):
        return param.layout
    if not isinstance(param, nnx.Variable) or not hasattr(param.get_value(), "shape"):
        raise UnsupportedLayerError("its weight is not a Variable that holds an array")
    for hook, stock in (
        ("dot_general", lax.dot_general),
        ("dot_general_cls", None),
        ("einsum_op", jnp.einsum),
    ):
        if getattr(layer, hook, None) not in (None, stock):
            raise UnsupportedLayerError(f"it has its own {hook}")
    layout = _declared_layout(layer)
    layout.check(param.get_value())
    return layout


def install(layer: nnx.Module, param: SwappedParam | nnx.Variable) -> None:
    """Gives `layer` this weight, and the class that goes with it."""
    setattr(layer, param_name(layer), nnx.data(param))
    if hasattr(layer, BASE_SCALES):  # They describe the old weight.
        delattr(layer, BASE_SCALES)
    cls = _swapped_class(type(layer)) if isinstance(param, SwappedParam) else dense_class(type(layer))
    object.__setattr__(layer, "__class__", cls)


def dense_class(cls: type) -> type:
    """The class that a layer had before it was swapped."""
    if cls in _FORMS.values() or "_nvfp4_generated" in vars(cls):
        return cls.__bases__[0]
    if issubclass(cls, tuple(_FORMS.values())):
        raise UnsupportedLayerError(f"{cls.__name__} derives from an NVFP4 layer, so it has no dense form")
    return cls


@functools.cache
def _swapped_class(cls: type) -> type:
    form = next(form for stock, form in _FORMS.items() if issubclass(cls, stock))
    if issubclass(cls, form):
        return cls
    if cls in _FORMS:
        return form
    return derived_class(_swapped_class, (cls, form), {"_nvfp4_generated": True})


def derived_class(maker: Callable[[type], type], bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """Makes a class that passes for `bases[0]`. Its instances are pickled as being of `maker(bases[0])`."""
    cls = bases[0]
    namespace |= {
        "__module__": cls.__module__,
        "__reduce__": lambda self: (_empty_instance, (maker, cls), self.__getstate__()),
    }
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, bases, namespace, pytree=getattr(cls, "_pytree__is_pytree", True))


def _empty_instance(maker: Callable[[type], type], cls: type) -> Any:
    return object.__new__(maker(cls))


def _declared_layout(layer: Any) -> Layout:
    if isinstance(layer, nnx.Linear):
        return Layout.of_dot_general((layer.in_features, layer.out_features), 1)
    if isinstance(layer, nnx.LinearGeneral):
        shape = (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
        return Layout.of_dot_general(shape, len(layer.in_features), len(layer.batch_axis))
    if isinstance(layer, nnx.Einsum):
        return _contraction.einsum_layout(layer.einsum_str, layer.kernel_shape)
    if isinstance(layer, nnx.Embed):
        return Layout((layer.num_embeddings, layer.features), contracting=(1,))
    return Layout.of_dot_general((layer.num_experts, layer.in_features, layer.out_features), 1, batch=1)


def required_layout(layer: nnx.Module) -> Layout:
    try:
        return layout_of(layer)
    except UnsupportedLayerError as reason:
        raise ValueError(f"This {type(layer).__name__} cannot be quantized: {reason}.") from None


@default_modes()
def _quantize_layer(layer: nnx.Module, method: str) -> None:
    check_option("method", method, METHODS)
    if not is_quantized(layer):
        layout, dense = required_layout(layer), param_of(layer)
        if isinstance(dense, SwappedParam):  # It is FP8.
            dense = nnx.Param(dense.dense())
        weight, _ = pack("", dense.get_value(), layout, method)
        base = getattr(layer, BASE_SCALES, None)
        if base and (merged := pack_merged(dense.get_value(), layout, base, method)):
            weight, _ = merged
        install(layer, PackedParam.replacing(dense, layout, weight))


def _operands(layer: Any, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The input in the dtype that the dense layer would compute in. The matmul reads the bias as it is."""
    bias = None if layer.bias is None else layer.bias[...]
    x, _, _ = layer.promote_dtype((inputs, zero(layer.kernel.dtype), bias), dtype=layer.dtype)
    return x, bias


def _multiplier(layer: Any) -> _contraction.Multiply:
    return functools.partial(layer.kernel.multiply, out_dtype=layer.preferred_element_type)


def _resharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
