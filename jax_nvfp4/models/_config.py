"""`Config`: a decoder's hyperparameters, and the interface that each family implements."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_nvfp4.checkpoint._engines import is_auxiliary
from jax_nvfp4.checkpoint._origin import Origin
from jax_nvfp4.checkpoint._tensors import split_name
from jax_nvfp4.models._attention import AttentionSpec
from jax_nvfp4.models._builder import Builder
from jax_nvfp4.models._fields import MAX_COUNT, Fields
from jax_nvfp4.models._mlp import ACTIVATIONS, Mixture
from jax_nvfp4.models._rope import Rope, read_rope, rope_keys
from jax_nvfp4.models._slots import Source
from jax_nvfp4.models._step import Step

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_LAYERS = 4096
# The prefix of the text model's tensors and the head's name: alone, and in both generations of wrappers.
NAMINGS = (
    ("model.", "lm_head"),
    ("model.language_model.", "lm_head"),
    ("language_model.model.", "language_model.lm_head"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder. `Config.from_dict` makes one from the content of a `config.json`.

    Each file of `_families/` has a subclass, which sets the class attributes and overrides the methods
    in which its family differs.

    Attributes:
        context_length: The most tokens that a sequence may hold.
        stop_tokens: The tokens that end generation.
        logit_cap: If given, the logits are `logit_cap * tanh(logits / logit_cap)`.
        source: The `config.json` that this came from, as text, which `save` writes back.
        prefix: What the checkpoint's names of the text model's tensors start with.
        head_name: The checkpoint's name of the head.
        origin: What `save` needs of the checkpoint that the model was loaded from.
        fingerprint: Identifies that checkpoint, dense or quantized, for the adapters that are made for it.
        adapter_tensors: The names of the tensors that a loaded adapter replaced.
    """

    # The values of `model_type` and of `architectures` that the family runs.
    model_types: ClassVar[tuple[str, ...]]
    architectures: ClassVar[tuple[str, ...]]
    # The values of `model_type` of multimodal models whose `text_config` is of this family.
    wrapper_types: ClassVar[tuple[str, ...]] = ()
    # What transformers assumes for the keys that a config leaves out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The layers of one input that the decoder may join, under the name of the joined layer. Serving engines
    # join them too, so a quantizer gives each group one second-level scale. One that is stored joined is its
    # own only part.
    joins: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }
    # The layers that tensor parallelism splits along K, because they return to the residual stream.
    row_parallel_layers: ClassVar[tuple[str, ...]] = ("o_proj", "down_proj")
    # Norms multiply by this plus their weight.
    norm_offset: ClassVar[float] = 0.0
    # The values of `layer_types` that the family implements.
    block_types: ClassVar[tuple[str, ...]] = (FULL,)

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
    activation: str
    tied_head: bool
    stop_tokens: tuple[int, ...]
    layer_types: tuple[str, ...]
    sliding_window: int | None
    mixture: Mixture | None = None
    logit_cap: float | None = None
    source: str = dataclasses.field(repr=False)
    prefix: str = "model."
    head_name: str = "lm_head"
    origin: Origin | None = dataclasses.field(default=None, repr=False)
    fingerprint: str | None = dataclasses.field(default=None, repr=False)
    adapter_tensors: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @staticmethod
    def from_dict(config: Mapping[str, Any], origin: object = "config") -> "Config":
        """Raises `CheckpointError`, naming `origin` and the key, for anything that is not implemented."""
        from jax_nvfp4.models._families import FAMILIES  # They subclass this class.

        fields = Fields(config, origin)
        family = FAMILIES[fields.choice("model_type", tuple(FAMILIES))]
        classes = fields.get("architectures", [])
        if not isinstance(classes, list) or any(name not in family.architectures for name in classes):
            raise fields.error("architectures", " or ".join(family.architectures))
        if config["model_type"] in family.wrapper_types:
            return family(**family._read_wrapped(fields), source=json.dumps(dict(config)))
        return family(
            **family.read(Fields({**family.defaults, **config}, origin)), source=json.dumps(dict(config))
        )

    @classmethod
    def _read_wrapped(cls, wrapper: Fields) -> dict[str, Any]:
        """Reads the text model of a multimodal one. Either level may tie the head or name stop tokens."""
        text = Fields(wrapper.section("text_config"), f"{wrapper.origin}, text_config")
        text.choice("model_type", cls.model_types, cls.model_types[0])
        values = cls.read(Fields({**cls.defaults, **text.values}, text.origin))
        key = "tie_word_embeddings"
        if wrapper.get(key) is not None:
            values["tied_head"] = wrapper.flag(key) or text.flag(key)
        values["stop_tokens"] = tuple(dict.fromkeys(wrapper.indices("eos_token_id") + values["stop_tokens"]))
        return values | {"prefix": "model.language_model."}

    @classmethod
    def read(cls, fields: Fields) -> dict[str, Any]:
        """Reads the constructor's arguments, and refuses settings that the family does not implement."""
        fields.choice("rope_interleaved", (False,), False)
        fields.choice("per_layer_config", ({},), {})
        fields.choice("is_causal", (True,), True)
        num_layers = fields.count("num_hidden_layers", limit=_MAX_LAYERS)
        layer_types = fields.get("layer_types", cls.default_layer_types(fields, num_layers))
        is_list = isinstance(layer_types, list) and len(layer_types) >= num_layers
        if not is_list or any(kind not in cls.block_types for kind in layer_types):
            raise fields.error(
                "layer_types", f"{' or '.join(cls.block_types)} for each of {num_layers} layers"
            )

        hidden_size, num_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        num_kv_heads = fields.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise fields.error("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
        head_dim = fields.count("head_dim", hidden_size // num_heads)
        if head_dim % 2:
            raise fields.error("head_dim", "even")
        context_length = fields.count("max_position_embeddings")
        rope = cls.read_rope(fields, head_dim)
        if rope.kind in ("linear", "yarn"):
            context_length = max(context_length, int(min(rope.factor * rope.trained_length, MAX_COUNT)))
        return {
            "vocab_size": fields.count("vocab_size"),
            "hidden_size": hidden_size,
            "intermediate_size": fields.count("intermediate_size"),
            "num_layers": num_layers,
            "num_heads": num_heads,
            "num_kv_heads": num_kv_heads,
            "head_dim": head_dim,
            "context_length": context_length,
            "norm_epsilon": fields.number("rms_norm_eps", 1e-6),
            "rope": rope,
            "activation": fields.choice("hidden_act", tuple(ACTIVATIONS), "silu"),
            "tied_head": fields.flag("tie_word_embeddings"),
            "stop_tokens": fields.indices("eos_token_id"),
            "layer_types": tuple(layer_types[:num_layers]),
            "sliding_window": fields.count("sliding_window") if SLIDING in layer_types else None,
        }

    @classmethod
    def default_layer_types(cls, fields: Fields, num_layers: int) -> list[str]:
        """Derives `layer_types` from the keys that older configs have instead."""
        fields.choice("use_sliding_window", (False,), False)
        return [FULL] * num_layers

    @classmethod
    def read_rope(cls, fields: Fields, head_dim: int) -> Rope:
        return read_rope(rope_keys(fields), fields, head_dim)

    def check_tokens(self, ids: np.ndarray) -> None:
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise ValueError(f"Token ids must lie in [0, {self.vocab_size}), got {ids.min()} to {ids.max()}.")

    def attention(self, index: int) -> AttentionSpec:
        """Describes the attention of block `index`."""
        window = self.sliding_window if self.layer_types[index] == SLIDING else None
        return AttentionSpec(
            self.num_heads, self.num_kv_heads, self.head_dim, self.rope, self.head_dim**-0.5, window
        )

    def make_extra_layers(self, build: Builder) -> dict[str, nnx.Module]:
        """Makes what the decoder holds beside its embedding, blocks, norm and head, by attribute name."""
        return {}

    def embed(self, decoder: Any, ids: jax.Array, step: Step) -> jax.Array:
        """Computes the first block's input."""
        return decoder.embed_tokens(ids)

    def make_block(self, index: int, build: Builder) -> nnx.Module:
        """Makes block `index`: a module that maps `(x, step, past)` to its output and its updated cache."""
        raise NotImplementedError

    def empty_cache(self, index: int, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        """Makes the cache of block `index`, which may be any pytree."""
        return self.attention(index).empty_cache(batch, capacity, dtype)

    def stored_name(self, path: str) -> Source:
        """Maps the path of a decoder's layer to the layers of the checkpoint that it holds."""
        parent, layer = split_name(self.head_name if path == "lm_head" else self.prefix + path)
        parts = self.joins.get(layer, (layer,))
        if self.mixture is not None and parent.endswith(".experts."):
            return [tuple(f"{parent}{i}.{part}" for part in parts) for i in range(self.mixture.num_experts)]
        return tuple(parent + part for part in parts)

    def ignores(self, name: str) -> bool:
        """Tells whether text does not depend on a checkpoint's tensor, such as one of a vision tower."""
        return is_auxiliary(name) and not name.startswith(f"{self.prefix}layers.")
