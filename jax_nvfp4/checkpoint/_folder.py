"""A model folder: where it is, its JSON files, and which files hold its tensors."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._safetensors import Stored, read_header

Location = str | os.PathLike[str]

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What goes with a model whatever its weights are: fetched from the hub, and copied into a quantized folder.
COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
)
MAX_JSON_BYTES = 256 * 2**20

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(path_or_repo: Location) -> Path:
    """The folder itself or, for a string `owner/name` that is no folder, the download of its small files."""
    folder = Path(path_or_repo).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{folder} is a file; give the folder that holds {CONFIG} and the weights")
    if isinstance(path_or_repo, str) and _HUB_NAME.fullmatch(path_or_repo):
        return _download(path_or_repo, [CONFIG, QUANT_CONFIG, INDEX, *COMPANIONS])
    raise FileNotFoundError(f"{folder} is neither a folder nor a Hugging Face name of the form owner/name")


def fetch_weights(path_or_repo: Location, folder: Path) -> None:
    """Completes the folder that `locate` gave. It is a step apart so that a model can be refused first."""
    if Path(path_or_repo).expanduser() != folder:
        files = sorted(set(_read_index(folder).values())) if (folder / INDEX).exists() else [WEIGHTS]
        _download(str(path_or_repo), files, revision=folder.name)


def _download(repo: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Shows nothing for files that are already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})

    try:
        return Path(snapshot_download(repo, allow_patterns=files, revision=revision, tqdm_class=LateBar))
    except OSError as error:
        raise OSError(f"{repo} is not a folder here, and downloading it failed: {error}") from error


def read_json(file: Path) -> dict[str, Any]:
    """The JSON object in a file; an empty one if there is no such file."""
    if not file.exists():
        return {}
    if not file.is_file() or file.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{file} is not a regular file of at most {MAX_JSON_BYTES >> 20} MiB")
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} must hold a JSON object, not {value!r:.40}")
    return value


def _read_index(folder: Path) -> dict[str, str]:
    index = folder / INDEX
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise CheckpointError(f"{index} has no weight_map from tensor names to files")
    for name, shard in shard_of.items():
        if not isinstance(shard, str) or not shard.endswith(".safetensors"):
            raise CheckpointError(f"{index} puts tensor {name!r} in {shard!r}, which is no safetensors file")
        # By name only, since the hub's cache is made of links that lead out of the folder.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{index} puts tensor {name!r} in {shard!r}, outside the folder")
    return shard_of


def list_tensors(folder: Path, check_metadata: Callable[[Path, dict[str, Any]], None]) -> dict[str, Stored]:
    """Every tensor of `model.safetensors`, or else of the index's shards. Only headers are read."""
    if (folder / WEIGHTS).is_file():
        return _read_files([folder / WEIGHTS], check_metadata)
    if not (folder / INDEX).exists():
        raise CheckpointError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin, .pt) are never read"
        )

    shard_of = _read_index(folder)
    first_tensor = {shard: name for name, shard in reversed(shard_of.items())}
    for shard, name in first_tensor.items():
        if not os.path.isfile(folder / shard):
            raise CheckpointError(f"{folder / shard} is missing; {INDEX} puts tensor {name!r} in it")
    tensors = _read_files(sorted({folder / shard for shard in first_tensor}), check_metadata)
    for name, shard in shard_of.items():
        if name not in tensors:
            raise CheckpointError(f"{folder / shard} has no tensor {name!r}, though {INDEX} says so")
    return tensors


def _read_files(
    files: Iterable[Path], check_metadata: Callable[[Path, dict[str, Any]], None]
) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        found, metadata = read_header(file)
        check_metadata(file, metadata)
        for name in sorted(found.keys() & tensors.keys()):
            raise found[name].error(f"is also in {tensors[name].file.name}")
        tensors |= found
    return tensors
