"""Opens a PEFT folder, checks it against a checkpoint, and applies it."""

import copy
import dataclasses
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import jax.numpy as jnp
import numpy as np

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import Location, locate
from jax_nvfp4.checkpoint._read import Checkpoint, to_device
from jax_nvfp4.checkpoint._safetensors import Stored, read_header
from jax_nvfp4.checkpoint._scheme import text_config
from jax_nvfp4.checkpoint._tensors import Tensor, is_float, split_name
from jax_nvfp4.models._config import NAMINGS, Config
from jax_nvfp4.models._peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FINGERPRINT, PREFIX, LoraConfig
from jax_nvfp4.models._slots import Slot
from jax_nvfp4.nnx._parts import PartAdapter, attach

_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# The matrices that are no `nnx.Linear` in a decoder.
_NO_ADAPTER = re.compile(r"\.(experts\..*|embed_\w+|gate|router\..*|shared_expert_gate|in_proj_[ab])$")


@dataclasses.dataclass(frozen=True)
class Update:
    """What an adapter adds to one weight: `scale * b @ a`, of `a [rank, K]` and `b [N, rank]`."""

    a: Stored
    b: Stored
    scale: float

    def matrix(self) -> np.ndarray:
        return (self.scale * _read_finite(self.b)) @ _read_finite(self.a)


@dataclasses.dataclass(frozen=True)
class Updated(Tensor):
    """A dense checkpoint's tensor with an adapter merged in. It keeps the dtype that it is stored in."""

    base: Tensor
    update: Update | None

    def read(self, dtype: np.dtype | None) -> np.ndarray:
        value = cast(np.ndarray, self.base.read(np.dtype(np.float32)))
        value = value + self.update.matrix() if self.update else value
        with np.errstate(over="ignore"):
            value = value.astype(self.stored.dtype if dtype is None else dtype)
        if not np.isfinite(value).all():
            raise self.stored.error(f"is not finite in {value.dtype} once the adapter is merged")
        return value


