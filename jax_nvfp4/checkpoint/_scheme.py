"""What a checkpoint's configuration says about quantization.

Each layer's kind is told from its tensors, since ignore lists are often wrong. The configuration serves to
refuse schemes whose tensors look like ours and mean something else, and to give block sizes.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._folder import CONFIG, QUANT_CONFIG, read_json

_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "NVFP4_AWQ",
    "MIXED_PRECISION",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "FP8_BLOCK_SCALES",
)
_COMPRESSED_FORMATS = (
    "nvfp4-pack-quantized",
    "mixed-precision",
    "float-quantized",
    "naive-quantized",
    "dense",
)
COMFYUI = "was written for ComfyUI, which packs the nibbles in the other order; that is not supported"


@dataclasses.dataclass
class Scheme:
    """What a checkpoint declares.

    Attributes:
        block_sizes: The block sizes that NVFP4 layers may have.
        fp8_tiles: The tiles that FP8 layers may be scaled by.
        quantizes_x: Whether engines quantize the inputs of its NVFP4 layers.
    """

    block_sizes: set[int] = dataclasses.field(default_factory=lambda: {16})
    fp8_tiles: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    quantizes_x: bool = False


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a multimodal model's config that describes its language model, or all of it."""
    inner = config.get("text_config")
    return inner if isinstance(inner, Mapping) else config


def quantization_config(config: Mapping[str, Any]) -> Any:
    """Returns that section, unchecked, of a config or of its language model's. Without one, it is empty."""
    return config.get("quantization_config") or text_config(config).get("quantization_config") or {}


def check_metadata(file: Path, metadata: dict[str, Any]) -> None:
    if "_quantization_metadata" in metadata:
        raise CheckpointError(f"{file} {COMFYUI}")


def read_scheme(folder: Path, config: dict[str, Any]) -> Scheme:
    scheme = Scheme()
    if embedded := quantization_config(config):
        _SchemeReader(folder / CONFIG, scheme).read_any(embedded)
    if separate := read_json(folder / QUANT_CONFIG):
        _SchemeReader(folder / QUANT_CONFIG, scheme).read_modelopt(separate)
    return scheme


@dataclasses.dataclass
class _SchemeReader:
    file: Path
    scheme: Scheme

    def read_any(self, section: Any) -> None:
        section = self.mapping(section, "quantization_config")
        method = section.get("quant_method")
        if method == "compressed-tensors":
            self.read_compressed_tensors(section)
        elif method in ("modelopt", "modelopt_fp4") or (method is None and "quant_algo" in section):
            self.read_modelopt(section)
        else:
            raise self.unsupported("quant_method", method, ("modelopt", "compressed-tensors"))

    def read_modelopt(self, section: dict[str, Any]) -> None:
        section = self.mapping(section.get("quantization", section), "quantization")
        layers = self.mapping(section.get("quantized_layers"), "quantized_layers")
        for where, entry in [("", section), *((f" of {name!r}", entry) for name, entry in layers.items())]:
            entry = self.mapping(entry, f"the entry{where}")
            algorithm = entry.get("quant_algo")
            if algorithm is not None and algorithm not in _MODELOPT_ALGORITHMS:
                raise self.unsupported(f"quant_algo{where}", algorithm, _MODELOPT_ALGORITHMS)
            if entry.get("has_zero_point"):
                raise self.unsupported(f"has_zero_point{where}", True, (False,))
            self.add_block_size(entry.get("group_size"))
            self.scheme.quantizes_x |= algorithm in ("NVFP4", "NVFP4_AWQ")
        self.read_groups(section)

    def read_compressed_tensors(self, section: dict[str, Any]) -> None:
        self.check_format(section)
        if section.get("transform_config"):
            raise CheckpointError(f"{self.file}: a transform_config (rotated weights) is not supported")
        sparsity = self.mapping(section.get("sparsity_config"), "sparsity_config").get("format", "dense")
        if sparsity != "dense":
            raise self.unsupported("the format of sparsity_config", sparsity, ("dense",))
        self.read_groups(section)

    def read_groups(self, section: dict[str, Any]) -> None:
        for name, group in self.mapping(section.get("config_groups"), "config_groups").items():
            group = self.mapping(group, name)
            self.check_format(group)
            weights = self.mapping(group.get("weights"), f"the weights of {name}")
            if weights.get("type", "float") != "float":
                raise self.unsupported(f"the weight type of {name}", weights["type"], ("float",))
            if weights.get("symmetric") is False:
                raise self.unsupported(f"symmetric in {name}", False, (True,))
            if weights.get("num_bits") == 4:
                self.add_block_size(weights.get("group_size"))
                self.scheme.quantizes_x |= bool(group.get("input_activations"))
            match weights.get("block_structure"):
                case [int(rows), int(columns)] if rows > 0 and columns > 0:
                    self.scheme.fp8_tiles.add((rows, columns))

    def check_format(self, section: dict[str, Any]) -> None:
        if section.get("format") not in (None, *_COMPRESSED_FORMATS):
            raise self.unsupported("format", section["format"], _COMPRESSED_FORMATS)

    def add_block_size(self, size: Any) -> None:
        if not size:
            return
        if type(size) not in (int, float) or size % 16 or not 0 < size <= 2**16:
            raise CheckpointError(f"{self.file}: group_size is {size!r}; NVFP4 needs a multiple of 16")
        self.scheme.block_sizes.add(int(size))

    def mapping(self, value: Any, what: str) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise CheckpointError(f"{self.file}: {what} must be a JSON object, not {value!r:.40}")
        return value or {}

    def unsupported(self, key: str, value: Any, supported: tuple[Any, ...]) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: {key} is {value!r}, which is not supported "
            f"(supported: {', '.join(map(str, supported))})"
        )
