"""Groups the tensors in the files into the tensors that users see, whichever tool wrote them.

| Layer | In the files | Seen as |
|---|---|---|
| ModelOpt NVFP4 | `weight` U8, `weight_scale`, `weight_scale_2` (multiplies) | `weight`, an NVFP4Array |
| compressed-tensors NVFP4 | `weight_packed`, `weight_scale`, `weight_global_scale` (divides) | the same |
| Stacked NVFP4 experts | `<name>` U8, `<name>_weight_scale`, `<name>_weight_scale_2` | `<name>`, likewise |
| FP8 | `weight` F8, `weight_scale` or `weight_scale_inv` (both multiply) | `weight`, dense |
| activation scale | `input_scale` (multiplies) or `input_global_scale` (divides) | `input_scale` |

Shapes and dtypes are checked here, from the headers. What looks quantized and fits no row is refused.
"""

import dataclasses
import re

import numpy as np

from jax_nvfp4.checkpoint._safetensors import DTYPES, Stored
from jax_nvfp4.checkpoint._scheme import COMFYUI, Scheme
from jax_nvfp4.checkpoint._tensors import (
    ATTENTION_SCALES,
    FP8_BLOCK,
    FP8Weight,
    InputScale,
    NVFP4Weight,
    PreQuantScale,
    Tensor,
    Unconverted,
    is_float,
    split_name,
)

# The ends of names that mark a scheme that is not implemented.
_REFUSED = {
    r"comfy_quant": COMFYUI,
    r"svdquant_lora_[ab]": "belongs to NVFP4_SVD's low-rank correction, which is not supported",
    r"g_idx": "reorders the blocks of its layer, which is not supported",
    r"(?<!\.weight_)scale_inv": "belongs to stacked block-scaled FP8, which is not supported",
    r"qweight|qzeros": "belongs to GPTQ's or AWQ's integer weights, which are not supported",
    r"weight\.absmax|quant_state\.\w+|SCB": "belongs to bitsandbytes' weights, which are not supported",
    r"proj_blocks": "holds MXFP4 weights, which are not supported",
}
_REFUSED_NAME = re.compile(rf"(?:^|[._])(?:{'|'.join(f'({ending})' for ending in _REFUSED)})$")
_WEIGHT_SCALE = re.compile(r"(.*(?:weight|proj))_(?:scale|scale_2|scale_inv|global_scale|zero_point)$")
_INPUT_SCALE = re.compile(r"(.*[._]|)input_(global_)?scale")
_WEIGHT = re.compile(r"weight|proj|w\d+$")


def interpret(stored: dict[str, Stored], scheme: Scheme, dtype: np.dtype) -> dict[str, Tensor]:
    """Returns the tensors that users see, by name. `dtype` is what quantized weights stand for."""
    for name, tensor in stored.items():
        if match := _REFUSED_NAME.search(name):
            raise tensor.error([*_REFUSED.values()][(match.lastindex or 1) - 1])

    unclaimed = {name: tensor for name, tensor in stored.items() if _WEIGHT_SCALE.fullmatch(name)}
    tensors: dict[str, Tensor] = {}
    for tensor in [tensor for name, tensor in stored.items() if name not in unclaimed]:
        name, found = _classify(tensor, unclaimed, scheme, dtype)
        if name in tensors:
            raise tensor.error(f"and {tensors[name].stored.name!r} both claim to be {name!r}")
        tensors[name] = found

    for name, tensor in sorted(unclaimed.items()):
        weight = _WEIGHT_SCALE.sub(r"\1", name).removesuffix("_weight")
        if not name.endswith("proj_scale") or weight in tensors or tensor.dtype.itemsize == 1:
            state = f"is {tensors[weight].stored.describe()}" if weight in tensors else "is missing"
            raise tensor.error(f"scales nothing: {weight!r} {state}")
        tensors[name] = Tensor(tensor)  # A parameter of the model that happens to be called `*proj_scale`.
    return tensors


def _classify(
    tensor: Stored, scales: dict[str, Stored], scheme: Scheme, dtype: np.dtype
) -> tuple[str, Tensor]:
    """Returns the name and kind that a tensor is seen as, and takes the scales that it uses from `scales`."""
    name, suffix = tensor.name, split_name(tensor.name)[1]
    if match := _INPUT_SCALE.fullmatch(name):
        return f"{match[1]}input_scale", InputScale(_floats(tensor), divides=bool(match[2]))
    if suffix == "pre_quant_scale":
        return name, PreQuantScale(_floats(tensor))
    if suffix in ATTENTION_SCALES:
        return name, Unconverted(tensor)
    if is_float(tensor.dtype) and tensor.dtype.itemsize > 1 and suffix != "weight_packed":
        return name, Tensor(tensor)

    name = name.removesuffix("_packed")
    stems = [name] if name.endswith("weight") else [f"{name}_weight", f"{name}.weight", name]
    stem = next((stem for stem in stems if f"{stem}_scale" in scales), None)
    if stem is None and not (suffix == "weight_packed" or (_WEIGHT.search(suffix) and len(tensor.shape) > 1)):
        return tensor.name, Tensor(tensor)  # A mask, or a table of indices.
    if is_float(tensor.dtype) and tensor.dtype.itemsize == 1:
        return name, _fp8_weight(tensor, stem or stems[0], scales, scheme, dtype)
    return name, _nvfp4_weight(tensor, stem or stems[0], scales, scheme, dtype)


