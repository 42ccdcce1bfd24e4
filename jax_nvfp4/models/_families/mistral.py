"""Mistral: Llama's block, with a sliding window if the config has one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from jax_nvfp4.models._config import FULL, SLIDING
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._fields import Fields


class MistralConfig(LlamaConfig):
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    wrapper_types: ClassVar[tuple[str, ...]] = ("mistral3",)
    architectures: ClassVar[tuple[str, ...]] = (
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    block_types = (FULL, SLIDING)
    bias_keys = ()

    @classmethod
    def default_layer_types(cls, fields: Fields, num_layers: int) -> list[str]:
        return [FULL if fields.get("sliding_window") is None else SLIDING] * num_layers
