"""The kinds of tensor that users see, and how each is read. Values are checked as they are read."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.array import BLOCK_SIZE, LARGEST_SCALE_BYTE, NVFP4Array, block_count
from jax_nvfp4.checkpoint._safetensors import Stored

# Scales of an FP8 KV cache or attention. Our cache keeps the model's dtype, so these change nothing.
ATTENTION_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale", "k_bias", "v_bias")
# The one tile of ModelOpt's FP8_PB_WO, and of scales that are named `weight_scale_inv`.
FP8_BLOCK = (128, 128)


def split_name(name: str) -> tuple[str, str]:
    """Splits `"a.b.weight"` into `("a.b.", "weight")`."""
    layer, dot, suffix = name.rpartition(".")
    return layer + dot, suffix


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that is read as it is stored. The subclasses are those that are not."""

    stored: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def nbytes(self) -> int:
        """The bytes that `read` takes from the files."""
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Stored))

    def read(self, dtype: np.dtype | None) -> np.ndarray | NVFP4Array:
        """Reads the value into host memory, with floating-point weights in `dtype` if it is given."""
        value = self.stored.read()
        return value if dtype is None or not is_float(value.dtype) else _convert(self.stored, value, dtype)


@dataclasses.dataclass(frozen=True)
class Unconverted(Tensor):
    """A scale that keeps its precision whatever dtype the weights are read in."""

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        return self.stored.read()


@dataclasses.dataclass(frozen=True)
class PreQuantScale(Tensor):
    """AWQ's multipliers of a layer's input."""

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        _read_scale(self.stored)
        return self.stored.read()


@dataclasses.dataclass(frozen=True)
class InputScale(Tensor):
    """The scale that a layer's input is quantized under. It is read as a multiplier."""

    divides: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.stored.size == 1 else self.stored.shape

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        # Exporters write 0 or infinity for a layer that calibration never reached. That is an error only
        # where the scale is used.
        return _read_scale(self.stored, divides=self.divides, finite=False).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class FP8Matrix:
    """FP8 `values` `[N, K]` in host memory, with one `scale` for each `tile`, that stand for `dtype`."""

    values: np.ndarray
    scale: np.ndarray
    tile: tuple[int, int]
    dtype: np.dtype

    @property
    def is_tiled(self) -> bool:
        """Whether it has neither one scale nor one a row."""
        return self.scale.size > 1 and self.tile != (1, self.values.shape[1])

    def row_scales(self) -> np.ndarray:
        """Returns float32 `[N, tiles along K]`: the scales that apply to each row."""
        n, rows = len(self.values), self.tile[0]
        return self.scale.astype(np.float32).reshape(-(-n // rows), -1).repeat(rows, 0)[:n]

    def to_float32(self) -> np.ndarray:
        value, columns = self.values.astype(np.float32), self.tile[1]
        for column, scale in enumerate(self.row_scales().T):
            value[:, column * columns : (column + 1) * columns] *= scale[:, None]
        return value


@dataclasses.dataclass(frozen=True)
class FP8Weight(Tensor):
    """FP8 values `[N, K]` with one scale for each `tile`. `read` gives them as a dense matrix."""

    scale: Stored
    tile: tuple[int, int]
    dtype: np.dtype

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        return _convert(self.stored, self.read_packed().to_float32(), self.dtype if dtype is None else dtype)

    def read_packed(self) -> FP8Matrix:
        """Reads the values and the scale as they are stored."""
        values = self.stored.read()
        # The bytes that are not finite are each sign's largest, and NumPy is far quicker with integers.
        extremes = np.uint8([values.view(np.uint8).max(), values.view(np.int8).max().view(np.uint8)])
        if not np.isfinite(extremes.view(values.dtype)).all():
            raise self.stored.error("holds a NaN or an infinity")
        return FP8Matrix(values, _read_scale(self.scale).astype(self.scale.dtype), self.tile, self.dtype)


@dataclasses.dataclass(frozen=True)
class NVFP4Weight(Tensor):
    """Codes `[..., N, K/2]` or, if `axis` is -2, `[..., K/2, N]`, with block scales in the same order."""

    block_scales: Stored
    scale: Stored
    divides: bool
    block_size: int
    dtype: np.dtype
    axis: int = -1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.stored.shape)
        shape[self.axis] *= 2
        return tuple(shape)

    def read(self, dtype: np.dtype | None) -> NVFP4Array:
        block_scales = self.block_scales.read().view(np.uint8)
        if block_scales.max() > LARGEST_SCALE_BYTE:
            where = np.unravel_index(block_scales.argmax(), block_scales.shape)
            raise self.block_scales.error(
                f"holds a NaN or negative scale: byte {block_scales[where]:#x} at {list(map(int, where))}"
            )
        codes, block_scales = (
            np.ascontiguousarray(part.swapaxes(self.axis, -1)) for part in (self.stored.read(), block_scales)
        )
        if self.block_size != BLOCK_SIZE:
            blocks = np.arange(block_count(self.shape[self.axis]))
            block_scales = block_scales[..., blocks * BLOCK_SIZE // self.block_size]
        rows = codes.shape[:-1]
        scale = _read_scale(self.scale, divides=self.divides)
        scale = np.broadcast_to(scale.reshape((*rows[:-1], -1) if scale.size > 1 else ()), rows)
        return NVFP4Array(
            codes,  # type: ignore[arg-type]
            block_scales,  # type: ignore[arg-type]
            scale.copy().view(np.uint32),  # type: ignore[arg-type]
            axis=self.axis,
            dtype=self.dtype if dtype is None else dtype,
        )


def _read_scale(stored: Stored, *, divides: bool = False, finite: bool = True) -> np.ndarray:
    """Reads a scale as float32 multipliers."""
    value = stored.read().astype(np.float32)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        scale = np.asarray(1 / value) if divides else value
    bad = np.isnan(value) | (value < 0)
    if finite:
        bad |= np.isinf(value) | np.isinf(scale)
    if bad.any():
        raise stored.error(f"holds {value[bad][0]}, which cannot be a scale")
    return np.asarray(np.abs(scale))


def _convert(stored: Stored, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = value.astype(dtype, copy=False)
    if dtype == np.float16 != value.dtype and np.isinf(converted).sum() > np.isinf(value).sum():
        raise stored.error("holds values too large for float16; load it in bfloat16 or float32")
    return converted
