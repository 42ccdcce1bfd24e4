"""An adapter's low-rank updates: merged into a checkpoint's tensors, or attached to a decoder's layers."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4.checkpoint._read import to_device
from jax_nvfp4.checkpoint._safetensors import Stored
from jax_nvfp4.checkpoint._tensors import Tensor
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx._parts import PartAdapter, attach


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """What an adapter adds to one weight: `scale * b @ a`, of `a [rank, K]` and `b [N, rank]`."""

    stored: Stored  # A tensor that it comes from, for errors.
    a: np.ndarray
    b: np.ndarray
    scale: float

    def matrix(self) -> np.ndarray:
        return (self.scale * self.b) @ self.a


@dataclasses.dataclass(frozen=True)
class Updated(Tensor):
    """A dense checkpoint's tensor with an adapter merged in. It keeps the dtype that it is stored in."""

    base: Tensor
    update: Update | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.dtype.itemsize

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        value = cast(np.ndarray, self.base.read(np.dtype(np.float32)))
        value = value + self.update.matrix() if self.update else value
        with np.errstate(over="ignore"):
            value = value.astype(self.stored.dtype if dtype is None else dtype)
        if not np.isfinite(value).all():
            raise self.stored.error(f"is not finite in {value.dtype} once the adapter is merged")
        return value


def attach_updates(updates: Mapping[str, Update], slots: Iterable[Slot]) -> None:
    """Gives a decoder's layers the updates of their tensors, as adapters in float32."""
    for slot in slots:
        # For each part of a joined layer, the update of each expert.
        parts = [[updates.get(name) for name in names] for names in zip(*slot.rows, strict=True)]
        if not (found := [update for part in parts for update in part if update]):
            continue
        if slot.layout is None:
            raise found[0].stored.error("adapts a layer that takes no adapter")
        names = [name.split(".")[-2] for name in slot.rows[0]]
        if len(parts) > 1 and (joined := _joined(parts)):
            parts, names = [joined], [slot.path.split(".")[-2]]
        for i, (name, part) in enumerate(zip(names, parts, strict=True)):
            if any(part):
                adapter = PartAdapter(_on_device(part, slot.stack), sum(slot.widths[:i]))
                attach(slot.layers[0], name, adapter)


def _joined(parts: Sequence[Sequence[Update | None]]) -> list[Update | None] | None:
    """Returns the updates of a whole joined layer, if its parts share their first factors."""
    joined: list[Update | None] = []
    for first, *others in zip(*parts, strict=True):
        if not first or not all(other and other.a is first.a for other in others):
            return None
        joined.append(dataclasses.replace(first, b=np.concatenate([one.b for one in (first, *others)])))
    return joined


def _on_device(updates: Sequence[Update | None], stack: tuple[int, ...]) -> LoRA:
    """Stacks the experts' updates. Those of a lower rank than the highest, or with none, get zeros."""
    found = [update for update in updates if update]
    rank, k, n = max(len(update.a) for update in found), found[0].a.shape[1], len(found[0].b)
    scale = max((update.scale for update in found), key=abs)
    a, b = np.zeros((len(updates), k, rank), np.float32), np.zeros((len(updates), rank, n), np.float32)
    for i, update in enumerate(updates):
        if update:
            a[i, :, : len(update.a)] = update.a.T
            b[i, : len(update.a)] = update.b.T * (update.scale / scale if scale else 1)
    return LoRA(to_device(a if stack else a[0], None), to_device(b if stack else b[0], None), scale)
