"""Quantizes a dense checkpoint into an NVFP4 one."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import BLOCK_SIZE, NVFP4Array
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._progress import progress_bar, progress_callback
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.report import LayerReport, Report
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._choose import Choice, choose
from jax_nvfp4.checkpoint._companions import companions_of
from jax_nvfp4.checkpoint._destination import check_source_survives, replacing
from jax_nvfp4.checkpoint._encode import input_scale_name
from jax_nvfp4.checkpoint._engines import layer_of
from jax_nvfp4.checkpoint._folder import CONFIG, Location
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import Tensor
from jax_nvfp4.checkpoint._write import FORMATS, MAX_SHARD_BYTES, check_space, write_model
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import FAMILIES
from jax_nvfp4.models._load import load, slots_of_decoder
from jax_nvfp4.models._merged import reaching, read_base_scales, with_base_scales
from jax_nvfp4.models._save import packed_tensors
from jax_nvfp4.nnx import PackedParam, quantize_model
from jax_nvfp4.nnx._merging import pack_merged

# Rows are quantized this many values at a time, which bounds the working memory.
_VALUES_PER_STEP = 2**23


def quantize_checkpoint(
    path_or_repo: Location,
    out: Location,
    *,
    format: str = "modelopt",
    method: str = "mse",
    calibration: Iterable[Any] | None = None,
    quantize_x: bool = False,
    exclude: Patterns = None,
    head: bool = False,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
    progress: bool = True,
) -> Report:
    """Writes a copy of a dense model, with the linear layers of its decoder in NVFP4.

    Layers that serving engines join share one second-level scale. Without calibration, one tensor is in
    memory at a time, and the architecture need not be one that `load` runs.

    Args:
        path_or_repo: A folder or a Hugging Face name.
        out: The folder to write.
        format: "modelopt" or "compressed-tensors".
        method: "mse" or "absmax".
        calibration: Batches of token ids, for `quantize_model`. The model is then loaded whole.
        quantize_x: Whether engines should quantize activations to 4 bits too. It needs `calibration`.
        exclude: Patterns, as for `quantize_model`, of the checkpoint's layers that stay dense.
        head: Whether to quantize an untied `lm_head` too.
        max_shard_bytes, overwrite: As for `save_checkpoint`.
        progress: Whether to show progress bars.

    Raises:
        CheckpointError: A matrix of the decoder is neither a known linear layer nor excluded.
    """
    check_option("format", format, tuple(FORMATS))
    check_option("method", method, specification.METHODS)
    check_option("quantize_x", quantize_x, (False, True))
    if quantize_x and calibration is None:
        raise ValueError("quantize_x (--quantize-x) needs calibration, to find the activations' scales.")
    checkpoint = Checkpoint(path_or_repo)
    if not checkpoint.config:
        raise CheckpointError(f"{checkpoint.folder / CONFIG} is missing or empty")
    if calibration is not None:
        calibration = _within_context(
            calibration, Config.from_dict(checkpoint.config, checkpoint.folder / CONFIG)
        )
    check_source_survives(checkpoint.folder, out)
    bases = read_base_scales(checkpoint)

    with replacing(out, companions_of(checkpoint.location), overwrite=overwrite) as folder:
        family = FAMILIES.get(str(checkpoint.config.get("model_type")))
        choice = choose(checkpoint, exclude, head, family.joins.values() if family else ())
        report = _report(choice, method)
        check_space(folder, report.bytes_after, max_shard_bytes)
        calibrated: dict[str, Any] = {}
        if calibration is not None:
            report, calibrated = _calibrate(checkpoint, choice, calibration, method, quantize_x, progress)
        total = sum(tensor.nbytes for tensor in choice.tensors.values())
        with progress_bar("Quantizing", total, "B", enabled=progress) as bar:
            tensors = _stream(choice, calibrated, bases, method, bar.update)
            still_dense = {name: scale for name, scale in bases.items() if choice.left_dense.get(name)}
            write_model(
                folder, tensors, with_base_scales(checkpoint.config, still_dense), format, max_shard_bytes
            )
    return report


def _within_context(batches: Iterable[Any], config: Config) -> Iterator[Any]:
    for batch in batches:
        if (length := np.shape(jax.tree.leaves(batch)[0])[-1:]) > (config.context_length,):
            raise ValueError(
                f"A calibration window has {length[0]} tokens; the context holds {config.context_length}."
            )
        yield batch


def _report(choice: Choice, method: str) -> Report:
    """Lists each matrix with the bytes that it will take, and why it stays dense if it does."""
    lines = []
    for name, reason in choice.left_dense.items():
        tensor = choice.tensors[name]
        size = math.prod(tensor.shape)
        after = tensor.nbytes if reason else size // 2 + size // BLOCK_SIZE + 4
        used = None if reason else method
        lines.append(LayerReport(layer_of(name), tensor.shape, tensor.nbytes, after, used, note=reason or ""))
    return Report(tuple(lines))


def _calibrate(
    checkpoint: Checkpoint,
    choice: Choice,
    batches: Iterable[Any],
    method: str,
    quantize_x: bool,
    progress: bool,
) -> tuple[Report, dict[str, Any]]:
    """Runs the model on `batches`, and returns the chosen layers' tensors as GPTQ quantizes them."""
    # A CPU computes in float32 anyway, and is quicker when it need not convert.
    dtype = jnp.float32 if jax.default_backend() == "cpu" else None
    model, chosen = load(checkpoint.location, dtype=dtype, progress=progress), set(choice.packed)
    paths = [
        slot.path.rpartition(".")[0] for slot in slots_of_decoder(model) if chosen.issuperset(slot.names)
    ]
    include = re.compile(f"^({'|'.join(map(re.escape, paths))})$")
    with progress_callback("Calibrating", enabled=progress) as advance:
        report = quantize_model(model, include=include, method=method, calibration=batches, progress=advance)
    packed = (slot for slot in slots_of_decoder(model) if isinstance(slot.holder, PackedParam))
    return report, dict(pair for slot in packed for pair in packed_tensors(slot, quantize_x))


