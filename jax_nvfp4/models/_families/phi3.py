"""Phi-3 and Phi-4: Mistral's block, with projections that are stored joined, and LongRoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from jax_nvfp4.models._families.mistral import MistralConfig
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._rope import Rope, read_rope, rope_keys


class Phi3Config(MistralConfig):
    model_types = ("phi3",)
    wrapper_types = ()
    architectures = ("Phi3ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    joins: ClassVar[Mapping[str, tuple[str, ...]]] = {name: (name,) for name in ("qkv_proj", "gate_up_proj")}

    @classmethod
    def read_rope(cls, fields: Fields, head_dim: int) -> Rope:
        keys = rope_keys(fields)
        if keys.get("rope_type", keys.get("type")) in ("su", "yarn"):  # Early Phi-3's names for it.
            keys["rope_type"] = "longrope"
        return read_rope(keys, fields, head_dim, partial=True)
