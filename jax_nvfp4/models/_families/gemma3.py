"""Gemma 3: norms on both sides of attention and the MLP, and mostly sliding windows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from jax_nvfp4.models._attention import Attention, AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._config import FULL, SLIDING
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._mlp import ACTIVATIONS
from jax_nvfp4.models._rope import Rope, read_rope
from jax_nvfp4.models._step import Step


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(LlamaConfig):
    """`rope` serves full attention, and `local_rope` sliding windows."""

    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    wrapper_types: ClassVar[tuple[str, ...]] = ("gemma3",)
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    # Google's own configs leave out every key that has its default.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    }
    norm_offset: ClassVar[float] = 1.0
    block_types = (FULL, SLIDING)
    bias_keys = ("attention_bias",)

    local_rope: Rope
    score_scale: float

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        fields.choice("attn_logit_softcapping", (None,))
        fields.choice("use_bidirectional_attention", (False, "vision"), False)
        # The key is `hidden_activation`. Some configs have a `hidden_act` too, which transformers ignores.
        values = super().read(Fields({**fields.values, "hidden_act": None}, fields.origin))
        cap = "final_logit_softcapping"
        local_keys = {"rope_theta": fields.get("rope_local_base_freq"), **_rope_section(fields, SLIDING)}
        return values | {
            "activation": fields.choice("hidden_activation", tuple(ACTIVATIONS), "gelu_pytorch_tanh"),
            "context_length": fields.count("max_position_embeddings"),  # It already counts RoPE's scaling.
            "local_rope": read_rope(local_keys, fields, values["head_dim"]),
            "score_scale": fields.number("query_pre_attn_scalar", 256) ** -0.5,
            "logit_cap": None if fields.get(cap) is None else fields.number(cap),
        }

    @classmethod
    def default_layer_types(cls, fields: Fields, num_layers: int) -> list[str]:
        period = fields.count("sliding_window_pattern", 6)
        return [SLIDING if (i + 1) % period else FULL for i in range(num_layers)]

    @classmethod
    def read_rope(cls, fields: Fields, head_dim: int) -> Rope:
        keys = {"rope_theta": fields.get("rope_theta", 1e6), **_rope_section(fields, FULL)}
        if older := fields.section("rope_scaling"):
            keys |= {"rope_type": older.get("type"), **older}
        return read_rope(keys, fields, head_dim)

    def attention(self, index: int) -> AttentionSpec:
        rope = self.local_rope if self.layer_types[index] == SLIDING else self.rope
        return dataclasses.replace(super().attention(index), rope=rope, scale=self.score_scale, qk_norm=True)

    def embed(self, decoder: Any, ids: jax.Array, step: Step) -> jax.Array:
        return decoder.embed_tokens(ids) * self.hidden_size**0.5

    def make_block(self, index: int, build: Builder) -> nnx.Module:
        attention = Attention(self.hidden_size, self.attention(index), build.at("self_attn"))
        return Gemma3Block(self.hidden_size, attention, self.make_mlp(index, build.at("mlp")), build)


def _rope_section(fields: Fields, layer_type: str) -> dict[str, Any]:
    sections = fields.section("rope_parameters")
    if sections.keys() - {FULL, SLIDING}:
        raise fields.error("rope_parameters", f"an object with the keys {FULL} and {SLIDING}")
    return Fields(sections, fields.origin).section(layer_type)


class Gemma3Block(nnx.Module):
    def __init__(self, size: int, attention: Any, mlp: Any, build: Builder) -> None:
        self.input_layernorm = build.norm(size)
        self.self_attn = attention
        self.post_attention_layernorm = build.norm(size)
        self.pre_feedforward_layernorm = build.norm(size)
        self.mlp = mlp
        self.post_feedforward_layernorm = build.norm(size)

    def __call__(self, x: jax.Array, step: Step, past: Any) -> tuple[jax.Array, Any]:
        attended, present = self.self_attn(x, step, past, norm=self.input_layernorm)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.feed_forward(x)), present

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.mlp(x, norm=self.pre_feedforward_layernorm)
