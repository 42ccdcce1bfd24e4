"""The decoder's hyperparameters, from a Hugging Face `config.json` in its old or new spelling."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.models._rope import Rope

# What transformers assumes for a key that is absent, where the families differ.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768},
}
_MAX_COUNT = 2**30
_MAX_LAYERS = 4096


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The mixture-of-experts layers of a model."""

    layers: tuple[int, ...]
    num_experts: int
    experts_per_token: int
    intermediate_size: int
    normalize_weights: bool


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a decoder. `Config.from_dict` makes one from the content of a `config.json`.

    Attributes:
        context_length: The most tokens that a sequence may hold.
        stop_tokens: The tokens that end generation.
        source: The `config.json` that this came from, as text, which `save` writes back.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_epsilon: float
    rope: Rope
    attention_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    mixture: Mixture | None
    stop_tokens: tuple[int, ...]
    source: str = dataclasses.field(repr=False)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], origin: object = "config") -> "Config":
        """Raises `CheckpointError`, naming `origin` and the key, for anything that is not implemented."""
        fields = Fields(config, origin)
        family = fields.choice("model_type", tuple(_FAMILY_DEFAULTS))
        fields = Fields({**_FAMILY_DEFAULTS[family], **config}, origin)
        _refuse_other_architectures(fields)

        hidden_size, num_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        num_kv_heads = fields.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise fields.error("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
        head_dim = fields.count("head_dim", hidden_size // num_heads)
        if head_dim % 2:
            raise fields.error("head_dim", "even")
        num_layers = fields.count("num_hidden_layers", limit=_MAX_LAYERS)
        context_length = fields.count("max_position_embeddings")
        rope = _read_rope(fields, context_length)
        if rope.kind in ("linear", "yarn"):
            context_length = max(context_length, int(min(rope.factor * rope.trained_length, _MAX_COUNT)))
        return cls(
            vocab_size=fields.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            context_length=context_length,
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            rope=rope,
            attention_bias=fields.flag("attention_bias"),
            mlp_bias=family == "llama" and fields.flag("mlp_bias"),
            qk_norm=family != "llama",
            tied_head=fields.flag("tie_word_embeddings"),
            mixture=_read_mixture(fields, num_layers) if family == "qwen3_moe" else None,
            stop_tokens=fields.indices("eos_token_id"),
            source=json.dumps(dict(config)),
        )

    def is_mixture(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers


@dataclasses.dataclass
class Fields:
    """Checked access to a JSON object. A null counts as absent."""

    values: Mapping[str, Any]
    origin: object

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def error(self, key: str, needed: str) -> CheckpointError:
        given = "missing" if self.get(key) is None else f"{self.values[key]!r:.80}"
        return CheckpointError(f"{self.origin}: {key} is {given}; it must be {needed}")

    def count(self, key: str, default: int | None = None, limit: int = _MAX_COUNT) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= limit or value != int(value):
            raise self.error(key, f"a whole number from 1 to {limit}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.error(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.error(key, "true or false")
        return bool(value)

    def choice(self, key: str, supported: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            raise self.error(key, f"{' or '.join(map(json.dumps, supported))}: nothing else is implemented")
        return value

    def indices(self, key: str) -> tuple[int, ...]:
        value = self.get(key, [])
        values = value if isinstance(value, list) else [value]
        if any(type(index) is not int for index in values):
            raise self.error(key, "a whole number or a list of them")
        return tuple(values)


def _refuse_other_architectures(fields: Fields) -> None:
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    fields.choice("rope_interleaved", (False,), False)
    fields.choice("is_causal", (True,), True)
    fields.choice("use_sliding_window", (False,), False)
    layer_types = fields.get("layer_types", [])
    if not isinstance(layer_types, list) or any(kind != "full_attention" for kind in layer_types):
        raise fields.error("layer_types", '"full_attention" throughout: nothing else is implemented')
    classes = fields.get("architectures", [])
    known = ("LlamaForCausalLM", "LLaMAForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")
    if not isinstance(classes, list) or any(name not in known for name in classes):
        raise fields.error("architectures", "a Llama, Qwen3 or Qwen3-MoE causal language model")


def _read_rope(fields: Fields, context_length: int) -> Rope:
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    section = fields.get(key, {})
    if not isinstance(section, dict) or any(isinstance(value, dict) for value in section.values()):
        raise fields.error(key, "one object of rope parameters")
    # Old configs keep some keys beside the section, and say `type` for `rope_type`.
    inherited = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if isinstance(new_section := fields.get("rope_parameters"), dict):
        inherited["rope_theta"] = inherited["rope_theta"] or new_section.get("rope_theta")
    rope = Fields({**inherited, "rope_type": section.get("type"), **section}, fields.origin)

    rope.choice("partial_rotary_factor", (1,), 1)
    kind = rope.choice("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    theta = rope.number("rope_theta", 10000.0)
    if theta <= 1:
        raise rope.error("rope_theta", "greater than 1")
    if kind == "default":
        return Rope(theta)
    factor = rope.number("factor")
    trained_length = rope.count("original_max_position_embeddings", context_length)
    if kind == "linear":
        return Rope(theta, kind, factor, trained_length)
    if kind == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if fast < slow:
            raise rope.error("high_freq_factor", "at least low_freq_factor")
        return Rope(theta, kind, factor, trained_length, slow, fast)
    for name in ("mscale", "mscale_all_dim"):
        rope.choice(name, (None,))
    amplitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    return Rope(theta, kind, factor, trained_length, slow, fast, rope.flag("truncate", True), amplitude)


def _read_mixture(fields: Fields, num_layers: int) -> Mixture:
    num_experts = fields.count("num_local_experts" if fields.get("num_local_experts") else "num_experts")
    step, dense_layers = fields.count("decoder_sparse_step", 1), fields.indices("mlp_only_layers")
    return Mixture(
        layers=tuple(i for i in range(step - 1, num_layers, step) if i not in dense_layers),
        num_experts=num_experts,
        experts_per_token=fields.count("num_experts_per_tok", limit=num_experts),
        intermediate_size=fields.count("moe_intermediate_size"),
        normalize_weights=fields.flag("norm_topk_prob"),
    )
