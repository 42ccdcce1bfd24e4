"""Shows experts that are stored in one stacked tensor as a layer for each expert and projection.

transformers 5 stacks them as `experts.gate_up_proj [E, 2I, H]` and `experts.down_proj [E, H, I]`, and some
models with the last two axes swapped. Engines read quantized experts only one by one, except for those of
Llama 4 and gpt-oss.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4.checkpoint._safetensors import Stored
from jax_nvfp4.checkpoint._tensors import InputScale, NVFP4Weight, Tensor

GATE_UP, DOWN = "gate_up_proj", "down_proj"
# The starts of model types whose stacked gate comes before its up, and whose engines know the names above.
_SPLIT_MODEL_TYPES = ("qwen", "gemma4", "deepseek", "glm", "olmoe", "ernie4_5", "hunyuan", "dots1", "kimi")
_STACKED_MODEL_TYPES = ("llama4", "gpt_oss")


@dataclasses.dataclass(frozen=True)
class _DenseProjection(Tensor):
    """Some outputs of one expert's matrix `[K, N]`, read as `[N, K]`."""

    outputs: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.outputs), self.stored.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.dtype.itemsize

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        return np.asarray(super().read(dtype)).T[self.outputs.start : self.outputs.stop].copy()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PackedProjection(NVFP4Weight):
    """Some outputs of one expert's NVFP4 matrix, read as `[N, K]`."""

    outputs: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.outputs), super().shape[self.axis]

    @property
    def nbytes(self) -> int:
        return super().nbytes * len(self.outputs) // super().shape[-3 - self.axis]

    def read(self, dtype: np.dtype | None) -> NVFP4Array:
        whole = NVFP4Weight(
            self.stored, self.block_scales, self.scale, self.divides, self.block_size, self.dtype, self.axis
        ).read(dtype)
        rows = jax.tree.map(lambda leaf: leaf[self.outputs.start : self.outputs.stop], whole)
        return dataclasses.replace(rows, axis=-1)


def stays_stacked(config: Mapping[str, Any]) -> bool:
    """Tells whether engines read a model's quantized experts as stacks `[E, K, N]`."""
    return str(config.get("model_type")).startswith(_STACKED_MODEL_TYPES)


def with_experts_apart(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], wanted: Callable[[str], bool]
) -> dict[str, Tensor]:
    """Replaces the stacks of each `wanted` module by `<module>.<e>.{gate,up,down}_proj.weight`."""
    result = dict(tensors)
    if not str(config.get("model_type")).startswith(_SPLIT_MODEL_TYPES):
        return result
    for name in tensors:
        module = name.removesuffix(".weight").removesuffix(f".{GATE_UP}")
        if module.endswith(".experts") and len(tensors[name].shape) == 3 and wanted(module):
            _split(result, module, ".weight" if name.endswith(".weight") else "")
    return result


def _split(tensors: dict[str, Tensor], module: str, suffix: str) -> None:
    gate_up, down = tensors.pop(f"{module}.{GATE_UP}{suffix}"), tensors.pop(f"{module}.{DOWN}{suffix}", None)
    count, rows, columns = gate_up.shape
    if down is not None and down.shape == (count, columns, rows / 2):
        axis, width, hidden = -1, rows // 2, columns
    elif down is not None and down.shape == (count, columns / 2, rows):
        axis, width, hidden = -2, columns // 2, rows
    else:
        found = "is missing" if down is None else f"is {list(down.shape)}"
        raise gate_up.stored.error(f"is {list(gate_up.shape)}, which does not fit: {module}.{DOWN} {found}")

    scales = {
        stack: tensors.pop(f"{module}.{stack}{'.' if suffix else '_'}input_scale", None)
        for stack in (GATE_UP, DOWN)
    }
    for name in tensors:
        if name.startswith((f"{module}.{GATE_UP}", f"{module}.{DOWN}")):
            raise tensors[name].stored.error("lies beside stacked experts, and cannot be split with them")
    for expert in range(count):
        for layer, stack, scale, outputs in (
            ("gate_proj", gate_up, scales[GATE_UP], range(width)),
            ("up_proj", gate_up, scales[GATE_UP], range(width, 2 * width)),
            ("down_proj", down, scales[DOWN], range(hidden)),
        ):
            name = f"{module}.{expert}.{layer}"
            if f"{name}.weight" in tensors:
                raise stack.stored.error(f"and {name}.weight both hold that expert")
            tensors[f"{name}.weight"] = _projection(stack, expert, outputs, axis)
            if isinstance(scale, InputScale):
                tensors[f"{name}.input_scale"] = InputScale(_of(scale.stored, expert, count), scale.divides)


def _projection(stack: Tensor, expert: int, outputs: range, axis: int) -> Tensor:
    count = stack.shape[0]
    matrix = _of(stack.stored, expert, count)
    if isinstance(stack, NVFP4Weight):
        if stack.axis != axis:
            raise stack.stored.error("has its blocks along its outputs, not along its inputs")
        scales = _of(stack.block_scales, expert, count), _of(stack.scale, expert, count)
        return _PackedProjection(
            matrix, *scales, stack.divides, stack.block_size, stack.dtype, axis, outputs=outputs
        )
    return Tensor(matrix.rows(outputs)) if axis == -1 else _DenseProjection(matrix, outputs)


def _of(stored: Stored, expert: int, count: int) -> Stored:
    """Returns one expert's part of a tensor, or a scale that all experts share."""
    if stored.shape[:1] != (count,):
        return stored
    return dataclasses.replace(stored.rows(range(expert, expert + 1)), shape=stored.shape[1:])
