"""What serving engines (vLLM, SGLang, TensorRT-LLM) make of a layer, told from its name.

This holds for every architecture, whether or not this package can run it.
"""

import re
from collections.abc import Iterable

from jax_nvfp4.checkpoint._tensors import split_name

HEAD = "lm_head"

# Layers that run as one matmul. They are all dense, or all packed under one second-level scale.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_AUXILIARY = re.compile(
    r"vision|visual|image|video|audio|speech|talker|token2wav|code2wav|projector|connector|resampler"
    r"|(^|\.)(mtp|mtp_layers|vpm|apm|tts|vit|mlp1)\."
)
_EXPERTS = re.compile(r"(.*\.|)experts(?=\.)")


def layer_of(weight: str) -> str:
    """Returns the name of a weight's layer. A stack of experts, which has no `.weight`, is its own layer."""
    return weight.removesuffix(".weight")


def joined_with(layer: str, joins: Iterable[tuple[str, ...]] = ()) -> tuple[str, ...]:
    """Returns the layers that engines join with `layer`, itself included.

    `joins` has the groups that the model's family adds. A model may lack some of a group's layers.
    """
    prefix, own = split_name(layer)
    names = {own}.union(*(group for group in (*_JOINED, *joins) if own in group))
    return tuple(prefix + name for name in sorted(names))


def experts_of(name: str) -> str | None:
    """Returns the module `...experts` that a layer or tensor lies in. It is all packed or all dense."""
    match = _EXPERTS.match(name)
    return match[0] if match else None


def is_auxiliary(name: str) -> bool:
    """Tells whether a tensor belongs to a vision or audio tower, or to multi-token prediction."""
    return _AUXILIARY.search(name) is not None
