"""Qwen3.5, dense and MoE: mostly Gated DeltaNet blocks, and between them attention with an output gate."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from jax_nvfp4.models._attention import Attention, AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._config import FULL, Config
from jax_nvfp4.models._delta_net import DeltaNetSpec, GatedDeltaNet
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._mlp import Mixture, MixtureOfExperts
from jax_nvfp4.models._rope import Rope, read_rope, rope_keys
from jax_nvfp4.models._step import Step

LINEAR = "linear_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaConfig):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text",)
    wrapper_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 32768, "head_dim": 256}
    joins: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Config.joins,
        "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    }
    row_parallel_layers = (*Config.row_parallel_layers, "out_proj")
    norm_offset = 1.0
    block_types = (FULL, LINEAR)
    bias_keys = ("attention_bias",)

    delta_net: DeltaNetSpec

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        fields.choice("hidden_act", ("silu", "swish"), "silu")
        fields.choice("output_gate_type", ("silu", "swish"), "silu")
        fields.choice("attn_output_gate", (True,), True)
        spec = DeltaNetSpec(
            key_heads=fields.count("linear_num_key_heads", 16),
            key_dim=fields.count("linear_key_head_dim", 128),
            value_heads=fields.count("linear_num_value_heads", 32),
            value_dim=fields.count("linear_value_head_dim", 128),
            conv_width=fields.count("linear_conv_kernel_dim", 4),
        )
        if spec.value_heads % spec.key_heads:
            raise fields.error("linear_num_value_heads", f"a multiple of the {spec.key_heads} key heads")
        return super().read(fields) | {"delta_net": spec}

    @classmethod
    def default_layer_types(cls, fields: Fields, num_layers: int) -> list[str]:
        period = fields.count("full_attention_interval", 4)
        return [LINEAR if (i + 1) % period else FULL for i in range(num_layers)]

    @classmethod
    def read_rope(cls, fields: Fields, head_dim: int) -> Rope:
        keys = rope_keys(fields)  # Its `mrope_*` keys change nothing in text.
        keys["partial_rotary_factor"] = keys["partial_rotary_factor"] or 0.25
        return read_rope(keys, fields, head_dim, partial=True)

    def attention(self, index: int) -> AttentionSpec:
        return dataclasses.replace(super().attention(index), qk_norm=True, gated=True)

    def make_block(self, index: int, build: Builder) -> nnx.Module:
        return Qwen35Block(self, index, build)

    def empty_cache(self, index: int, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        if self.layer_types[index] == LINEAR:
            return self.delta_net.empty_cache(batch, dtype)
        return super().empty_cache(index, batch, capacity, dtype)


class Qwen35MoeConfig(Qwen35Config):
    """`intermediate_size` is that of the shared expert."""

    model_types = ("qwen3_5_moe_text",)
    wrapper_types = ("qwen3_5_moe",)
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        fields.choice("mlp_only_layers", ([],), [])
        fields.choice("norm_topk_prob", (True,), True)
        width = fields.count("shared_expert_intermediate_size")
        values = super().read(Fields({**fields.values, "intermediate_size": width}, fields.origin))
        layers = range(values["num_layers"])
        return values | {"mixture": Mixture.read(fields, layers, "num_experts_per_tok", normalize=True)}

    def make_mlp(self, index: int, build: Builder) -> Any:
        return MixtureWithSharedExpert(self, super().make_mlp(index, build.at("shared_expert")), build)


class MixtureWithSharedExpert(MixtureOfExperts):
    def __init__(self, config: Config, shared_expert: Any, build: Builder) -> None:
        assert config.mixture is not None
        super().__init__(config.hidden_size, config.mixture, config.activation, build)
        self.shared_expert = shared_expert
        self.shared_expert_gate = build.gate(config.hidden_size, 1)

    def add_shared(self, tokens: jax.Array, residual: jax.Array | None) -> jax.Array:
        weight = jax.nn.sigmoid(self.shared_expert_gate(tokens))
        shared = weight * self.shared_expert(tokens).astype(weight.dtype)
        return (shared if residual is None else shared + residual.astype(shared.dtype)).astype(tokens.dtype)


class Qwen35Block(nnx.Module):
    def __init__(self, config: Qwen35Config, index: int, build: Builder) -> None:
        size, self.is_linear = config.hidden_size, config.layer_types[index] == LINEAR
        self.input_layernorm = build.norm(size)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(size, config.delta_net, build.at("linear_attn"))
        else:
            self.self_attn = Attention(size, config.attention(index), build.at("self_attn"))
        self.post_attention_layernorm = build.norm(size)
        self.mlp = config.make_mlp(index, build.at("mlp"))

    def __call__(self, x: jax.Array, step: Step, past: Any) -> tuple[jax.Array, Any]:
        if self.is_linear:
            x, present = self.linear_attn(self.input_layernorm(x), step, past, residual=x)
        else:
            x, present = self.self_attn(x, step, past, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x), present
