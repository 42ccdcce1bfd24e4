"""Chooses the layers of a dense checkpoint to quantize, so that serving engines can load the result."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.patterns import Patterns, Selection
from jax_nvfp4.checkpoint._engines import HEAD, experts_of, is_auxiliary, joined_with, layer_of
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._experts import DOWN, GATE_UP, stays_stacked, with_experts_apart
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._scheme import text_config
from jax_nvfp4.checkpoint._tensors import FP8Weight, NVFP4Weight, Tensor, split_name

# The ends of the names of a decoder block's matrices. Any other is refused: a matrix that is no linear layer,
# or that an engine reads directly, would be packed into a folder that does not load.
_KEPT_DENSE = {
    "a router": r"\.(gate|gate\.wg|router|router\.\w+|shared_expert_gate)$",
    "sets a gate or a time step": r"\.(in_proj_(a|b|ba)|dt_proj|x_proj)$",
    "chooses the keys to attend to": r"\.indexer\.",
    "not a linear layer": r"(conv\w*|norm|bias|A_log|inv_freq)$",
}
_LINEAR = re.compile(
    r"\.(\w+_proj|[qk]v?_[ab]_proj\w*|in_proj_(qkv|z|qkvz)|w[123qkvo]|wqkv|Wqkv|W_pack|fc[12]|fc_(in|out)|c_attn"
    r"|c_fc(_[01])?|query_key_value|dense(_h_to_4h|_4h_to_h)?|(input|output)_linear"
    r"|per_layer_(input_gate|projection))$"
)
# A list of layers, unlike one of blocks, has `weight` right after the number.
_BLOCK = re.compile(r"((?:.*?\.)??)(\d+)\.(?!weight$)")


@dataclasses.dataclass(frozen=True)
class Choice:
    """What quantizing a checkpoint writes.

    Attributes:
        tensors: Its tensors, with the stacked experts that engines need one by one taken apart.
        left_dense: For the name of each tensor of two or more axes, why it stays dense, or `None`.
        joins: The groups of layers that the model's family joins.
    """

    tensors: dict[str, Tensor]
    left_dense: dict[str, str | None]
    joins: Collection[tuple[str, ...]]

    def joined(self, name: str) -> list[str]:
        """Returns the packed weights that share the second-level scale of `name`, itself included."""
        names = {name, *(f"{layer}.weight" for layer in joined_with(layer_of(name), self.joins))}
        return [name for name in names if name in self.left_dense and not self.left_dense[name]]

    @property
    def packed(self) -> list[str]:
        return [name for name, reason in self.left_dense.items() if reason is None]


def choose(
    checkpoint: Checkpoint, exclude: Patterns, head: bool, joins: Collection[tuple[str, ...]]
) -> Choice:
    """Chooses the linear layers of the language model's blocks, and its head if asked.

    Raises:
        CheckpointError: Part of the model would stay dense for no reason that the user gave or engines have.
    """
    config = checkpoint.config
    for tensor in checkpoint.values():
        if isinstance(tensor, NVFP4Weight | FP8Weight):
            raise tensor.stored.error("is already quantized; start from the unquantized model")
    if config.get("is_encoder_decoder"):
        raise CheckpointError(f"{checkpoint.folder} is an encoder-decoder; only decoders can be quantized")
    blocks = _Blocks.find(checkpoint)
    heads = [name for name in checkpoint if _is_head(name)]
    if head and (
        not heads or text_config(config).get("tie_word_embeddings", config.get("tie_word_embeddings"))
    ):
        raise ValueError(f"{checkpoint.folder} has no {HEAD} to quantize: its head is tied to the embedding.")

    apart = with_experts_apart(checkpoint, config, lambda module: blocks.reason_to_skip(module) is None)
    matrices = {name: tensor for name, tensor in apart.items() if len(tensor.shape) > 1}
    stacks = {name: layer_of(t.stored.name) for name, t in matrices.items() if name not in checkpoint}
    selection = Selection.of(None, exclude, [*map(layer_of, matrices), *stacks.values()])

    left_dense: dict[str, str | None] = {}
    for name, tensor in matrices.items():
        if name in heads:
            reason = None if head else "the head"
        else:
            reason = blocks.reason_to_skip(name) or _kept_dense(layer_of(name))
        paths = [*joined_with(layer_of(name), joins), stacks.get(name, layer_of(name))]
        left_dense[name] = reason or selection.reason_to_skip(paths) or _check_layer(name, tensor, config)

    dense_experts = _wholly_dense_experts(left_dense)
    tensors = with_experts_apart(
        checkpoint, config, lambda module: module not in dense_experts and not blocks.reason_to_skip(module)
    )
    for name, stack in stacks.items():
        if name not in tensors:
            left_dense[stack if stack in tensors else f"{stack}.weight"] = left_dense.pop(name)
    if all(left_dense.values()):
        raise CheckpointError(f"{checkpoint.folder} has no linear layer left to quantize")
    return Choice(tensors, left_dense, joins)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """The language model's blocks: their names are `prefix`, then a number below `count`."""

    prefix: str
    count: float

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "_Blocks":
        names = [name for name in checkpoint if len(checkpoint[name].shape) > 1 and not is_auxiliary(name)]
        prefixes = sorted({match[1] for name in names if (match := _BLOCK.match(name))})
        if len(prefixes) > 1:
            prefixes = [prefix for prefix in prefixes if "language_model." in prefix] or prefixes
        if len(prefixes) > 1:
            prefixes = [p for p in prefixes if _has_embedding_beside(p, checkpoint)] or prefixes
        if len(prefixes) != 1:
            found = " and ".join(f"{prefix}*" for prefix in prefixes) or "none"
            raise CheckpointError(
                f"{checkpoint.folder} must have one stack of decoder blocks to quantize, and has {found}"
            )
        config = text_config(checkpoint.config)
        count = config.get("num_hidden_layers")
        # DeepSeek and GLM number their multi-token-prediction blocks on from the model's.
        has_more = type(count) is int and config.get("num_nextn_predict_layers")
        return cls(prefixes[0], count if has_more else float("inf"))  # type: ignore[arg-type]

    def reason_to_skip(self, name: str) -> str | None:
        match = _BLOCK.match(name)
        if is_auxiliary(name) or (match and match[1] == self.prefix and int(match[2]) >= self.count):
            return "not part of the language model"
        return None if match and match[1] == self.prefix else "outside the decoder's blocks"


