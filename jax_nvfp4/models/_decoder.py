"""The Llama, Qwen3 and Qwen3-MoE decoder, from stock NNX layers.

Attributes have Hugging Face's names, except that projections of one input may be a single layer: `qkv_proj`
and `gate_up_proj`. A decode step is bound by the number of kernels as much as by memory.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4.models._attention import Cache, attend, causal_mask
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._rope import Rotation
from jax_nvfp4.nnx import DenseExperts

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class _Projecting(nnx.Module):
    """A module that starts with several projections of its input, held as one layer or apart."""

    def __init__(self, name: str, widths: tuple[int, ...], make: Callable[[int], Any], fuse: bool) -> None:
        self.widths = widths
        self.projections = (name,) if fuse else FUSED[name]
        for attribute, width in zip(self.projections, (sum(widths),) if fuse else widths, strict=True):
            setattr(self, attribute, make(width))

    def project(self, *inputs: jax.Array) -> list[jax.Array]:
        outputs = [getattr(self, attribute)(*inputs) for attribute in self.projections]
        if len(outputs) > 1:
            return outputs
        return jnp.split(outputs[0], list(itertools.accumulate(self.widths[:-1])), axis=-1)


class Attention(_Projecting):
    def __init__(self, config: Config, *, fuse: bool, **common: Any) -> None:
        linear: Any = functools.partial(nnx.Linear, use_bias=config.attention_bias, **common)
        width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        make = functools.partial(linear, config.hidden_size)
        super().__init__("qkv_proj", (width, kv_width, kv_width), make, fuse)
        self.o_proj = linear(width, config.hidden_size)
        self.head_dim, self.qk_norm = config.head_dim, config.qk_norm
        if config.qk_norm:
            self.q_norm = nnx.RMSNorm(config.head_dim, epsilon=config.norm_epsilon, **common)
            self.k_norm = nnx.RMSNorm(config.head_dim, epsilon=config.norm_epsilon, **common)

    def __call__(
        self, x: jax.Array, rotate: Rotation, mask: jax.Array, past: jax.Array | None, start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The output, and `past` with the new keys and values written from slot `start`."""
        q, k, v = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in self.project(x))
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        keys_values = jnp.concatenate([rotate(k), v], axis=2).swapaxes(1, 2)
        if past is not None:
            keys_values = jax.lax.dynamic_update_slice_in_dim(past, keys_values, start, axis=2)
        return self.o_proj(attend(rotate(q), keys_values, mask)), keys_values


class MLP(_Projecting):
    """SwiGLU over any kind of layer: `make(inputs, outputs)` builds one, and extra arguments reach each."""

    def __init__(self, size: int, width: int, make: Callable[[int, int], Any], *, fuse: bool) -> None:
        super().__init__("gate_up_proj", (width, width), functools.partial(make, size), fuse)
        self.down_proj = make(width, size)

    def __call__(self, x: jax.Array, *arguments: jax.Array) -> jax.Array:
        gate, up = self.project(x, *arguments)
        hidden = jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)
        return self.down_proj(hidden.astype(x.dtype), *arguments)


