"""Writes a checkpoint: its shards, its index and its configs."""

import errno
import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_nvfp4._format.validation import check_option
from jax_nvfp4._swap.report import format_bytes
from jax_nvfp4.checkpoint import _compressed_tensors, _modelopt
from jax_nvfp4.checkpoint._companions import companions_of
from jax_nvfp4.checkpoint._destination import replacing
from jax_nvfp4.checkpoint._encode import encode
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._expert_scales import CONFIG_KEY, write_expert_scales
from jax_nvfp4.checkpoint._folder import CONFIG, INDEX, WEIGHTS, Location, list_tensors
from jax_nvfp4.checkpoint._interpret import interpret
from jax_nvfp4.checkpoint._layers import Layers
from jax_nvfp4.checkpoint._safetensors import DTYPES, FileWriter
from jax_nvfp4.checkpoint._scheme import Scheme, check_metadata, quantization_config, text_config
from jax_nvfp4.checkpoint._tensors import FP8Matrix

MAX_SHARD_BYTES = 5 * 10**9
# Each has `convert`, which gives encoded tensors its names, and `describe`, which makes its configs.
# `holds_fp8_tile` says whether it has a form for FP8 weights with a scale for each such tile.
FORMATS = {"modelopt": _modelopt, "compressed-tensors": _compressed_tensors}

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


def save_checkpoint(
    path: Location,
    tensors: Tensors,
    config: Mapping[str, Any],
    *,
    format: str = "modelopt",
    tokenizer_from: Location | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes tensors, named as `load_checkpoint` names them, as a Hugging Face folder.

    However it is interrupted, `path` holds the whole of the old checkpoint or the whole of the new one.

    Args:
        path: The folder to write. It may exist if it is empty, hidden files aside.
        tensors: A dict, or `(name, tensor)` pairs, which are taken one at a time. An `NVFP4Array` has one
            second-level scale a matrix. It is `[N, K]` and named `<layer>.weight`, or is a stack of experts.
            Engines quantize the input of a layer that has an `input_scale`.
        config: The model's `config.json`. Its `quantization_config` is made from the tensors.
        format: "modelopt" or "compressed-tensors".
        tokenizer_from: A folder or a Hugging Face name. Its tokenizer, processor and generation settings,
            model code and licence are copied. By default those at `path` stay.
        max_shard_bytes: Where a new file begins.
        overwrite: Whether to replace a checkpoint at `path`. Other files in that folder stay.

    Raises:
        FileExistsError: `path` exists, and is neither empty nor a checkpoint that may be overwritten.
        CheckpointError: A tensor has no form in this format.
    """
    check_option("format", format, tuple(FORMATS))
    companions = None if tokenizer_from is None else companions_of(tokenizer_from)
    with replacing(path, companions, overwrite=overwrite) as folder:
        write_model(folder, tensors, config, format, max_shard_bytes)


def write_model(
    folder: Path, tensors: Tensors, config: Mapping[str, Any], format: str, max_shard_bytes: int
) -> None:
    """Writes the weights and the configs into a folder that `replacing` gave."""
    earlier = quantization_config(config)
    config = json.loads(json.dumps(dict(config)))  # A copy, which fails now if it is going to.
    for section in (config, text_config(config)):
        section.pop("quantization_config", None)  # type: ignore[union-attr]
    config.pop(CONFIG_KEY, None)  # type: ignore[attr-defined]

    scheme = Scheme()

    def pairs() -> Iterator[tuple[str, Any]]:
        for name, value in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if isinstance(value, FP8Matrix):
                scheme.fp8_tiles.update([value.tile] if value.is_tiled else [])
                is_held = not value.is_tiled or FORMATS[format].holds_fp8_tile(value.tile)
                if not is_held or value.values.dtype != DTYPES["F8_E4M3"]:
                    value = value.to_float32().astype(value.dtype)
            yield name, value
            del value  # Or it would stay in memory while the next one is made.

    _write_shards(
        folder, FORMATS[format].convert(encode(pairs(), was_quantized=bool(earlier))), max_shard_bytes
    )
    # Described from the files' headers, so that the configs are true and the folder is known to open.
    stored = list_tensors(folder, check_metadata)
    written = interpret(stored, scheme, np.dtype(np.float32))
    layers = Layers.of(written, earlier)
    files = {}
    if layers.quantized:
        config["quantization_config"], files = FORMATS[format].describe(layers)
    if FORMATS[format] is _compressed_tensors:
        config = {**config, **write_expert_scales(folder, stored, written)}
    for name, content in {**files, CONFIG: config}.items():
        (folder / name).write_bytes(json_bytes(content))
    if conflict := layers.conflict():
        warnings.warn(
            f"{conflict}. They are saved exactly, but serving engines run such layers as one. For those, "
            "use `jax-nvfp4 quantize`, or `share_scales` in `quantize_model`.",
            stacklevel=3,
        )


def check_space(folder: Path, nbytes: int, max_shard_bytes: int) -> None:
    """Raises if the disk has no room for `nbytes` of tensors, and for the temporary copy of a shard."""
    needed, space = nbytes + min(nbytes, max_shard_bytes), shutil.disk_usage(folder)
    if space.total and space.free < needed:  # Some network file systems report no size.
        raise OSError(
            errno.ENOSPC,
            f"Writing the checkpoint takes {format_bytes(needed)}, and {format_bytes(space.free)} is free",
        )


def json_bytes(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def _write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], max_shard_bytes: int) -> None:
    writers = [FileWriter(folder / "0.partial")]
    shard_of: dict[str, int] = {}
    try:
        for name, array in tensors:
            if name in shard_of or name == "__metadata__":
                raise CheckpointError(f"the name {name!r} is already taken")
            if writers[-1].nbytes and writers[-1].nbytes + array.nbytes > max_shard_bytes:
                writers[-1].finish()
                writers.append(FileWriter(folder / f"{len(writers)}.partial"))
            writers[-1].add(name, array)
            shard_of[name] = len(writers) - 1
            del array  # Or it would stay in memory while the next one is made.
        writers[-1].finish()
    finally:
        writers[-1].close()

    if len(writers) == 1:
        writers[0].file.rename(folder / WEIGHTS)
        return
    names = [f"model-{i + 1:05}-of-{len(writers):05}.safetensors" for i in range(len(writers))]
    for writer, name in zip(writers, names, strict=True):
        writer.file.rename(folder / name)
    index = {
        "metadata": {"total_size": sum(writer.nbytes for writer in writers)},
        "weight_map": {name: names[shard] for name, shard in sorted(shard_of.items())},
    }
    (folder / INDEX).write_bytes(json_bytes(index))
