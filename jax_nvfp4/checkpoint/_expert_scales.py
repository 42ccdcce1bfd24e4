"""Gives transformers the scales of NVFP4 experts in a form that it gets right.

transformers 5 stacks a layer's experts as it loads them, and up to 5.27 at least it drops their second-level
scale on the way, with no error. So a folder gets a subfolder with their block scales again, that scale
multiplied in. `transformers_weights` in the config names an index there, which only transformers reads. It
loads an index's files in the order of their names, and a later tensor replaces an earlier one.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_nvfp4.checkpoint._engines import experts_of
from jax_nvfp4.checkpoint._folder import INDEX
from jax_nvfp4.checkpoint._safetensors import FileWriter, Stored
from jax_nvfp4.checkpoint._tensors import NVFP4Weight, Tensor

CONFIG_KEY = "transformers_weights"
SCALES, SCALES_INDEX = "transformers_experts/scales.safetensors", f"transformers_experts/{INDEX}"


def write_expert_scales(
    folder: Path, stored: Mapping[str, Stored], seen: Mapping[str, Tensor]
) -> dict[str, str]:
    """Adds the subfolder to a compressed-tensors folder that needs it. Returns what its config gains."""
    experts = [
        weight for name, weight in seen.items() if isinstance(weight, NVFP4Weight) and experts_of(name)
    ]
    if not experts:
        return {}
    files = {name: tensor.file.name for name, tensor in stored.items()}
    (folder / SCALES).parent.mkdir()
    with contextlib.closing(FileWriter(folder / SCALES)) as writer:
        for weight in experts:
            scales = weight.block_scales.read().astype(np.float32) / weight.scale.read()
            writer.add(weight.block_scales.name, scales.astype(jnp.bfloat16))
            writer.add(weight.scale.name, np.ones(1, np.float32))
            files |= dict.fromkeys((weight.block_scales.name, weight.scale.name), SCALES)
        writer.finish()
    total = writer.nbytes + sum(tensor.nbytes for tensor in stored.values())
    (folder / SCALES_INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}))
    return {CONFIG_KEY: SCALES_INDEX}