def _take(weight: Stored, name: str, scales: dict[str, Stored]) -> Stored:
    if name not in scales:
        raise weight.error(f"is {weight.describe()} and needs {name!r}, which is missing")
    return scales.pop(name)


def _floats(tensor: Stored) -> Stored:
    if not is_float(tensor.dtype) or tensor.size == 0:
        raise tensor.error(f"is {tensor.describe()}; a scale needs floating-point values")
    return tensor


def _check_zero_point(stem: str, scales: dict[str, Stored]) -> None:
    zero_point = scales.pop(f"{stem}_zero_point", None)
    if zero_point and zero_point.read().astype(np.float32).any():
        raise zero_point.error("is not zero; NVFP4 and FP8 have no zero point")


def _nvfp4_weight(
    codes: Stored, stem: str, scales: dict[str, Stored], scheme: Scheme, dtype: np.dtype
) -> NVFP4Weight:
    if codes.dtype != np.uint8 or len(codes.shape) < 2 or codes.size == 0:
        raise codes.error(
            f"is {codes.describe()}; NVFP4 codes are uint8 [N, K/2], and no other integers are read"
        )
    divides = codes.name.endswith("_packed")
    block_scales = _take(codes, f"{stem}_scale", scales)
    scale = _floats(_take(codes, f"{stem}_global_scale" if divides else f"{stem}_scale_2", scales))
    _check_zero_point(stem, scales)

    # Stacked experts come in either order of axes, which the block scales' shape tells apart.
    layout_of: dict[tuple[int, ...], tuple[int, int]] = {}
    for axis in (-2, -1) if len(codes.shape) > 2 else (-1,):
        for size in sorted(scheme.block_sizes):
            shape = list(codes.shape)
            shape[axis] = -(-2 * shape[axis] // size)
            layout_of[tuple(shape)] = size, axis
    if block_scales.dtype not in (DTYPES["F8_E4M3"], np.uint8) or block_scales.shape not in layout_of:
        raise block_scales.error(
            f"is {block_scales.describe()}, but codes {list(codes.shape)} with the config's group_size need "
            f"float8_e4m3fn{' or '.join(str(list(shape)) for shape in layout_of)}"
        )
    block_size, axis = layout_of[block_scales.shape]
    stack = codes.shape[:-2]
    rows = (*stack, codes.shape[-3 - axis])
    if scale.size != 1 and scale.shape not in (stack, (*stack, 1), (*stack, 1, 1), rows):
        raise scale.error(f"is {scale.describe()}; it must hold one value per matrix or per row")
    return NVFP4Weight(codes, block_scales, scale, divides, block_size, dtype, axis)


def _fp8_weight(
    weight: Stored, stem: str, scales: dict[str, Stored], scheme: Scheme, dtype: np.dtype
) -> FP8Weight:
    is_inverse = f"{stem}_scale_inv" in scales
    scale = _floats(_take(weight, f"{stem}_scale_inv" if is_inverse else f"{stem}_scale", scales))
    tiles = [FP8_BLOCK] if is_inverse else scheme.fp8_tiles
    if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's form for blocks.
        scale, tiles = dataclasses.replace(scale, shape=scale.shape[::2]), [FP8_BLOCK]
    _check_zero_point(stem, scales)
    if len(weight.shape) != 2 or weight.size == 0:
        raise weight.error(f"is {weight.describe()}; only FP8 weights [N, K] are supported")
    n, k = weight.shape
    tile_of: dict[tuple[int, ...], tuple[int, int]] = {
        (-(-n // rows), -(-k // columns)): (rows, columns) for rows, columns in tiles
    }
    tile_of |= {(): (n, k), (1,): (n, k), (1, 1): (n, k), (n,): (1, k), (n, 1): (1, k)}
    if scale.shape not in tile_of:
        raise scale.error(
            f"is {scale.describe()}; for an FP8 weight {[n, k]} it must hold one value, one per row, "
            "or one per tile of the config's block_structure"
        )
    return FP8Weight(weight, scale, tile_of[scale.shape], dtype)
