"""Gemma 4: Gemma 3's block, with experts beside the MLP or, in E2B and E4B, an embedding for each block."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4._format.fusion import RMSNorm
from jax_nvfp4._ops.route import Routing
from jax_nvfp4.models._attention import Attention, AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._config import FULL, Config
from jax_nvfp4.models._families.gemma3 import Gemma3Block, Gemma3Config
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._mlp import ACTIVATIONS, MLP, ExpertMLPs, Mixture
from jax_nvfp4.models._router import router_logits
from jax_nvfp4.models._step import Step

_UNUSED_WHEN_SHARED = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(Gemma3Config):
    """Gemma 4's hyperparameters.

    Attributes:
        heads: Each block's number of KV heads and head size.
        values_from_keys: Whether full attention has no `v_proj`, and takes `k_proj`'s output instead.
        first_shared: From this block on, attention uses the cache of the last earlier block of its type.
        double_wide_mlp: Whether those blocks have an MLP of twice the width.
        block_input_size: The width of each block's own embedding, or 0.
        block_vocab_size: The rows of that embedding.
    """

    model_types = ("gemma4_text",)
    wrapper_types = ("gemma4",)
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma3Config.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    joins: ClassVar[Mapping[str, tuple[str, ...]]] = {**Config.joins, "qk_proj": ("q_proj", "k_proj")}
    row_parallel_layers = (*Config.row_parallel_layers, "per_layer_projection")
    norm_offset = 0.0

    heads: tuple[tuple[int, int], ...]
    values_from_keys: bool
    first_shared: int
    double_wide_mlp: bool
    block_input_size: int
    block_vocab_size: int

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        values = super().read(Fields({**fields.values, "per_layer_config": None}, fields.origin))
        count = values["num_layers"]
        # transformers makes the last block attend in full, whatever the config says.
        types = values["layer_types"] = (*values["layer_types"][:-1], FULL)
        heads = _read_heads(fields, values)
        first_shared = count - fields.optional_count("num_kv_shared_layers", limit=count)
        sources = dict(zip(types[:first_shared], heads, strict=False))
        if any(sources.get(types[i]) != heads[i] for i in range(first_shared, count)):
            raise fields.error(
                "num_kv_shared_layers", "such that each has an earlier layer of its type and shape"
            )
        block_input_size = fields.optional_count("hidden_size_per_layer_input")
        block_vocab_size = fields.count("vocab_size_per_layer_input", 262144) if block_input_size else 0
        if 0 < block_vocab_size < values["vocab_size"]:
            raise fields.error("vocab_size_per_layer_input", "at least vocab_size")
        if fields.flag("enable_moe_block"):
            values["mixture"] = Mixture.read(fields, range(count), "top_k_experts", normalize=True)
        return values | {
            "score_scale": 1.0,
            "heads": heads,
            "values_from_keys": fields.flag("attention_k_eq_v"),
            "first_shared": first_shared,
            "double_wide_mlp": fields.flag("use_double_wide_mlp"),
            "block_input_size": block_input_size,
            "block_vocab_size": block_vocab_size,
        }

    def attention(self, index: int) -> AttentionSpec:
        (num_kv_heads, head_dim), kind = self.heads[index], self.layer_types[index]
        own = "qk" if self.values_from_keys and kind == FULL else "qkv"
        return dataclasses.replace(
            super().attention(index),
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            value_norm=True,
            projections=own if index < self.first_shared else "q",
            shared_as=kind,
        )

    def make_extra_layers(self, build: Builder) -> dict[str, nnx.Module]:
        if not self.block_input_size:
            return {}
        width = self.num_layers * self.block_input_size
        return {
            "embed_tokens_per_layer": build.embedding(self.block_vocab_size, width),
            "per_layer_model_projection": build.linear(self.hidden_size, width),
            "per_layer_projection_norm": build.norm(self.block_input_size),
        }

    def embed(self, decoder: Any, ids: jax.Array, step: Step) -> jax.Array:
        x, size = super().embed(decoder, ids, step), self.block_input_size
        if size:
            shape = (*ids.shape, -1, size)
            looked_up = decoder.embed_tokens_per_layer(ids).reshape(shape) * size**0.5
            projected = decoder.per_layer_model_projection(x).reshape(shape) * self.hidden_size**-0.5
            step.shared["block inputs"] = (
                decoder.per_layer_projection_norm(projected) + looked_up
            ) * 0.5**0.5
        return x

    def make_block(self, index: int, build: Builder) -> nnx.Module:
        return Gemma4Block(self, index, build)

    def ignores(self, name: str) -> bool:
        # Some checkpoints hold key and value weights for the blocks that share another's cache.
        match = _UNUSED_WHEN_SHARED.match(name.removeprefix(self.prefix))
        return int(match[1]) >= self.first_shared if match else super().ignores(name)


def _read_heads(fields: Fields, values: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    """Reads each block's KV heads and head size from `per_layer_config`, or the older `*global*` keys."""
    usual = values["num_kv_heads"], values["head_dim"]
    if "per_layer_config" in fields.values:
        sections = Fields(fields.section("per_layer_config"), f"{fields.origin}, per_layer_config")
        heads = [usual] * values["num_layers"]
        for index in sections.values:
            own = Fields(sections.section(index), sections.origin)
            is_block = str(index).isdecimal() and int(index) < len(heads)
            if not is_block or own.values.keys() - {"num_key_value_heads", "head_dim"}:
                raise sections.error(index, "a layer's number, with no more than its head_dim and KV heads")
            heads[int(index)] = own.count("num_key_value_heads", usual[0]), own.count("head_dim", usual[1])
    else:
        count = (
            fields.count("num_global_key_value_heads", usual[0])
            if fields.flag("attention_k_eq_v")
            else usual[0]
        )
        full = count, fields.count("global_head_dim", 512)
        heads = [full if kind == FULL else usual for kind in values["layer_types"]]
    if any(values["num_heads"] % count or size % 2 for count, size in heads):
        key = "per_layer_config" if "per_layer_config" in fields.values else "num_global_key_value_heads"
        raise fields.error(key, "such that KV heads divide the attention heads, and have an even size")
    return tuple(heads)


