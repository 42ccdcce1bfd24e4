"""Opening a checkpoint and streaming its tensors to devices."""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._format.partition_spec import partition_spec
from jax_nvfp4._format.validation import float_dtype
from jax_nvfp4._progress import progress_bar
from jax_nvfp4.checkpoint._engines import is_auxiliary
from jax_nvfp4.checkpoint._experts import with_experts_apart
from jax_nvfp4.checkpoint._folder import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    QUANT_CONFIG,
    Location,
    list_tensors,
    locate,
    read_json,
    weight_patterns,
)
from jax_nvfp4.checkpoint._hub import pinned
from jax_nvfp4.checkpoint._interpret import interpret
from jax_nvfp4.checkpoint._scheme import check_metadata, read_scheme, text_config
from jax_nvfp4.checkpoint._tensors import Tensor

ShardingOf = Callable[[str, tuple[int, ...]], jax.sharding.NamedSharding | None]


class Checkpoint(Mapping[str, Tensor]):
    """A folder's tensors by name. Headers are read and checked at the first look-up, and values on demand.

    Weights are not downloaded before that look-up, so a model can be refused by its config alone.

    Args:
        path_or_repo: A folder or a Hugging Face name.
        experts_apart: Whether stacked experts are shown as a layer for each expert and projection.

    Attributes:
        folder: Where the files are.
        location: The absolute path, or the Hugging Face name with its commit.
        config: The content of `config.json`, empty if there is none.
        dtype: The dtype that the config gives for the model, or bfloat16.
        scheme: What the configs say of quantization.
    """

    def __init__(self, path_or_repo: Location, *, experts_apart: bool = False) -> None:
        self.folder = locate(path_or_repo, (CONFIG, QUANT_CONFIG, GENERATION_CONFIG, INDEX))
        is_local = self.folder == Path(path_or_repo).expanduser()
        self.location: Location = (
            self.folder.resolve() if is_local else pinned(str(path_or_repo), self.folder)
        )
        self.config: dict[str, Any] = read_json(self.folder / CONFIG)
        dtypes = (
            c.get(key) for c in (self.config, text_config(self.config)) for key in ("dtype", "torch_dtype")
        )
        declared = next(filter(None, dtypes), None)
        self.dtype = jnp.dtype(declared if declared in ("float16", "float32") else jnp.bfloat16)
        self.scheme = read_scheme(self.folder, self.config)
        self._experts_apart = experts_apart

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        locate(self.location, weight_patterns(self.folder))
        tensors = interpret(list_tensors(self.folder, check_metadata), self.scheme, self.dtype)
        if self._experts_apart:
            tensors = with_experts_apart(tensors, self.config, lambda module: not is_auxiliary(module))
        return {name: tensors[name] for name in sorted(tensors, key=_natural_order)}

    def with_content(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Checkpoint":
        """Returns a view of the folder that has these tensors and this config."""
        view = copy.copy(self)
        view._tensors, view.config = tensors, config
        return view

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())


def _natural_order(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def to_device(value: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Sends each device its own part. It waits, so that host copies never pile up behind a slow transfer."""
    if sharding is None:
        return jax.device_put(value).block_until_ready()
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__).block_until_ready()


def load_checkpoint(
    path_or_repo: Location,
    *,
    dtype: DTypeLike | None = None,
    sharding: ShardingOf | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Reads a ModelOpt, compressed-tensors or unquantized Hugging Face checkpoint, one tensor at a time.

    Args:
        path_or_repo: A folder, or a Hugging Face name such as `"owner/model"` or `"owner/model@revision"`.
        dtype: What NVFP4 weights dequantize to and other floating-point weights are converted to. By default
            quantized weights take the config's dtype, and the others keep theirs.
        sharding: A function from a tensor's name and dense shape to its `NamedSharding`, or to `None`.
        progress: Whether to show a progress bar on standard error, once loading has taken a second.

    Returns:
        A dict from names to arrays. An NVFP4 layer is one `NVFP4Array` `[N, K]` under `<layer>.weight`, and
        `<layer>.input_scale` always multiplies. Stacked NVFP4 experts are one `NVFP4Array` of the dense
        tensor's name and shape. FP8 weights are dense. Other tensors keep their names; 64-bit ones stay NumPy
        arrays unless JAX's 64-bit mode is on.

    Raises:
        CheckpointError: A file is damaged, or uses a scheme that is not implemented.
    """
    target = None if dtype is None else float_dtype("dtype", dtype)
    checkpoint = Checkpoint(path_or_repo)
    tensors = {}
    with progress_bar("Loading", checkpoint.nbytes, "B", enabled=progress) as bar:
        for name, tensor in checkpoint.items():
            tensors[name] = _place(tensor.read(target), sharding(name, tensor.shape) if sharding else None)
            bar.update(tensor.nbytes)
    return tensors


def _place(value: np.ndarray | NVFP4Array, sharding: jax.sharding.NamedSharding | None) -> Any:
    if not isinstance(value, NVFP4Array):
        fits = jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype
        return to_device(value, sharding) if fits else value
    if sharding is None:
        return jax.tree.map(lambda leaf: to_device(leaf, None), value)
    return jax.tree.map(to_device, value, partition_spec(value, sharding))
