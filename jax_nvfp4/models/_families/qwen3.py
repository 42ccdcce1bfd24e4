"""Qwen3 and Qwen3-MoE: Llama's block with normalized queries and keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from jax_nvfp4.models._attention import AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._mlp import Mixture, MixtureOfExperts


class Qwen3Config(LlamaConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 32768, "head_dim": 128}
    bias_keys = ("attention_bias",)

    def attention(self, index: int) -> AttentionSpec:
        return dataclasses.replace(super().attention(index), qk_norm=True)


class Qwen3MoeConfig(Qwen3Config):
    model_types = ("qwen3_moe",)
    architectures = ("Qwen3MoeForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 32768}

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        values = super().read(fields)
        stride, dense = fields.count("decoder_sparse_step", 1), fields.indices("mlp_only_layers")
        layers = [i for i in range(stride - 1, values["num_layers"], stride) if i not in dense]
        mixture = Mixture.read(fields, layers, "num_experts_per_tok", fields.flag("norm_topk_prob"))
        return values | {"mixture": mixture}

    def make_mlp(self, index: int, build: Builder) -> Any:
        if self.mixture is None or index not in self.mixture.layers:
            return super().make_mlp(index, build)
        return MixtureOfExperts(self.hidden_size, self.mixture, self.activation, build)
