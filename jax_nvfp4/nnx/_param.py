"""What takes the place of the `nnx.Param` that holds a dense weight."""

import functools
import warnings
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.prepack import prepack
from jax_nvfp4._swap.conversion import LEAVES
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.lora.factors import LoRA, low_rank_update
from jax_nvfp4._swap.packed import PackedWeight
from jax_nvfp4._swap.placement import is_concrete
from jax_nvfp4._swap.reshaping import explicit_part
from jax_nvfp4._swap.rewrite.rows import over_stack
from jax_nvfp4.nnx import _products
from jax_nvfp4.nnx._placement import (
    STALE_COPY,
    DenseVariable,
    Packed,
    PrepackedScales,
    dense_sharding,
    packed_like,
    param_like,
)

QuantizeX = bool | Literal["static", "fp8"]
QUANTIZE_X = (False, True, "static", "fp8")


class SwappedParam(nnx.Module):
    """The products that a swapped layer asks of its weight.

    Code that reads it like the `nnx.Param` it replaced gets the dense array, and a warning. Code that writes
    to it gets an error.
    """

    layout: Layout
    dtype: np.dtype

    def multiply(self, x: jax.Array, bias: jax.Array | None, out_dtype: Any = None) -> jax.Array:
        """`x [*batch, ..., K]` and `bias [*batch, N]` to `[*batch, ..., N]`."""
        raise NotImplementedError

    def multiply_groups(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """`ragged_dot` over the one batch axis."""
        raise NotImplementedError

    def rows(self, indices: jax.Array, dtype: Any) -> jax.Array:
        """Rows of the `[N, K]` matrix, with the meaning of `jnp.take`."""
        raise NotImplementedError

    def dense(self) -> jax.Array:
        """Returns the weight in the layer's own shape."""
        raise NotImplementedError

    def get_value(self) -> jax.Array:
        _warn_of_dense_read()
        return self.dense()

    __jax_array__ = get_value
    __iter__ = None

    def __getitem__(self, key: Any) -> jax.Array:
        _warn_of_dense_read()
        return self.dense()[key]

    def __getattr__(self, name: str) -> Any:
        if name not in ("value", "T", "mT", "astype", "reshape", "transpose"):
            return object.__getattribute__(self, name)
        _warn_of_dense_read()
        return self.dense() if name == "value" else getattr(self.dense(), name)

    def __matmul__(self, other: Any) -> jax.Array:
        _warn_of_dense_read()
        return self.dense() @ other

    def set_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "An NVFP4 weight cannot be written like an array. Pass jax_nvfp4.quantize(array) to "
            "jax_nvfp4.nnx.set_weight, or assign the layer a new nnx.Param."
        )

    __setitem__ = set_raw_value = set_value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("value", "raw_value"):
            self.set_value(value)
        if name == "quantize_x":
            check_option(name, value, QUANTIZE_X)
        is_prepacked = vars(self).get("swizzled_scales") is not None
        if name == "block_scales" and is_prepacked and value is not self.block_scales:
            raise TypeError(STALE_COPY)
        super().__setattr__(name, value)


