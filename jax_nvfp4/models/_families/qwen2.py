"""Qwen2 and Qwen2.5: Llama's block with biases on queries, keys and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from jax_nvfp4.models._attention import AttentionSpec
from jax_nvfp4.models._config import FULL, SLIDING
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._fields import Fields


class Qwen2Config(LlamaConfig):
    model_types = ("qwen2",)
    architectures = ("Qwen2ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    block_types = (FULL, SLIDING)
    bias_keys = ()

    @classmethod
    def default_layer_types(cls, fields: Fields, num_layers: int) -> list[str]:
        slides = fields.flag("use_sliding_window") and fields.get("sliding_window") is not None
        first = fields.optional_count("max_window_layers") if slides else num_layers
        return [FULL if i < first else SLIDING for i in range(num_layers)]

    def attention(self, index: int) -> AttentionSpec:
        return dataclasses.replace(super().attention(index), qkv_bias=True)