def _has_embedding_beside(prefix: str, checkpoint: Checkpoint) -> bool:
    return f"{split_name(prefix[:-1])[0]}embed_tokens.weight" in checkpoint


def _is_head(name: str) -> bool:
    return f".{name}".endswith(f".{HEAD}.weight") and not is_auxiliary(name)


def _kept_dense(layer: str) -> str | None:
    return next((reason for reason, pattern in _KEPT_DENSE.items() if re.search(pattern, layer)), None)


def _check_layer(name: str, tensor: Tensor, config: Mapping[str, Any]) -> str | None:
    """Returns why a layer's shape keeps it dense, if it does. Raises if it is no layer that can be packed."""
    layer, shape = layer_of(name), tensor.shape

    def refuse(problem: str) -> CheckpointError:
        pattern = "experts" if experts_of(name) else split_name(layer)[1]
        return tensor.stored.error(
            f"is {tensor.stored.describe()}, {problem}. To leave it dense, exclude {pattern!r}"
        )

    is_stack = len(shape) == 3 and name.endswith((f".experts.{GATE_UP}", f".experts.{DOWN}"))
    is_linear = len(shape) == 2 and layer != name and (_LINEAR.search(layer) or _is_head(name))
    if not is_linear and not (is_stack and stays_stacked(config)):
        raise refuse(f"and how engines read it in NVFP4 is not known for {config.get('model_type')} models")
    # These two layers widen their input, so their shapes tell GPT-2's Conv1D from a linear layer.
    if layer.endswith((".c_attn", ".c_fc")) and shape[0] < shape[1]:
        raise tensor.stored.error("is a Conv1D weight [K, N], as in GPT-2, which has no NVFP4 form")
    if tensor.stored.dtype not in FLOAT_DTYPES or 0 in shape:
        raise refuse("which cannot be quantized")
    k = shape[1]  # Of [N, K] and of [E, K, N] alike.
    if k % BLOCK_SIZE and experts_of(name):
        raise refuse(f"and an expert's K must be a multiple of {BLOCK_SIZE}")
    return f"K is no multiple of {BLOCK_SIZE}" if k % BLOCK_SIZE else None


def _wholly_dense_experts(left_dense: dict[str, str | None]) -> set[str]:
    """Returns the modules whose experts all stay dense. Raises if only some of a module's would."""
    reasons: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name, reason in left_dense.items():
        if (module := experts_of(name)) and not _kept_dense(layer_of(name)):
            reasons[module][name] = reason
    for module, of_layer in reasons.items():
        dense = [name for name, reason in of_layer.items() if reason]
        if 0 < len(dense) < len(of_layer):
            raise ValueError(
                f"{layer_of(dense[0])} would stay dense ({of_layer[dense[0]]}), but engines need a layer's "
                f"experts all packed or all dense. Exclude the whole of {module!r}, or none of it."
            )
    return {module for module, of_layer in reasons.items() if all(of_layer.values())}