class Router(nnx.Module):
    """Not a `Linear`, so that no swap quantizes it: it is tiny, and its errors pick other experts."""

    def __init__(self, size: int, num_experts: int, *, param_dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        initialize = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
        self.weight = nnx.Param(initialize(rngs.params(), (num_experts, size), param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(jnp.dot(x, self.weight[...].T, preferred_element_type=jnp.float32))


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: Config, *, fuse: bool, **common: Any) -> None:
        assert config.mixture is not None
        self.mixture = config.mixture
        size, num_experts = config.hidden_size, self.mixture.num_experts
        self.gate = Router(size, num_experts, param_dtype=common["param_dtype"], rngs=common["rngs"])
        make = functools.partial(DenseExperts, num_experts, **common)
        self.experts = MLP(size, self.mixture.intermediate_size, make, fuse=fuse)

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        weights, chosen = jax.lax.top_k(self.gate(tokens), self.mixture.experts_per_token)
        if self.mixture.normalize_weights:
            weights /= weights.sum(-1, keepdims=True)
        order = jnp.argsort(chosen.ravel())
        group_sizes = (chosen.reshape(-1, 1) == jnp.arange(self.mixture.num_experts)).sum(0, jnp.int32)
        outputs = self.experts(tokens[order // self.mixture.experts_per_token], group_sizes)
        # Gathering each token's rows back, unlike a scatter-add, sums them in a fixed order.
        outputs = outputs[jnp.argsort(order).reshape(chosen.shape)]
        return (outputs * weights[..., None]).sum(1).astype(x.dtype).reshape(x.shape)


class DecoderLayer(nnx.Module):
    def __init__(self, config: Config, index: int, *, fuse: Callable[[str], bool], **common: Any) -> None:
        size = config.hidden_size
        self.input_layernorm = nnx.RMSNorm(size, epsilon=config.norm_epsilon, **common)
        self.self_attn = Attention(config, fuse=fuse(f"layers.{index}.self_attn.qkv_proj"), **common)
        self.post_attention_layernorm = nnx.RMSNorm(size, epsilon=config.norm_epsilon, **common)
        self.mlp: MLP | MixtureOfExperts
        if config.is_mixture(index):
            self.mlp = MixtureOfExperts(
                config, fuse=fuse(f"layers.{index}.mlp.experts.gate_up_proj"), **common
            )
        else:
            linear = functools.partial(nnx.Linear, use_bias=config.mlp_bias, **common)
            self.mlp = MLP(
                size, config.intermediate_size, linear, fuse=fuse(f"layers.{index}.mlp.gate_up_proj")
            )

    def __call__(
        self, x: jax.Array, rotate: Rotation, mask: jax.Array, past: jax.Array | None, start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        attended, keys_values = self.self_attn(self.input_layernorm(x), rotate, mask, past, start)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), keys_values


class Decoder(nnx.Module):
    """A causal language model. `load` gives one with a checkpoint's weights; this gives random ones.

    Args:
        config: Its shape.
        dtype: The dtype of its weights and activations.
        fuse: Whether q/k/v and gate/up are single layers, or the paths of those that are.
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        fuse: bool | Collection[str] = True,
        rngs: nnx.Rngs,
    ) -> None:
        def fuses(path: str) -> bool:
            return fuse if isinstance(fuse, bool) else path in fuse

        self.config, self.dtype = config, jnp.dtype(dtype)
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.dtype, "rngs": rngs}
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, **common)
        self.layers = nnx.List(
            DecoderLayer(config, i, fuse=fuses, **common) for i in range(config.num_layers)
        )
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.norm_epsilon, **common)
        if not config.tied_head:
            self.lm_head = nnx.Linear(config.hidden_size, config.vocab_size, use_bias=False, **common)

    def __call__(self, input_ids: ArrayLike) -> jax.Array:
        """Float32 logits `[..., T, vocabulary]` for token ids `[..., T]` at positions 0 to T - 1."""
        ids = jnp.asarray(input_ids)
        if ids.ndim == 0 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                f"input_ids must be integers [..., T], not empty; got {ids.dtype}{list(ids.shape)}."
            )
        hidden, _ = self.hidden_states(ids.reshape(-1, ids.shape[-1]))
        return self.logits(hidden).reshape(*ids.shape, -1)

    def hidden_states(self, ids: jax.Array, cache: Cache | None = None) -> tuple[jax.Array, Cache]:
        """The last layer's output for `ids [B, T]`, and `cache`, which must have room, with them appended."""
        batch, length = ids.shape
        if cache is None:
            start, padding, capacity = jnp.zeros((), jnp.int32), jnp.zeros(batch, jnp.int32), length
        else:
            start, padding, capacity = cache.length, cache.padding, cache.layers[0].shape[2]
        slots = start + jnp.arange(length, dtype=jnp.int32)
        rotate = self.config.rope.at(slots - padding[:, None], self.config.head_dim)
        mask = causal_mask(slots, capacity, padding)

        # A negative id would count from the end. Moved past the end, it gives NaN like any other non-token.
        x, present = self.embed_tokens(jnp.where(ids < 0, self.config.vocab_size, ids.astype(jnp.int32))), []
        for i, layer in enumerate(self.layers):
            x, keys_values = layer(x, rotate, mask, None if cache is None else cache.layers[i], start)
            present.append(keys_values)
        return x, Cache(tuple(present), start + length, padding)

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.embed_tokens.attend if self.config.tied_head else self.lm_head
        return head(self.norm(hidden)).astype(jnp.float32)
