"""A model folder: where it is, its JSON files, and which files hold its tensors."""

import glob
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_nvfp4.checkpoint import _hub
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._safetensors import Stored, read_header
from jax_nvfp4.checkpoint._staging import finish_interrupted_move

Location = str | os.PathLike[str]

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
MAX_JSON_BYTES = 256 * 2**20


def locate(path_or_repo: Location, patterns: Iterable[str] = TOKENIZER_FILES) -> Path:
    """Returns a model's folder. Of a string `owner/name[@revision]` that is none, it fetches `patterns`."""
    folder = Path(path_or_repo).expanduser()
    if folder.is_dir():
        finish_interrupted_move(folder)
        return folder
    if folder.exists():
        raise CheckpointError(f"{folder} is a file; give the folder that holds {CONFIG} and the weights")
    if isinstance(path_or_repo, str) and _hub.HUB_NAME.fullmatch(path_or_repo):
        return _hub.download(path_or_repo, patterns)
    raise FileNotFoundError(
        f"{folder} is neither a folder nor a Hugging Face name of the form owner/name or owner/name@revision"
    )


def weight_patterns(folder: Path) -> list[str]:
    """Returns patterns for every file that may hold the tensors of a folder whose index is in place."""
    shards = read_index(folder).values() if (folder / INDEX).exists() else ()
    return sorted(map(glob.escape, {WEIGHTS, *shards}))


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if there is no such file."""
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


def read_index(folder: Path) -> dict[str, str]:
    """Returns the file that the index names for each tensor."""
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
    return {name: os.path.normpath(shard) for name, shard in shard_of.items()}


def list_tensors(folder: Path, check_metadata: Callable[[Path, dict[str, Any]], None]) -> dict[str, Stored]:
    """Returns every tensor of `model.safetensors` and of the files that the index names, from the headers."""
    tensors: dict[str, Stored] = {}

    def add(file: Path) -> None:
        found, metadata = read_header(file)
        check_metadata(file, metadata)
        for name in sorted(found.keys() & tensors.keys()):
            raise found[name].error(f"is also in {tensors[name].file.name}")
        tensors.update(found)

    shard_of = read_index(folder) if (folder / INDEX).exists() else {}
    if (folder / WEIGHTS).is_file():
        add(folder / WEIGHTS)
        shard_of = _entries_beyond(tensors, shard_of, folder)
    elif not shard_of:
        raise CheckpointError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin, .pt) are never read"
        )

    first_tensor = {shard: name for name, shard in reversed(shard_of.items())}
    for shard, name in sorted(first_tensor.items()):
        if not os.path.isfile(folder / shard):
            raise CheckpointError(f"{folder / shard} is missing; {INDEX} puts tensor {name!r} in it")
        add(folder / shard)
    for name, shard in shard_of.items():
        if name not in tensors:
            raise CheckpointError(f"{folder / shard} has no tensor {name!r}, though {INDEX} says so")
    return tensors


def _entries_beyond(single_file: dict[str, Stored], shard_of: dict[str, str], folder: Path) -> dict[str, str]:
    """Returns the entries of an index that add to the tensors of `model.safetensors`."""
    shards = set(shard_of.values())
    present = {shard for shard in shards if os.path.isfile(folder / shard)}
    # An index that was left from an earlier, sharded save, or that describes a second copy of the model.
    if WEIGHTS not in shards and (not present or shard_of.keys() <= single_file.keys()):
        return {}
    return {
        name: shard
        for name, shard in shard_of.items()
        if shard != WEIGHTS and (shard in present or name not in single_file)
    }