@dataclasses.dataclass
class Adapter:
    """A PEFT adapter that fits a checkpoint. Tensors have the checkpoint's names.

    Attributes:
        updates: The low-rank updates.
        replacements: The tensors that it holds whole, such as those of `modules_to_save`.
        unused: Its tensors that text does not need, such as a vision tower's.
    """

    folder: Path
    config: Config
    updates: dict[str, Update] = dataclasses.field(default_factory=dict)
    replacements: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    unused: list[Stored] = dataclasses.field(default_factory=list)

    @classmethod
    def open(cls, path_or_repo: Location, checkpoint: Checkpoint, config: Config) -> "Adapter":
        """Raises `CheckpointError` if it is damaged, is not implemented, or was made for another model."""
        folder = locate(path_or_repo, (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        settings = LoraConfig.read(folder / ADAPTER_CONFIG)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are never read")
        tensors, metadata = read_header(folder / ADAPTER_WEIGHTS)
        if metadata.get(BASE_FINGERPRINT, config.fingerprint) != config.fingerprint:
            raise CheckpointError(
                f"{folder} was made for another model, {settings.fields.get('base_model_name_or_path')}: "
                f"{checkpoint.location} has other weights in its norms"
            )
        adapter = cls(folder, config)
        adapter._read(tensors, settings, adapter._with_both_ends(checkpoint))
        if config.tied_head and adapter._changes_an_end and settings.fields.flag("ensure_weight_tying"):
            raise settings.fields.error("ensure_weight_tying", "false: it is not implemented")
        return adapter

    def apply(self, checkpoint: Checkpoint, merge: bool) -> Checkpoint:
        """Returns the checkpoint with the replacements and, if `merge`, with the updates too.

        A tied head becomes a layer of its own if the adapter changes it or the embedding, as in PEFT.
        """
        tensors, content = dict(checkpoint), copy.deepcopy(checkpoint.config)
        if self.config.tied_head and self._changes_an_end:
            tensors = self._with_both_ends(checkpoint)
            for section in (content, text_config(content)):
                section["tie_word_embeddings"] = False  # type: ignore[index]
        for name in self.replacements:
            for scale in ("input_scale", "pre_quant_scale"):
                tensors.pop(split_name(name)[0] + scale, None)
        if not merge:
            return checkpoint.with_content(tensors | self.replacements, content)
        for name in self.updates.keys() | self.replacements.keys():
            base = self.replacements.get(name, tensors[name])
            tensors[name] = Updated(tensors[name].stored, base, self.updates.get(name))
        return checkpoint.with_content(tensors, content)

    def attach_to(self, slots: Iterable[Slot]) -> None:
        """Gives a decoder's layers the updates, as adapters in float32."""
        for slot in slots:
            start = 0
            for name, width in zip(slot.rows[0], slot.widths, strict=True):
                if update := self.updates.get(name):
                    if slot.layout is None:
                        raise update.a.error("adapts a layer that takes no adapter")
                    a, b = (to_device(_read_finite(factor).T, None) for factor in (update.a, update.b))
                    attach(slot.layers[0], name.split(".")[-2], PartAdapter(a, b, update.scale, start))
                start += width

    @property
    def _ends(self) -> tuple[str, str]:
        return f"{self.config.prefix}embed_tokens.weight", f"{self.config.head_name}.weight"

    @property
    def _changes_an_end(self) -> bool:
        return any(name in self.updates or name in self.replacements for name in self._ends)

    def _with_both_ends(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors, with a tied embedding and head under both their names."""
        stored = [checkpoint[name] for name in self._ends if name in checkpoint]
        tied = dict.fromkeys(self._ends, stored[0]) if self.config.tied_head and stored else {}
        return dict(checkpoint) | {name: tensor for name, tensor in tied.items() if name not in checkpoint}

    def _read(self, tensors: dict[str, Stored], settings: LoraConfig, base: dict[str, Tensor]) -> None:
        names = {name.removeprefix(PREFIX): stored for name, stored in tensors.items()}
        # The adapter and the checkpoint may come from different generations of transformers.
        theirs = next((n for n in NAMINGS[::-1] if any(name.startswith(n[0]) for name in names)), NAMINGS[0])
        ours = (self.config.prefix, self.config.head_name)
        for name, stored in names.items():
            factor = _FACTOR.fullmatch(name)
            key = renamed(
                f"{factor[1]}.weight" if factor else name.replace(".base_layer.", "."), theirs, ours
            )
            if self.config.ignores(name) or self.config.ignores(key):
                self.unused.append(stored)
            elif ".experts." in name or (".lora_" in name and (not factor or _NO_ADAPTER.search(factor[1]))):
                raise stored.error(
                    "is not implemented: experts, routers, gates and embeddings take no adapter"
                )
            elif key not in base:
                raise stored.error("has no place in the model, so the adapter was made for another one")
            elif factor:
                self.updates[key] = _update(factor[1], stored, names, settings, base[key].shape)
            else:
                _check_shape(stored, base[key].shape)
                self.replacements[key] = Tensor(stored)
                # PEFT also saves an embedding or a head that it does not copy. Such a one stays tied.
                is_copy = settings.saves_whole(split_name(name)[0][:-1])
                for end in self._ends if self.config.tied_head and key in self._ends and not is_copy else ():
                    self.replacements.setdefault(end, Tensor(stored))
        if not self.updates:
            raise CheckpointError(f"{self.folder / ADAPTER_WEIGHTS} adapts no layer of the language model")

        for key, tensor in base.items():
            layer, suffix = split_name(renamed(key, ours, theirs))
            if suffix != "weight" or self.config.ignores(key) or ".experts." in key:
                continue
            is_linear = len(tensor.shape) == 2 and not _NO_ADAPTER.search(layer[:-1])
            if (is_linear and settings.targets(layer[:-1]) and key not in self.updates) or (
                settings.saves_whole(layer[:-1]) and key not in self.replacements
            ):
                raise CheckpointError(
                    f"{self.folder} has no tensor for {layer[:-1]}, which its {ADAPTER_CONFIG} selects, so "
                    "the adapter was made for another model"
                )


def renamed(name: str, old: tuple[str, str], new: tuple[str, str]) -> str:
    """Translates a tensor's name between two of `NAMINGS`."""
    for before, after in ((f"{old[1]}.", f"{new[1]}."), (old[0], new[0])):
        if name.startswith(before):
            return after + name.removeprefix(before)
    return name


def fingerprint(checkpoint: Checkpoint, config: Config) -> str:
    """Hashes the blocks' input norms. They tell models of one shape apart, and quantizing keeps them."""
    digest = hashlib.sha256()
    for i in range(config.num_layers):
        if norm := checkpoint.get(f"{config.prefix}layers.{i}.input_layernorm.weight"):
            digest.update(norm.stored.read().astype(jnp.bfloat16).tobytes())
    return digest.hexdigest()


def _update(
    layer: str, found: Stored, tensors: dict[str, Stored], settings: LoraConfig, shape: tuple[int, ...]
) -> Update:
    a, b = (tensors.get(f"{layer}.lora_{factor}.weight") for factor in "AB")
    if a is None or b is None:
        raise found.error("lacks its other factor")
    if len(shape) != 2:
        raise found.error("is not implemented: only linear layers take an adapter")
    if not settings.targets(layer):
        raise found.error(f"adapts a layer that {ADAPTER_CONFIG} does not select")
    rank = settings.rank(layer)
    if a.shape[:1] != (rank,):
        raise a.error(f"is {a.describe()}, but {ADAPTER_CONFIG} gives it rank {rank}")
    _check_shape(a, (rank, shape[1]))
    _check_shape(b, (shape[0], rank))
    return Update(a, b, settings.scale(layer))


def _check_shape(stored: Stored, shape: tuple[int, ...]) -> None:
    if not is_float(stored.dtype) or stored.dtype.itemsize == 1:
        raise stored.error(f"is {stored.describe()}, but must hold floats of 16 bits or more")
    if stored.shape != shape:
        raise stored.error(
            f"is {stored.describe()} where the model needs {list(shape)}, "
            "so the adapter was made for another one"
        )


def _read_finite(stored: Stored) -> np.ndarray:
    value = stored.read().astype(np.float32)
    if not np.isfinite(value).all():
        raise stored.error("holds a NaN or an infinity")
    return value
