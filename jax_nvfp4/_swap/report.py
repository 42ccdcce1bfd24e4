"""What a swap did to each layer."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax

_REASONS_SHOWN = 20

NOT_CALIBRATED = "calibration never reached it as a whole matrix outside shard_map"


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer's line.

    Attributes:
        path: Where the layer lies in the model.
        shape: The dense weight's shape.
        bytes_before: The weight's size before the swap.
        bytes_after: Its size now.
        method: "mse", "absmax" or "gptq", or `None` if the layer was skipped.
        error: The relative L2 error of the weights. `None` if the layer was skipped or has no values yet.
        note: Why the layer was skipped, or why calibration fell back to `method`.
    """

    path: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    method: str | None = None
    error: float | None = None
    note: str = ""

    @classmethod
    def of_skipped(cls, path: str, dense: Any, reason: str) -> "LayerReport":
        return cls(path, tuple(dense.shape), tree_bytes(dense), tree_bytes(dense), note=reason)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Every layer that a swap looked at. It prints as a table."""

    layers: tuple[LayerReport, ...]
    note: str = ""

    @property
    def swapped(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.method)

    @property
    def skipped(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if not layer.method)

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "shape", "before", "after", "error", "method"), *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths, strict=True)
            )
            for row in rows
        ]
        total = (
            f"{len(self.swapped)} swapped, {len(self.skipped)} skipped: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        )
        return "\n".join(line.rstrip() for line in (*lines, total, self.note) if line)


def nothing_packed(lines: Iterable[LayerReport]) -> ValueError:
    """Makes the error of a swap that would pack nothing. It gives the first layers' reasons."""
    reasons = [f"\n  {line.path or '(the model)'}: {line.note}" for line in lines]
    more = f"\n  and {len(reasons) - _REASONS_SHOWN} more" if len(reasons) > _REASONS_SHOWN else ""
    found = "".join(reasons[:_REASONS_SHOWN]) + more or " The model holds no matrix of weights."
    return ValueError(f"Nothing would be packed in NVFP4.{found}")


def tree_bytes(tree: Any) -> int:
    """The size of a tree's arrays, which may be abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _cells(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.path or "(the model)",
        "x".join(map(str, layer.shape)),
        format_bytes(layer.bytes_before),
        format_bytes(layer.bytes_after),
        "" if layer.error is None else f"{layer.error:.1%}",
        ": ".join(filter(None, (layer.method or "skipped", layer.note))),
    )
