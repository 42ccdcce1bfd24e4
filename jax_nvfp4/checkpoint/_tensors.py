"""From the tensors in the files to the tensors that users see, whichever tool wrote them.

| Layer | In the files | Seen as |
|---|---|---|
| ModelOpt NVFP4 | `weight` U8, `weight_scale`, `weight_scale_2` (multiplies) | `weight`, an NVFP4Array |
| compressed-tensors NVFP4 | `weight_packed`, `weight_scale`, `weight_global_scale` (divides) | the same |
| FP8 | `weight` F8, `weight_scale` | `weight`, dense |
| activation scale | `input_scale` (multiplies) or `input_global_scale` (divides) | `input_scale` |

Shapes and dtypes are checked from the headers, before anything is read; values are checked as they are read.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.array import BLOCK_SIZE, LARGEST_SCALE_BYTE, NVFP4Array, block_count
from jax_nvfp4.checkpoint._safetensors import DTYPES, Stored
from jax_nvfp4.checkpoint._scheme import COMFYUI, Scheme

# Scales of an FP8 KV cache or attention. Ours keep the model's dtype, so these change nothing.
ATTENTION_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale", "k_bias", "v_bias")

_SVD = "belongs to NVFP4_SVD's low-rank correction, which is not supported"
_REFUSED = {
    "comfy_quant": COMFYUI,
    "svdquant_lora_a": _SVD,
    "svdquant_lora_b": _SVD,
    "weight_g_idx": "reorders the blocks of its layer, which is not supported",
    "weight_scale_inv": "belongs to block-scaled FP8 of the DeepSeek kind, which is not supported",
}
_WEIGHT_SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale")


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
        """The value, in host memory. Floating-point weights are converted to `dtype` if it is given."""
        value = self.stored.read()
        return value if dtype is None or not is_float(value.dtype) else _narrow(self.stored, value, dtype)


@dataclasses.dataclass(frozen=True)
class Unconverted(Tensor):
    """A scale that keeps its precision whatever dtype the weights are read in."""

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        return self.stored.read()


@dataclasses.dataclass(frozen=True)
class PreQuantScale(Tensor):
    def read(self, dtype: np.dtype | None) -> np.ndarray:
        _read_scale(self.stored)
        return self.stored.read()


@dataclasses.dataclass(frozen=True)
class InputScale(Tensor):
    divides: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.stored.size == 1 else self.stored.shape

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        # Exporters write 0 or infinity for a layer that calibration never reached. That is an error only
        # where the scale is used.
        return _read_scale(self.stored, divides=self.divides, finite=False).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class FP8Weight(Tensor):
    scale: Stored
    tile: tuple[int, int]
    dtype: np.dtype

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        (n, k), (rows, columns) = self.shape, self.tile
        scale = _read_scale(self.scale).reshape(-(-n // rows), -(-k // columns))
        value = self.stored.read().astype(np.float32)
        if not np.isfinite(value).all():
            raise self.stored.error("holds a NaN or an infinity")
        for column, column_scale in enumerate(scale.T):
            value[:, column * columns : (column + 1) * columns] *= column_scale.repeat(rows)[:n, None]
        return _narrow(self.stored, value, self.dtype if dtype is None else dtype)


@dataclasses.dataclass(frozen=True)
class NVFP4Weight(Tensor):
    block_scales: Stored
    scale: Stored
    divides: bool
    block_size: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-1], 2 * self.stored.shape[-1])

    def read(self, dtype: np.dtype | None) -> NVFP4Array:
        block_scales = self.block_scales.read().view(np.uint8)
        if block_scales.max() > LARGEST_SCALE_BYTE:
            where = np.unravel_index(block_scales.argmax(), block_scales.shape)
            raise self.block_scales.error(
                f"holds a NaN or negative scale: byte {block_scales[where]:#x} at {list(map(int, where))}"
            )
        if self.block_size != BLOCK_SIZE:
            block_scales = block_scales[
                ..., np.arange(block_count(self.shape[-1])) * BLOCK_SIZE // self.block_size
            ]
        rows = self.shape[:-1]
        scale = _read_scale(self.scale, divides=self.divides)
        scale = np.broadcast_to(scale.reshape((*rows[:-1], -1) if scale.size > 1 else ()), rows)
        return NVFP4Array(
            self.stored.read(),  # type: ignore[arg-type]
            block_scales,  # type: ignore[arg-type]
            scale.copy().view(np.uint32),  # type: ignore[arg-type]
            dtype=self.dtype if dtype is None else dtype,
        )


def _read_scale(stored: Stored, *, divides: bool = False, finite: bool = True) -> np.ndarray:
    """A scale as float32 multipliers."""
    value = stored.read().astype(np.float32)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        scale = np.asarray(1 / value) if divides else value
    bad = np.isnan(value) | (value < 0)
    if finite:
        bad |= np.isinf(value) | np.isinf(scale)
    if bad.any():
        raise stored.error(f"holds {value[bad][0]}, which cannot be a scale")
    return np.asarray(np.abs(scale))


def _narrow(stored: Stored, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = value.astype(dtype, copy=False)
    if dtype == np.float16 != value.dtype and np.isinf(converted).sum() > np.isinf(value).sum():
        raise stored.error("holds values too large for float16; load it in bfloat16 or float32")
    return converted


def interpret(stored: dict[str, Stored], scheme: Scheme, dtype: np.dtype) -> dict[str, Tensor]:
    """Groups the files' tensors into the ones users see. `dtype` is what quantized weights stand for."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        prefix, suffix = split_name(name)
        if suffix in _REFUSED:
            raise tensor.error(_REFUSED[suffix])
        if suffix in _WEIGHT_SCALES:
            continue
        found: Tensor
        if suffix == "weight_packed" or (suffix == "weight" and tensor.dtype == np.uint8):
            name, found = prefix + "weight", _nvfp4_weight(tensor, stored, scheme, dtype)
        elif suffix == "weight" and is_float(tensor.dtype) and tensor.dtype.itemsize == 1:
            found = _fp8_weight(tensor, stored, scheme, dtype)
        elif suffix in ("input_scale", "input_global_scale"):
            name, found = prefix + "input_scale", InputScale(_floats(tensor), suffix == "input_global_scale")
        elif suffix == "pre_quant_scale":
            found = PreQuantScale(_floats(tensor))
        else:
            found = Unconverted(tensor) if suffix in ATTENTION_SCALES else Tensor(tensor)
        if name in tensors:
            raise tensor.error(f"and {tensors[name].stored.name!r} both claim to be {name!r}")
        tensors[name] = found

    used = {
        part.name for found in tensors.values() for part in vars(found).values() if isinstance(part, Stored)
    }
    for name in sorted(stored.keys() - used):
        weight = split_name(name)[0] + "weight"
        state = f"is {tensors[weight].stored.describe()}" if weight in tensors else "is missing"
        raise stored[name].error(f"scales nothing: {weight!r} {state}")
    return tensors


