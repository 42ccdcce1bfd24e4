"""From a dense folder to an NVFP4 one."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._format.validation import FLOAT_DTYPES, check_option
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._progress import progress_bar, progress_callback
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4._swap.report import LayerReport, Report
from jax_nvfp4.checkpoint import CheckpointError, save_checkpoint
from jax_nvfp4.checkpoint._folder import CONFIG, Location
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import FP8Weight, NVFP4Weight
from jax_nvfp4.checkpoint._write import MAX_SHARD_BYTES, check_destination, fused_group
from jax_nvfp4.models._load import load, slots_of_decoder
from jax_nvfp4.models._save import save
from jax_nvfp4.nnx import quantize_model

_HEAD = "lm_head"
# Rows are quantized this many values at a time, which bounds the working memory.
_VALUES_PER_STEP = 2**23


def quantize_checkpoint(
    path_or_repo: Location,
    out: Location,
    *,
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    exclude: Patterns = None,
    head: bool = False,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
    progress: bool = True,
) -> Report:
    """Writes a ModelOpt-format copy of a dense model, with its layers named `*_proj` in NVFP4.

    q/k/v share one second-level scale, and so do gate/up. Without calibration, one tensor is in memory at a
    time, and any architecture will do.

    Args:
        path_or_repo: A folder or a Hugging Face name.
        out: The folder to create.
        method: "mse" or "absmax".
        calibration: Batches of token ids, for `quantize_model`. The model is then loaded whole.
        exclude: Patterns, as for `quantize_model`, of the checkpoint's layers that stay dense.
        head: Whether to quantize an untied `lm_head` too.
        max_shard_bytes, overwrite: As for `save_checkpoint`.
        progress: Whether to show progress bars.
    """
    check_option("method", method, specification.METHODS)
    check_destination(out, overwrite)
    checkpoint = Checkpoint(path_or_repo)
    if checkpoint.folder.resolve().is_relative_to(Path(out).expanduser().resolve()):
        raise ValueError(
            f"Writing {out} would destroy the model that is being quantized. Choose another folder."
        )
    if not checkpoint.config:
        raise CheckpointError(f"{checkpoint.folder / CONFIG} is missing or empty")
    lines = _choose_layers(checkpoint, method, exclude, head)
    chosen = {f"{line.path}.weight" for line in lines if line.method}
    if not chosen:
        raise CheckpointError(f"{checkpoint.folder} has no layer named *_proj left to quantize")
    options: dict[str, Any] = {
        "tokenizer_from": checkpoint.folder,
        "overwrite": overwrite,
        "max_shard_bytes": max_shard_bytes,
    }

    if calibration is None:
        with progress_bar("Quantizing", checkpoint.nbytes, "B", enabled=progress) as bar:
            save_checkpoint(
                out, _stream(checkpoint, chosen, method, bar.update), checkpoint.config, **options
            )
        return Report(tuple(lines))

    # A CPU computes in float32 anyway, and is quicker when it need not convert.
    model = load(
        path_or_repo, dtype=jnp.float32 if jax.default_backend() == "cpu" else None, progress=progress
    )
    paths = [
        slot.path.rpartition(".")[0] for slot in slots_of_decoder(model) if chosen.issuperset(slot.names)
    ]
    include = re.compile(f"^({'|'.join(map(re.escape, paths))})$")
    with progress_callback("Calibrating", enabled=progress) as advance:
        report = quantize_model(
            model, include=include, method=method, calibration=calibration, progress=advance
        )
    save(model, out, dtype=checkpoint.dtype, **options)
    return report


def _choose_layers(checkpoint: Checkpoint, method: str, exclude: Patterns, head: bool) -> list[LayerReport]:
    """A line for each matrix: what it will take in NVFP4, or why it stays dense."""
    matrices = {}
    for name, tensor in checkpoint.items():
        if isinstance(tensor, NVFP4Weight | FP8Weight):
            raise tensor.stored.error("is already quantized; start from the unquantized model")
        if len(tensor.shape) > 1:
            matrices[name] = tensor.stored
    if head and f"{_HEAD}.weight" not in matrices:
        raise ValueError(
            f"{checkpoint.folder} has no {_HEAD} to quantize: its head is tied to the embedding."
        )
    selection = Selection.of(None, exclude, [name.removesuffix(".weight") for name in matrices])

    lines = []
    for name, stored in matrices.items():
        layer = name.removesuffix(".weight")
        is_linear = len(stored.shape) == 2 and layer != name and stored.size > 0
        if not is_linear or not (layer.endswith("_proj") or (head and layer == _HEAD)):
            reason: str | None = "not a projection"
        elif stored.shape[1] % BLOCK_SIZE:
            reason = f"K is no multiple of {BLOCK_SIZE}"
        elif stored.dtype not in FLOAT_DTYPES:
            raise stored.error(f"is {stored.describe()}, which cannot be quantized")
        else:  # Engines need the layers that they fuse to be of one kind.
            reason = selection.reason_to_skip(fused_group(layer))
        if reason:
            lines.append(LayerReport.of_skipped(layer, stored, reason))
        else:
            packed_bytes = stored.size // 2 + stored.size // BLOCK_SIZE + 4
            lines.append(LayerReport(layer, stored.shape, stored.nbytes, packed_bytes, method))
    return lines


def _stream(
    checkpoint: Checkpoint, chosen: set[str], method: str, advance: Callable[[int], Any]
) -> Iterator[tuple[str, np.ndarray | NVFP4Array]]:
    """Every tensor, with the `chosen` ones quantized. `advance` is told the bytes consumed."""

    @functools.cache
    def largest_magnitude(name: str) -> np.float32:
        stored = checkpoint[name].stored
        largest = np.max([np.abs(rows.astype(np.float32)).max() for rows in _in_steps(stored.read())])
        if not np.isfinite(largest):
            raise stored.error("holds a NaN or an infinity")
        return largest

    def quantized(name: str) -> NVFP4Array:
        group = {f"{layer}.weight" for layer in fused_group(name.removesuffix(".weight"))} & chosen
        scale = specification.second_level_scale(max(map(largest_magnitude, group)), method)
        parts = [
            jax.device_get(quantize(rows, axis=-1, method=method, scale=scale))
            for rows in _in_steps(checkpoint[name].stored.read())
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    for name, tensor in checkpoint.items():
        yield name, quantized(name) if name in chosen else tensor.read(None)
        advance(tensor.nbytes)


def _in_steps(matrix: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _VALUES_PER_STEP // matrix.shape[1])
    return (matrix[start : start + rows] for start in range(0, len(matrix), rows))