def _stream(
    choice: Choice,
    calibrated: dict[str, Any],
    bases: dict[str, float],
    method: str,
    advance: Callable[[int], Any],
) -> Iterator[tuple[str, Any]]:
    """Yields every tensor, with the chosen ones quantized.

    `bases` is what `read_base_scales` gives, and `advance` is told the bytes consumed.
    """
    chosen = set(choice.packed)
    # Scales that an earlier quantization left behind would make engines quantize activations.
    stale = set(map(input_scale_name, chosen))

    @functools.cache
    def largest_magnitude(name: str) -> np.float32:
        tensor = choice.tensors[name]
        largest = np.max([np.abs(rows.astype(np.float32)).max() for rows in _in_steps(tensor)])
        if not np.isfinite(largest):
            raise tensor.stored.error("holds a NaN or an infinity")
        return largest

    def quantized(name: str, scale: Any) -> NVFP4Array:
        tensor = choice.tensors[name]
        if name in bases and len(tensor.shape) == 2:
            layout = Layout(tensor.shape, contracting=(1,))
            if merged := pack_merged(jnp.asarray(tensor.read(None)), layout, scale, method):
                return jax.device_get(merged[0])
        parts = [
            jax.device_get(quantize(rows, axis=-1, method=method, scale=scale)) for rows in _in_steps(tensor)
        ]
        weight = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        if len(tensor.shape) == 2:
            return weight
        return jax.tree.map(lambda leaf: leaf.reshape(tensor.shape[0], -1, *leaf.shape[1:]), weight).T

    for name, tensor in choice.tensors.items():
        if name in chosen and name not in calibrated:
            # A layer that the decoder never runs takes the scales of one that engines join it with.
            if sibling := next((other for other in choice.joined(name) if other in calibrated), None):
                scale = calibrated[sibling].scale_bits[0].view(np.float32)
                if input_scale_name(sibling) in calibrated:
                    yield input_scale_name(name), calibrated[input_scale_name(sibling)]
            else:
                largest = max(map(largest_magnitude, choice.joined(name)))
                if base := max(bases.get(other, 0) for other in choice.joined(name)):
                    scale = reaching(base, float(largest))
                else:
                    scale = specification.second_level_scale(largest, method)
            yield name, quantized(name, scale)
        elif name not in calibrated and name not in stale:
            yield name, tensor.read(None)
        advance(tensor.nbytes)
    yield from calibrated.items()


def _in_steps(tensor: Tensor) -> Iterator[np.ndarray]:
    """Reads a matrix `[N, K]`, or each expert of a stack `[E, K, N]` in turn, as runs of rows `[n, K]`."""
    is_stack = len(tensor.shape) == 3
    for i in range(tensor.shape[0] if is_stack else 1):
        matrix: Any = tensor.stored.rows(range(i, i + 1)).read()[0].T if is_stack else tensor.read(None)
        rows = max(1, _VALUES_PER_STEP // matrix.shape[1])
        yield from (matrix[start : start + rows] for start in range(0, len(matrix), rows))