class PackedParam(SwappedParam):
    """A weight in NVFP4, folded to `[*stack, *batch, N, K]`.

    `input_scale_bits` exists whether or not a scale was recorded (0 if not), so that a calibrated model's
    checkpoint restores into a swapped abstract model. `is_raw` says that the model's own code multiplies by
    it, and not a swapped layer.
    """

    def __init__(self, layout: Layout, dtype: Any, variables: dict[str, Packed], origin: DenseVariable):
        self.layout = layout
        self.origin = origin
        self.is_raw = False
        self.dtype = np.dtype(dtype)
        self.quantize_x: QuantizeX = False
        self.codes = variables["codes"]
        self.block_scales = variables["block_scales"]
        self.scale_bits = variables["scale_bits"]
        self.input_scale_bits = variables["input_scale_bits"]
        self.pre_quant_scale_bits: Packed | None = nnx.data(variables.get("pre_quant_scale_bits"))
        self.swizzled_scales: Packed | None = nnx.data(None)
        self.swizzled_for: tuple[int, int] | None = None
        self.lora_a: nnx.LoRAParam | None = nnx.data(None)
        self.lora_b: nnx.LoRAParam | None = nnx.data(None)
        self.lora_scale = 1.0

    @classmethod
    def replacing(
        cls,
        old: "nnx.Variable | PackedParam",
        layout: Layout,
        weight: NVFP4Array,
        input_scale: Any = None,
        pre_quant_scale: Any = None,
    ) -> "PackedParam":
        """Wraps `weight`, with the sharding and metadata of the weight that it replaces."""
        leading = weight.shape[:-2]
        arrays = {"codes": weight.codes, "block_scales": weight.block_scales, "scale_bits": weight.scale_bits}
        if isinstance(weight.codes, jax.ShapeDtypeStruct):
            arrays["input_scale_bits"] = jax.ShapeDtypeStruct((*leading, 1), np.uint32)  # type: ignore[assignment]
        else:
            arrays["input_scale_bits"] = _bits(0 if input_scale is None else input_scale, leading)[..., None]
        if pre_quant_scale is not None:
            arrays["pre_quant_scale_bits"] = _bits(pre_quant_scale, (*leading, layout.k))
        if isinstance(old, PackedParam):  # The codes have the folded weight's axes.
            make, origin = packed_like(old.codes, layout.folded), old.origin
        else:
            make, origin = packed_like(old, layout), DenseVariable.of(old, layout)
        return cls(layout, weight.dtype, {name: make(name, array) for name, array in arrays.items()}, origin)

    def store(self, other: "PackedParam") -> None:
        """Takes the weight and the input's scales of `other`, and keeps its own adapter and options."""
        prepacked = self.swizzled_scales is not None
        self.set_prepacked(False)
        for name in (*LEAVES, "input_scale_bits", "pre_quant_scale_bits"):
            setattr(self, name, getattr(other, name))
        self.set_prepacked(prepacked)

    def as_param(self, dense: Any) -> nnx.Variable:
        """Wraps a dense array, with the class and metadata of the variable that this replaced."""
        return param_like(self.codes, self.layout, self.origin, dense)

    def as_leaf(self) -> PackedWeight:
        """Returns the weight as `accept_packed` takes it."""
        mesh, spec = jax.typeof(self.codes.get_value()).sharding.mesh, None
        if mesh.explicit_axes:
            sharding: Any = dense_sharding(self.codes, self.layout, self.origin)
            spec = tuple(explicit_part(sharding.spec, mesh))[-self.layout.ndim :]
        return PackedWeight(self.weight, self.layout, self.quantize_x, spec, self.lora)

    @property
    def lora(self) -> LoRA | None:
        return (
            None if self.lora_a is None else LoRA(_value(self.lora_a), _value(self.lora_b), self.lora_scale)
        )

    @property
    def weight(self) -> NVFP4Array:
        """The stored `[*stack, *batch, N, K]` array, without `pre_quant_scale` or an adapter."""
        leaves = self.codes, self.block_scales, self.scale_bits, self.swizzled_scales
        return NVFP4Array(*map(_value, leaves), dtype=self.dtype, swizzled_for=self.swizzled_for)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.unfolded_shape(self.weight.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def input_scale(self) -> jax.Array | None:
        """float32 `[*stack, *batch]`: the recorded second-level scale of the input. 0 marks a missing one."""
        bits = self.input_scale_bits.get_value()
        if isinstance(bits, jax.ShapeDtypeStruct) or (is_concrete(bits) and not np.any(bits)):
            return None
        return _floats(bits).squeeze(-1)

    @property
    def pre_quant_scale(self) -> jax.Array | None:
        """float32 `[*stack, *batch, K]`: AWQ's multiplier of the input."""
        return None if self.pre_quant_scale_bits is None else _floats(self.pre_quant_scale_bits.get_value())

    def set_prepacked(self, prepacked: bool) -> None:
        self.swizzled_scales = self.swizzled_for = None
        kind: Any = PrepackedScales if prepacked else Packed
        if type(scales := self.block_scales) is not kind:
            self.block_scales = kind.from_metadata(scales.get_raw_value(), scales.get_metadata())
        if prepacked:
            abstract = isinstance(self.codes.get_value(), jax.ShapeDtypeStruct)
            weight = jax.eval_shape(prepack, self.weight) if abstract else prepack(self.weight)
            self.swizzled_scales, self.swizzled_for = Packed(weight.swizzled_scales), weight.swizzled_for

    def multiply(self, x: jax.Array, bias: jax.Array | None, out_dtype: Any = None) -> jax.Array:
        one = functools.partial(_products.multiply, self.x_rounding, out_dtype)
        return over_stack(one, len(self.layout.batch))(
            x, bias, self._unstacked(), *self._input_scales(), self.lora
        )

    def multiply_groups(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return _products.multiply_groups(
            self.x_rounding, x, group_sizes, self._unstacked(), *self._input_scales(), self.lora
        )

    def rows(self, indices: jax.Array, dtype: Any) -> jax.Array:
        # An index out of range reads all ones, which as a row's scale is NaN: the dense layer's answer.
        weight = self._unstacked()
        leaves = weight.codes, weight.block_scales, weight.scale_bits
        taken = (jnp.take(leaf, jnp.atleast_1d(indices), axis=0) for leaf in leaves)
        return dequantize(NVFP4Array(*taken), dtype).reshape(
            *indices.shape, -1 if indices.size else self.layout.k
        )

    def dense(self) -> jax.Array:
        matrices = dequantize(self.weight, jnp.float32)
        if self.pre_quant_scale is not None:
            matrices *= self.pre_quant_scale[..., None, :]
        if lora := self.lora:
            matrices += low_rank_update(*lora.scaled())
        return self.layout.unfold(matrices.astype(self.dtype))

    @property
    def x_rounding(self) -> bool | str:
        """`quantize_x` as `matmul` takes it."""
        return self.quantize_x == "static" or self.quantize_x

    def _input_scales(self) -> tuple[jax.Array | None, jax.Array | None]:
        """Returns the static `input_scale` if it is in use, and `pre_quant_scale`."""
        static = self.quantize_x == "static"
        return _floats(self.input_scale_bits.get_value()).squeeze(
            -1
        ) if static else None, self.pre_quant_scale

    def _unstacked(self) -> NVFP4Array:
        weight = self.weight
        if weight.ndim != len(self.layout.batch) + 2:
            raise ValueError(
                f"A layer was called with its NVFP4 weight still stacked, as {self.shape}. Where the model "
                "maps or scans over `nnx.Param`, it must do the same over `jax_nvfp4.nnx.Packed`."
            )
        return weight


def _warn_of_dense_read() -> None:
    warnings.warn(
        "The model reads an NVFP4 weight itself, so the weight is dequantized on every call. Give "
        "quantize_model example arguments and call the model itself, or exclude the weight from the swap.",
        stacklevel=3,
    )


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()


def _bits(values: Any, shape: tuple[int, ...]) -> jax.Array:
    return lax.bitcast_convert_type(jnp.broadcast_to(jnp.asarray(values, jnp.float32), shape), jnp.uint32)


def _floats(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