def split_name(name: str) -> tuple[str, str]:
    """`"a.b.weight"` as `("a.b.", "weight")`."""
    layer, dot, suffix = name.rpartition(".")
    return layer + dot, suffix


def _sibling(tensor: Stored, suffix: str, stored: dict[str, Stored]) -> Stored:
    name = split_name(tensor.name)[0] + suffix
    if name not in stored:
        raise tensor.error(f"is {tensor.describe()} and needs {name!r}, which is missing")
    return stored[name]


def _floats(tensor: Stored) -> Stored:
    if not is_float(tensor.dtype) or tensor.size == 0:
        raise tensor.error(f"is {tensor.describe()}; a scale needs floating-point values")
    return tensor


def _nvfp4_weight(codes: Stored, stored: dict[str, Stored], scheme: Scheme, dtype: np.dtype) -> NVFP4Weight:
    if codes.dtype != np.uint8 or len(codes.shape) < 2 or codes.size == 0:
        raise codes.error(f"is {codes.describe()}; NVFP4 codes are uint8 [N, K/2]")
    divides = codes.name.endswith("weight_packed")
    block_scales = _sibling(codes, "weight_scale", stored)
    scale = _floats(_sibling(codes, "weight_global_scale" if divides else "weight_scale_2", stored))
    zero_point = stored.get(split_name(codes.name)[0] + "weight_zero_point")
    if zero_point and zero_point.read().astype(np.float32).any():
        raise zero_point.error("is not zero; NVFP4 has no zero point")

    rows, k = codes.shape[:-1], 2 * codes.shape[-1]
    block_size_of = {(*rows, -(-k // size)): size for size in sorted(scheme.block_sizes)}
    if block_scales.dtype not in (DTYPES["F8_E4M3"], np.uint8) or block_scales.shape not in block_size_of:
        raise block_scales.error(
            f"is {block_scales.describe()}, but codes {list(codes.shape)} with the config's group_size need "
            f"float8_e4m3fn{' or '.join(str(list(shape)) for shape in block_size_of)}"
        )
    if scale.size != 1 and scale.shape not in (rows[:-1], rows):
        raise scale.error(f"is {scale.describe()}; it must hold one value per matrix or per row")
    return NVFP4Weight(codes, block_scales, scale, divides, block_size_of[block_scales.shape], dtype)


def _fp8_weight(weight: Stored, stored: dict[str, Stored], scheme: Scheme, dtype: np.dtype) -> FP8Weight:
    scale = _floats(_sibling(weight, "weight_scale", stored))
    if len(weight.shape) != 2 or weight.size == 0:
        raise weight.error(f"is {weight.describe()}; an FP8 weight is [N, K]")
    n, k = weight.shape
    tile_of: dict[tuple[int, ...], tuple[int, int]] = {
        (-(-n // rows), -(-k // columns)): (rows, columns) for rows, columns in scheme.fp8_tiles
    }
    tile_of |= {(): (n, k), (1,): (n, k), (1, 1): (n, k), (n,): (1, k), (n, 1): (1, k)}
    if scale.shape not in tile_of:
        raise scale.error(
            f"is {scale.describe()}; for an FP8 weight {[n, k]} it must hold one value, one per row, "
            "or one per tile of the config's block_structure"
        )
    return FP8Weight(weight, scale, tile_of[scale.shape], dtype)
