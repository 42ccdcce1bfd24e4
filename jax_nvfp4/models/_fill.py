"""Fills any NNX model from a checkpoint, through a mapping of layer names."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._progress import progress_bar
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import Location
from jax_nvfp4.checkpoint._read import Checkpoint, to_device
from jax_nvfp4.checkpoint._tensors import ATTENTION_SCALES, NVFP4Weight, Tensor, is_float, split_name
from jax_nvfp4.models._fp8 import fits_fp8, read_fp8
from jax_nvfp4.models._slots import Slot, Source, slots_of
from jax_nvfp4.nnx import PackedParam, set_weight
from jax_nvfp4.nnx._fp8 import FP8Param
from jax_nvfp4.nnx._graph import replace_child
from jax_nvfp4.nnx._layers import install, param_of
from jax_nvfp4.nnx._placement import dense_sharding

Names = Mapping[str, Source] | Callable[[str], Source]

# Tensors that change nothing here. Rotary frequencies are computed from the config.
_IGNORED_SUFFIXES = (*ATTENTION_SCALES, "input_scale", "inv_freq")


def fill(
    model: nnx.Module,
    path_or_repo: Location,
    names: Names | None = None,
    *,
    ignore: Patterns = None,
    progress: bool = True,
) -> None:
    """Gives a concrete or abstract model a checkpoint's weights, in place, keeping its dtypes and shardings.

    Layers end up as they are stored, NVFP4 or dense, whether or not they were swapped before. FP8 weights
    become dense, except in layers that are FP8 already. Every name and shape is checked before the first
    layer changes. LoRA adapters are left alone.

    Args:
        model: Any NNX model.
        path_or_repo: A folder or a Hugging Face name.
        names: From a layer's dotted path to its name in the checkpoint: a function, or a dict in which each
            `*` of a key stands for the same text in the value. Other layers keep their paths. A tuple of
            names is joined along the outputs, a list is stacked on a new first axis, and `None` leaves the
            layer as it is.
        ignore: Patterns, as for `quantize_model`, of the checkpoint's tensors that may stay unused.
        progress: Whether to show a progress bar.

    Raises:
        CheckpointError: A tensor is missing, has the wrong shape, or would change the result and is unused.
    """
    rename = names if callable(names) else _wildcard_mapping(names or {})
    checkpoint = Checkpoint(path_or_repo)
    selection = Selection.of(None, ignore, list(checkpoint))
    fill_from(model, checkpoint, rename, lambda name: bool(selection.reason_to_skip([name])), False, progress)


def fill_from(
    model: nnx.Module,
    checkpoint: Checkpoint,
    rename: Callable[[str], Source],
    may_stay_unused: Callable[[str], bool],
    keep_fp8: bool,
    progress: bool,
) -> None:
    """Does the work of `fill`, on an open checkpoint."""
    loads = [_Load.plan(slot, checkpoint) for slot in slots_of(model, rename)]
    used = {name for load in loads for name in load.names}
    unused = [
        name
        for name in checkpoint
        if name not in used and split_name(name)[1] not in _IGNORED_SUFFIXES and not may_stay_unused(name)
    ]
    if unused:
        others = f" (nor for {len(unused) - 1} more, up to {unused[-1]!r})" if len(unused) > 1 else ""
        raise checkpoint[unused[0]].stored.error(
            f"would change the result, but the model has no place for it{others}"
        )

    with progress_bar("Loading", sum(load.nbytes for load in loads), "B", enabled=progress) as bar:
        for load in loads:
            with jax.transfer_guard_host_to_device("allow"):  # These transfers are what was asked for.
                load.run(keep_fp8)
            bar.update(load.nbytes)


def _wildcard_mapping(names: Mapping[str, Source]) -> Callable[[str], Source]:
    def expand(source: Source, parts: tuple[str, ...]) -> Any:
        if isinstance(source, str):
            remaining = iter(parts)
            return re.sub(r"\*", lambda _: next(remaining, "*"), source)
        return source and type(source)(expand(item, parts) for item in source)

    def rename(path: str) -> Source:
        if path in names:
            return names[path]
        for pattern, source in names.items():
            if match := re.fullmatch(re.escape(pattern).replace(r"\*", "(.*)"), path):
                return expand(source, match.groups())
        return path

    return rename


@dataclasses.dataclass(frozen=True)
class _Load:
    """A slot whose tensors have been found and fit it."""

    slot: Slot
    checkpoint: Checkpoint

    @classmethod
    def plan(cls, slot: Slot, checkpoint: Checkpoint) -> "_Load":
        for name in slot.names:
            if name not in checkpoint:
                raise CheckpointError(f"{checkpoint.folder} has no tensor {name!r}, which {slot.path} needs")
        load = cls(slot, checkpoint)
        for row in slot.rows:
            load._check_shapes([checkpoint[name] for name in row])
        if isinstance(slot.holder, PackedParam) and slot.holder.lora_a is not None and not load.is_packed:
            raise ValueError(f"{slot.path} is dense in the checkpoint; exclude it when adding adapters.")
        return load

    @property
    def names(self) -> list[str]:
        return self.slot.names + [
            name for name in self._sibling_names(self.slot.names, "pre_quant_scale") if name
        ]

    @property
    def is_packed(self) -> bool:
        tensors = (self.checkpoint[name] for name in self.slot.names)
        return self.slot.layout is not None and all(isinstance(tensor, NVFP4Weight) for tensor in tensors)

    @property
    def nbytes(self) -> int:
        return sum(self.checkpoint[name].nbytes for name in self.slot.names)

    def _sibling_names(self, names: Iterable[str], suffix: str) -> list[str | None]:
        """Returns the name of each weight's `suffix` tensor, or `None` where it has none."""
        applies = self.slot.layout is not None and not isinstance(self.slot.layers[0], nnx.Embed)
        wanted = (split_name(name)[0] + suffix for name in names)
        return [name if applies and name in self.checkpoint else None for name in wanted]

    def _check_shapes(self, parts: list[Tensor]) -> None:
        slot, shapes = self.slot, [part.shape for part in parts]
        joined = shapes[0]
        if len(parts) > 1 and all(shape and shape[1:] == joined[1:] for shape in shapes):
            joined = (sum(shape[0] for shape in shapes), *joined[1:])
        elif len(parts) > 1:
            joined = (-1,)
        given = (*slot.stack, *joined)
        # A bias or scale may have its one axis split, as in `LinearGeneral`.
        is_split_vector = (
            slot.layout is None and len(joined) == 1 and slot.shape[: len(slot.stack)] == slot.stack
        )
        if given != slot.shape and not (is_split_vector and math.prod(given) == math.prod(slot.shape)):
            others = "".join(f" and {part.stored.name!r} {list(part.shape)}" for part in parts[1:])
            stacked = f", stacked {slot.stack[0]} times" if slot.stack else ""
            raise parts[0].stored.error(
                f"is {list(shapes[0])}{others}{stacked}, but {slot.path} needs {list(slot.shape)}"
            )
        for part in parts:
            if not isinstance(part, NVFP4Weight) and not is_float(part.stored.dtype):
                raise part.stored.error(
                    f"is {part.stored.describe()}, but {slot.path} needs floating-point values"
                )
        for name in filter(
            None, self._sibling_names((part.stored.name for part in parts), "pre_quant_scale")
        ):
            if self.checkpoint[name].shape != slot.shape[-1:]:
                raise self.checkpoint[name].stored.error(f"must have shape {list(slot.shape[-1:])}")

    def run(self, keep_fp8: bool) -> None:
        slot = self.slot
        if isinstance(slot.holder, FP8Param):
            keep_fp8, slot.holder = True, slot.holder.abstract_param()
            install(slot.layers[0], slot.holder)
        if keep_fp8 and fits_fp8(slot, self.checkpoint):
            slot.holder = read_fp8(slot, self.checkpoint, _sharding_of(slot.holder.get_raw_value()))
            install(slot.layers[0], slot.holder)
            return
        if self.is_packed:
            self._install_packed()
            return
        value = self._gather(lambda row: _join([self._read_dense(name) for name in row]))
        value = np.asarray(value.reshape(slot.shape) if slot.layout is None else slot.layout.unfold(value))
        if isinstance(slot.holder, PackedParam):
            self._install_dense(value)
        else:
            slot.holder.set_raw_value(to_device(value, _sharding_of(slot.holder.get_raw_value())))

    def _gather(self, read_row: Callable[[tuple[str, ...]], Any]) -> Any:
        """Reads the slot's one row, or stacks all its rows without holding each twice."""
        first = read_row(self.slot.rows[0])
        if not self.slot.stack:
            return first
        stack = jax.tree.map(lambda leaf: np.empty((*self.slot.stack, *leaf.shape), leaf.dtype), first)
        for i, row in enumerate(self.slot.rows):
            jax.tree.map(
                lambda whole, leaf, i=i: whole.__setitem__(i, leaf), stack, read_row(row) if i else first
            )
        return stack

    def _read_dense(self, name: str) -> np.ndarray:
        [smoothing] = self._sibling_names([name], "pre_quant_scale")
        value = self.checkpoint[name].read(np.dtype(np.float32) if smoothing else self.slot.dtype)
        if isinstance(value, NVFP4Array):
            value = np.asarray(dequantize(value))
        if smoothing:
            value = value * self.checkpoint[smoothing].read(None)
        return value.astype(self.slot.dtype, copy=False)

    def _read_pre_quant_scale(self, row: tuple[str, ...]) -> np.ndarray:
        ones = np.ones(self.slot.shape[-1], np.float32)
        scales = [
            ones * self.checkpoint[n].read(None) if n else ones
            for n in self._sibling_names(row, "pre_quant_scale")
        ]
        if any((scale != scales[0]).any() for scale in scales):
            raise self.checkpoint[row[0]].stored.error(
                f"cannot be joined with {row[1:]}: their pre_quant_scale differs"
            )
        return scales[0]

    def _read_input_scale(self, row: tuple[str, ...]) -> np.ndarray:
        """Reads the largest of the joined layers' scales, which clips least, or 0 if one has none."""
        scales = [
            np.max(self.checkpoint[n].read(None)) if n else 0 for n in self._sibling_names(row, "input_scale")
        ]
        return np.asarray(max(scales) if min(scales) > 0 else 0, np.float32)

    def _install_packed(self) -> None:
        slot, layer = self.slot, self.slot.layers[0]
        weight = self._gather(lambda row: _join([self.checkpoint[name].read(slot.dtype) for name in row]))
        input_scale = self._gather(self._read_input_scale)
        # Exporters write 0 or infinity for an expert that calibration never reached. It takes the largest
        # scale of the others, which clips least.
        usable = (input_scale >= np.finfo(np.float32).tiny) & np.isfinite(input_scale)
        input_scale = np.where(usable, input_scale, input_scale.max(where=usable, initial=0))
        smoothed = any(self._sibling_names(slot.names, "pre_quant_scale"))
        set_weight(
            layer,
            weight,
            input_scale=input_scale if usable.any() else None,
            pre_quant_scale=self._gather(self._read_pre_quant_scale) if smoothed else None,
        )
        kernel = param_of(layer)
        for variable in (kernel.codes, kernel.block_scales, kernel.scale_bits):
            leaf = variable.get_raw_value()
            variable.set_raw_value(
                to_device(leaf, None) if isinstance(leaf, np.ndarray) else leaf.block_until_ready()
            )
        for sharer in () if kernel.is_raw else slot.layers[1:]:
            install(sharer, kernel)
        slot.holder = kernel

    def _install_dense(self, value: np.ndarray) -> None:
        old = self.slot.holder
        sharding = _sharding_of(old.codes.get_raw_value())
        if isinstance(sharding, jax.sharding.NamedSharding):
            dense: Any = dense_sharding(old.codes, old.layout, old.origin)
            sharding = sharding.update(spec=dense.spec)
        self.slot.holder = old.as_param(to_device(value, sharding))
        for layer in self.slot.layers:
            if old.is_raw:
                replace_child(layer, old, self.slot.holder)
            else:
                install(layer, self.slot.holder)


def _join(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _sharding_of(array: Any) -> jax.sharding.Sharding | None:
    """Returns the sharding for the replacement of `array`. `None` leaves it on the default device."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return sharding if getattr(array, "committed", False) else None
    if isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return None if sharding.mesh.empty else sharding.update(mesh=jax.sharding.get_mesh())
    return sharding
