"""Quantizes a dense checkpoint into an NVFP4 one."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format import specification
from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.validation import check_option
from jax_nvfp4._progress import progress_bar, progress_callback
from jax_nvfp4._swap.patterns import Patterns
from jax_nvfp4._swap.report import LayerReport, Report
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._choose import Choice, choose
from jax_nvfp4.checkpoint._companions import companions_of
from jax_nvfp4.checkpoint._destination import check_replaceable, check_source_survives, replacing
from jax_nvfp4.checkpoint._engines import layer_of
from jax_nvfp4.checkpoint._folder import CONFIG, Location
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import NVFP4Weight
from jax_nvfp4.checkpoint._write import FORMATS, MAX_SHARD_BYTES, check_space, write_model
from jax_nvfp4.models._adapter import Adapter
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import FAMILIES
from jax_nvfp4.models._load import load, load_from, read_config, slots_of_decoder
from jax_nvfp4.models._merged import read_base_scales, with_base_scales
from jax_nvfp4.models._quantize_tensors import quantized_tensors
from jax_nvfp4.models._save import packed_tensors, save
from jax_nvfp4.nnx import PackedParam, merge_lora, quantize_model


def quantize_checkpoint(
    path_or_repo: Location,
    out: Location,
    *,
    adapter: Location | None = None,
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
        adapter: A PEFT folder or Hugging Face name, to merge. With one, the model may be in NVFP4 already.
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
    bases, opened = read_base_scales(checkpoint), None
    if adapter is not None:
        opened = Adapter.open(adapter, checkpoint, read_config(checkpoint))
        if opened.unused:
            raise opened.unused[0].error("is outside the language model, where no adapter can be merged")
        if any(isinstance(tensor, NVFP4Weight) for tensor in checkpoint.values()):
            if calibration is not None or exclude is not None or head:
                raise ValueError(
                    f"{checkpoint.folder} is in NVFP4, so calibration, exclude and head do not apply."
                )
            check_replaceable(out, companions_of(checkpoint.location), overwrite=overwrite)
            model = load(checkpoint.location, adapter=adapter, progress=progress)
            report = merge_lora(model, method=method)
            save(model, out, format=format, max_shard_bytes=max_shard_bytes, overwrite=overwrite)
            return report
        checkpoint = opened.apply(checkpoint, merge=True)

    with replacing(out, companions_of(checkpoint.location), overwrite=overwrite) as folder:
        family = FAMILIES.get(str(checkpoint.config.get("model_type")))
        choice = choose(checkpoint, exclude, head, family.joins.values() if family else ())
        report = _report(choice, method)
        check_space(folder, report.bytes_after, max_shard_bytes)
        calibrated: dict[str, Any] = {}
        if calibration is not None:
            source = Checkpoint(checkpoint.location, experts_apart=True)
            source = opened.apply(source, merge=True) if opened else source
            report, calibrated = _calibrate(source, choice, calibration, method, quantize_x, progress)
        total = sum(tensor.nbytes for tensor in choice.tensors.values())
        with progress_bar("Quantizing", total, "B", enabled=progress) as bar:
            tensors = quantized_tensors(choice, calibrated, bases, method, bar.update)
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
    model, chosen = load_from(checkpoint, dtype, None, None, False, progress), set(choice.packed)
    paths = [
        slot.path.rpartition(".")[0] for slot in slots_of_decoder(model) if chosen.issuperset(slot.names)
    ]
    include = re.compile(f"^({'|'.join(map(re.escape, paths))})$")
    with progress_callback("Calibrating", enabled=progress) as advance:
        report = quantize_model(model, include=include, method=method, calibration=batches, progress=advance)
    packed = (slot for slot in slots_of_decoder(model) if isinstance(slot.holder, PackedParam))
    return report, dict(pair for slot in packed for pair in packed_tensors(slot, quantize_x))
