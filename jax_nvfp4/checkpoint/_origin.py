"""What a model remembers of the checkpoint that it was loaded from, in order to be saved whole."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_nvfp4.checkpoint._companions import companions_of
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._folder import GENERATION_CONFIG, INDEX, WEIGHTS, Location, read_json
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import FP8Weight, InputScale, Tensor, Unconverted

_SAMPLE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Origin:
    """The parts of a checkpoint that a model does not use. It is hashable, as a model's static data must be.

    Attributes:
        location: An absolute path, or a Hugging Face name with its commit.
        generation_config: The content of `generation_config.json`, as JSON text.
        attention_scales: The scales of an FP8 KV cache, by name, as JSON text.
        quantizes_x: Whether the checkpoint tells engines to quantize activations.
        has_fp8: Whether it has FP8 layers, some of which a model may hold dense.
        towers: A fingerprint of the tensors that the model ignores, or `None` if there are none. They may
            take gigabytes, so they stay in their files until the model is saved.
    """

    location: Location
    generation_config: str
    attention_scales: str
    quantizes_x: bool
    has_fp8: bool
    towers: str | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, ignores: Callable[[str], bool]) -> "Origin":
        scales = {
            name: np.asarray(tensor.read(None)).tolist()
            for name, tensor in checkpoint.items()
            if isinstance(tensor, Unconverted) and not ignores(name)
        }
        return cls(
            checkpoint.location,
            json.dumps(read_json(checkpoint.folder / GENERATION_CONFIG)),
            json.dumps(scales),
            checkpoint.scheme.quantizes_x,
            any(isinstance(tensor, FP8Weight) for tensor in checkpoint.values()),
            _fingerprint(checkpoint, ignores),
        )

    def _has_lost_weights(self) -> bool:
        return isinstance(self.location, Path) and not any(
            (self.location / name).exists() for name in (WEIGHTS, INDEX)
        )

    def companions(self) -> dict[str, Path]:
        """Returns the tokenizer and the other files beside the weights, if the folder is still there."""
        is_absent = isinstance(self.location, Path) and not self.location.is_dir()
        return {} if is_absent else companions_of(self.location)

    def reopen(self, ignores: Callable[[str], bool]) -> Mapping[str, Tensor]:
        """Returns the checkpoint's tensors if saving needs any, and raises if the ignored ones are lost."""
        is_needed = (self.towers is not None or self.has_fp8) and not self._has_lost_weights()
        tensors: Mapping[str, Tensor] = Checkpoint(self.location, experts_apart=True) if is_needed else {}
        if self.towers is None:
            return {name: tensor for name, tensor in tensors.items() if not ignores(name)}
        if _fingerprint(tensors, ignores) != self.towers:
            raise CheckpointError(
                f"{self.location} no longer holds the tensors, such as a vision tower's, that the model was "
                "loaded without and must be saved with. Pass loaded_from=, with a copy of that checkpoint."
            )
        return tensors

    def unused_tensors(
        self, reopened: Mapping[str, Tensor], ignores: Callable[[str], bool]
    ) -> Iterator[tuple[str, Any]]:
        """Yields the tensors that the model does not hold, as they are stored."""
        for name, value in json.loads(self.attention_scales).items():
            yield name, np.asarray(value, np.float32)
        for name in filter(ignores, reopened):
            tensor = reopened[name]
            yield name, tensor.read_packed() if isinstance(tensor, FP8Weight) else tensor.read(None)


def _fingerprint(checkpoint: Mapping[str, Tensor], ignores: Callable[[str], bool]) -> str | None:
    """Hashes the name, the shape and the first bytes of each ignored tensor but the formats' own scales."""
    tensors = {
        n: t for n, t in checkpoint.items() if ignores(n) and not isinstance(t, InputScale | Unconverted)
    }
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        size = min(tensor.stored.nbytes, _SAMPLE_BYTES)
        start = dataclasses.replace(tensor.stored, dtype=np.dtype(np.uint8), shape=(size,))
        digest.update(f"{name}{tensor.shape}".encode() + start.read().tobytes())
    return digest.hexdigest() if tensors else None