class Router(nnx.Module):
    torch_names: ClassVar[Mapping[str, str]] = {}  # Its `scale` is stored under that name.

    def __init__(self, size: int, mixture: Mixture, build: Builder) -> None:
        self.mixture, self.norm_epsilon = mixture, build.norm_epsilon
        self.proj = build.gate(size, mixture.num_experts)
        self.scale = nnx.Param(jnp.ones(size, build.dtype))
        self.per_expert_scale = nnx.Param(jnp.ones(mixture.num_experts, build.dtype))

    def __call__(self, tokens: jax.Array) -> Routing:
        norm = RMSNorm(self.scale[...], self.norm_epsilon)
        _, logits = router_logits(tokens, norm, self.proj.weight[...], multiplier=tokens.shape[-1] ** -0.5)
        routing = self.mixture.route(logits)
        scales = self.per_expert_scale[...][routing.experts].astype(jnp.float32)
        return routing._replace(weights=routing.weights * scales)


class Gemma4Block(Gemma3Block):
    def __init__(self, config: Gemma4Config, index: int, build: Builder) -> None:
        size, is_wide = config.hidden_size, config.double_wide_mlp and index >= config.first_shared
        width = config.intermediate_size * (2 if is_wide else 1)
        attention = Attention(size, config.attention(index), build.at("self_attn"))
        super().__init__(
            size, attention, MLP(size, width, config.activation, build.linear, build.at("mlp")), build
        )
        self.index, self.has_experts, self.has_input = (
            index,
            bool(config.mixture),
            bool(config.block_input_size),
        )
        self.layer_scalar = nnx.Param(jnp.ones(1, build.dtype))
        if config.mixture is not None:
            self.router = Router(size, config.mixture, build)
            self.experts = ExpertMLPs(size, config.mixture, config.activation, build.at("experts"))
            self.post_feedforward_layernorm_1 = build.norm(size)
            self.pre_feedforward_layernorm_2 = build.norm(size)
            self.post_feedforward_layernorm_2 = build.norm(size)
        if config.block_input_size:
            self.per_layer_input_gate = build.linear(size, config.block_input_size)
            self.per_layer_projection = build.linear(config.block_input_size, size)
            self.post_per_layer_input_norm = build.norm(size)

    def __call__(self, x: jax.Array, step: Step, past: Any) -> tuple[jax.Array, Any]:
        x, present = super().__call__(x, step, past)
        if self.has_input:
            gate = ACTIVATIONS[self.mlp.activation](self.per_layer_input_gate(x).astype(jnp.float32))
            gated = gate.astype(x.dtype) * step.shared["block inputs"][:, :, self.index]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar[...].reshape(()), present

    def feed_forward(self, x: jax.Array) -> jax.Array:
        dense = super().feed_forward(x)
        if not self.has_experts:
            return dense
        tokens = x.reshape(-1, x.shape[-1])
        mixed = self.experts.mix(tokens, self.router(tokens), norm=self.pre_feedforward_layernorm_2)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(
            mixed.reshape(x.shape)
        )
