"""What a model remembers of the checkpoint that it was loaded from, in order to be saved whole."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jax_nvfp4.checkpoint._companions import companions_of
from jax_nvfp4.checkpoint._folder import GENERATION_CONFIG, Location, read_json
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._tensors import Unconverted


@dataclasses.dataclass(frozen=True)
class Origin:
    """The parts of a checkpoint that a model does not use. It is hashable, as a model's static data must be.

    Attributes:
        location: An absolute path, or a Hugging Face name with its commit.
        generation_config: The content of `generation_config.json`, as JSON text.
        attention_scales: The scales of an FP8 KV cache, by name, as JSON text.
        quantizes_x: Whether the checkpoint tells engines to quantize activations.
    """

    location: Location
    generation_config: str
    attention_scales: str
    quantizes_x: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin":
        scales = {n: t.read(None).tolist() for n, t in checkpoint.items() if isinstance(t, Unconverted)}
        generation_config = json.dumps(read_json(checkpoint.folder / GENERATION_CONFIG))
        return cls(checkpoint.location, generation_config, json.dumps(scales), checkpoint.scheme.quantizes_x)

    def companions(self) -> dict[str, Path]:
        """Returns the tokenizer and the other files beside the weights, if the folder is still there."""
        is_gone = isinstance(self.location, Path) and not self.location.is_dir()
        return {} if is_gone else companions_of(self.location)

    def unused_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors that the model does not hold."""
        for name, value in json.loads(self.attention_scales).items():
            yield name, np.asarray(value, np.float32)
