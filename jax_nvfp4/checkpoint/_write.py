"""Writing a ModelOpt-format folder."""

import contextlib
import json
import os
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.array import BLOCK_SIZE, LARGEST_SCALE_BYTE, NVFP4Array, check_array
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._folder import COMPANIONS, CONFIG, INDEX, QUANT_CONFIG, WEIGHTS, Location
from jax_nvfp4.checkpoint._safetensors import FileWriter
from jax_nvfp4.checkpoint._tensors import split_name

MAX_SHARD_BYTES = 5 * 10**9
# Layers that serving engines run as one matmul, under one second-level scale.
FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def fused_group(layer: str) -> tuple[str, ...]:
    """The layers that `layer` is fused with, itself included."""
    prefix, own = split_name(layer)
    return next((tuple(prefix + name for name in group) for group in FUSED_LAYERS if own in group), (layer,))


def save_checkpoint(
    path: Location,
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    config: Mapping[str, Any],
    *,
    tokenizer_from: Location | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes tensors, named as `load_checkpoint` names them, as a ModelOpt-format folder.

    The folder appears only once it is whole.

    Args:
        path: The folder to create. An empty one may exist.
        tensors: A dict, or `(name, tensor)` pairs, which are taken one at a time. An `NVFP4Array` must be
            `[N, K]` with one second-level scale, and be named `<layer>.weight`.
        config: The model's `config.json`. Its `quantization_config` is made from the tensors.
        tokenizer_from: A folder whose tokenizer, generation settings and licence are copied.
        max_shard_bytes: Where a new file begins.
        overwrite: Whether to replace a checkpoint at `path`, with everything else in that folder.

    Raises:
        FileExistsError: `path` exists, and is neither empty nor a checkpoint that may be overwritten.
        CheckpointError: A tensor has no form in this format.
    """
    plain_config = {key: value for key, value in config.items() if key != "quantization_config"}
    json.dumps(plain_config)  # Fails now rather than after the weights are written.
    source_folder = None if tokenizer_from is None else Path(tokenizer_from).expanduser()
    if source_folder is not None and not source_folder.is_dir():
        raise FileNotFoundError(f"tokenizer_from must be a folder, got {tokenizer_from}")
    inventory = _Inventory()
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    with _staged(path, overwrite) as folder:
        _write_shards(folder, (part for pair in pairs for part in inventory.flatten(*pair)), max_shard_bytes)
        if source_folder is not None:
            for name in COMPANIONS:
                if (source := source_folder / name).is_file():
                    shutil.copyfile(source, folder / name)
        if inventory.scales:
            plain_config["quantization_config"], separate = inventory.describe()
            _write_json(folder / QUANT_CONFIG, separate)
        _write_json(folder / CONFIG, plain_config)
    inventory.warn_of_unshared_scales()


def check_destination(path: Location, overwrite: bool) -> None:
    """Raises unless a checkpoint may be written at `path`."""
    path = Path(path).expanduser()
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not ((path / WEIGHTS).exists() or (path / INDEX).exists()):
        raise FileExistsError(f"{path} exists and is not a checkpoint, so it is never replaced")
    if not overwrite:
        raise FileExistsError(f"{path} exists; to replace it, pass overwrite=True (--overwrite)")


@contextlib.contextmanager
def _staged(path: Location, overwrite: bool) -> Iterator[Path]:
    """A new folder beside `path`, which takes its place if the block succeeds and is removed if not."""
    check_destination(path, overwrite)
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        check_destination(path, overwrite)
        try:
            if path.exists():
                path.rename(old)
            new.rename(path)
        except BaseException:
            if old.exists() and not path.exists():
                old.rename(path)
            raise


def _write_json(file: Path, value: Any) -> None:
    with file.open("x", encoding="utf-8") as stream:
        stream.write(json.dumps(value, indent=2) + "\n")
        stream.flush()
        os.fsync(stream.fileno())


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
    _write_json(folder / INDEX, index)


class _Inventory:
    """Turns tensors into the format's, and remembers what the configuration must say about them."""

    def __init__(self) -> None:
        self.scales: dict[str, float] = {}
        self.layers_with: dict[str, set[str]] = defaultdict(set)
        self.dense_matrices: list[str] = []

    def flatten(self, name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
        layer, _, suffix = name.rpartition(".")
        self.layers_with[suffix].add(layer)
        if not isinstance(value, NVFP4Array):
            array = np.asarray(value, np.float32 if suffix == "input_scale" else None)
            if suffix == "weight" and array.ndim == 2:
                self.dense_matrices.append(layer)
            yield name, array
            return
        codes, block_scales, scale = _packed_parts(name, value)
        self.scales[layer] = float(scale)
        yield name, codes
        yield f"{name}_scale", block_scales.view(jnp.float8_e4m3fn)
        yield f"{name}_scale_2", scale

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """`quantization_config` and the content of `hf_quant_config.json`, in ModelOpt's spellings."""
        layers_of: dict[str, list[str]] = defaultdict(list)
        smoothed = bool(self.layers_with["pre_quant_scale"])
        for layer in sorted(self.scales):
            calibrated = layer in self.layers_with["input_scale"]
            layers_of["NVFP4_AWQ" if smoothed else "NVFP4" if calibrated else "W4A16_NVFP4"].append(layer)
        mixed = len(layers_of) > 1

        common: dict[str, Any] = {"quant_algo": "MIXED_PRECISION" if mixed else next(iter(layers_of))}
        common["group_size"] = BLOCK_SIZE
        if mixed:
            common["quantized_layers"] = {
                layer: {"quant_algo": algorithm, "group_size": BLOCK_SIZE}
                for algorithm, layers in layers_of.items()
                for layer in layers
            }
        four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE}
        groups = {
            f"group_{i}": {
                **({} if algorithm == "W4A16_NVFP4" else {"input_activations": four_bits}),
                "weights": four_bits,
                "targets": layers if mixed else ["Linear"],
            }
            for i, (algorithm, layers) in enumerate(layers_of.items())
        }
        # A tied head has no tensor, yet engines build a layer for it.
        ignored = sorted({*self.dense_matrices, "lm_head"} - self.scales.keys())
        producer = {"name": "jax-nvfp4"}
        embedded = {**common, "config_groups": groups, "ignore": ignored, "producer": producer}
        separate = {**common, "kv_cache_quant_algo": None, "exclude_modules": ignored}
        if smoothed:
            separate |= {"has_zero_point": False, "pre_quant_scale": True}
        return {**embedded, "quant_method": "modelopt"}, {"producer": producer, "quantization": separate}

    def warn_of_unshared_scales(self) -> None:
        for layer, scale in self.scales.items():
            for other in fused_group(layer):
                if self.scales.get(other, scale) != scale:
                    warnings.warn(
                        f"{layer} and {other} have different second-level scales. They are saved exactly, "
                        "but engines that fuse them expect one. To get one, quantize their concatenation, "
                        "or use `jax-nvfp4 quantize`.",
                        stacklevel=3,
                    )
                    return


def _packed_parts(name: str, w: NVFP4Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def refuse(problem: str) -> CheckpointError:
        return CheckpointError(f"tensor {name!r} {problem}")

    check_array(name, w)
    if split_name(name)[1] != "weight":
        raise refuse("is an NVFP4Array, so its name must be <layer>.weight")
    if w.ndim != 2 or w.size == 0:
        raise refuse(f"has shape {w.shape}; the format holds one matrix [N, K] per name")
    if w.axis != -1:
        raise refuse("is a kernel [K, N]; the format holds [N, K], so pass its .T")
    block_scales, scale = np.asarray(w.block_scales), np.asarray(w.scale_bits).view(np.float32)
    if not (np.isfinite(scale) & (scale >= 0)).all() or block_scales.max() > LARGEST_SCALE_BYTE:
        raise refuse("has a NaN, infinite or negative scale: were the weights finite?")
    if (scale != scale[0]).any():
        raise refuse(
            "has rows with different second-level scales, and the format holds one. "
            "Quantize it without per_row, or save the weights that were concatenated apart"
        )
    return np.asarray(w.codes), block_scales, np.asarray(scale[0])
