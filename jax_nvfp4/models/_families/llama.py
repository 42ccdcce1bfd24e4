"""Llama, and the pre-norm block that other families share with it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from jax_nvfp4.models._attention import Attention, AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._mlp import MLP
from jax_nvfp4.models._step import Step


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    # The keys below that the family reads. transformers ignores them in the others.
    bias_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        return super().read(fields) | {key: fields.flag(key) for key in cls.bias_keys}

    def attention(self, index: int) -> AttentionSpec:
        bias = self.attention_bias
        return dataclasses.replace(super().attention(index), qkv_bias=bias, output_bias=bias)

    def make_block(self, index: int, build: Builder) -> nnx.Module:
        return Block(self, index, build)

    def make_mlp(self, index: int, build: Builder) -> Any:
        linear = functools.partial(build.linear, bias=self.mlp_bias)
        return MLP(self.hidden_size, self.intermediate_size, self.activation, linear, build)


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, index: int, build: Builder) -> None:
        self.input_layernorm = build.norm(config.hidden_size)
        self.self_attn = Attention(config.hidden_size, config.attention(index), build.at("self_attn"))
        self.post_attention_layernorm = build.norm(config.hidden_size)
        self.mlp = config.make_mlp(index, build.at("mlp"))

    def __call__(self, x: jax.Array, step: Step, past: Any) -> tuple[jax.Array, Any]:
        x, present = self.self_attn(x, step, past, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x), present
