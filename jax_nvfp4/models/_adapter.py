"""Opens a PEFT folder, checks it against a checkpoint, and applies it."""

import copy
import dataclasses
import hashlib
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._engines import experts_of
from jax_nvfp4.checkpoint._experts import with_experts_apart
from jax_nvfp4.checkpoint._folder import Location, locate
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.checkpoint._safetensors import Stored, read_header
from jax_nvfp4.checkpoint._scheme import text_config
from jax_nvfp4.checkpoint._tensors import Tensor, is_float, split_name
from jax_nvfp4.models._config import NAMINGS, Config
from jax_nvfp4.models._peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FINGERPRINT, PREFIX, LoraConfig
from jax_nvfp4.models._stacked_adapters import LAYERS, unstacked, wrapper_names
from jax_nvfp4.models._updates import Update, Updated

_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# The matrices that are no `nnx.Linear` in a decoder. They are small, so their updates are merged at once.
_GATE = re.compile(r"\.(gate|router\.proj|shared_expert_gate|in_proj_[ab])$")
_EMBEDDING = re.compile(r"\.embed_\w+$")
_FIRST_EXPERT = ".0.down_proj.weight"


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
        base = with_experts_apart(
            adapter._with_both_ends(checkpoint), checkpoint.config, lambda module: not config.ignores(module)
        )
        adapter._read(tensors, settings, base)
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
        adapted_experts = set(map(experts_of, self.updates))
        tensors = with_experts_apart(tensors, checkpoint.config, lambda module: module in adapted_experts)
        for name in self.replacements:
            for scale in ("input_scale", "pre_quant_scale"):
                tensors.pop(split_name(name)[0] + scale, None)
        if not merge:
            return checkpoint.with_content(tensors | self.replacements, content)
        for name in self.updates.keys() | self.replacements.keys():
            base = self.replacements.get(name, tensors[name])
            tensors[name] = Updated(tensors[name].stored, base, self.updates.get(name))
        return checkpoint.with_content(tensors, content)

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
        modules = [
            key.removesuffix(_FIRST_EXPERT) for key in base if key.endswith(".experts" + _FIRST_EXPERT)
        ]
        for module in (module for module in modules if not self.config.ignores(module)):
            self._take_stacks(module, renamed(module, ours, theirs), names, settings, base)
        for name, stored in names.items():
            factor = _FACTOR.fullmatch(name)
            key = renamed(
                f"{factor[1]}.weight" if factor else name.replace(".base_layer.", "."), theirs, ours
            )
            if self.config.ignores(name) or self.config.ignores(key):
                self.unused.append(stored)
            elif ".lora_" in name and (not factor or _EMBEDDING.search(factor[1])):
                raise stored.error("is not implemented: embeddings take no adapter")
            elif ".experts." in name and key not in base and modules:
                raise stored.error(f"is no expert's factor that {ADAPTER_CONFIG} selects, in this model")
            elif key not in base:
                raise stored.error("has no place in the model, so the adapter was made for another one")
            elif factor:
                if key not in self.updates:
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
        self._check_complete(settings, base, modules, theirs)

        for key in [key for key in self.updates if _GATE.search(key.removesuffix(".weight"))]:
            update, weight = self.updates.pop(key), self.replacements.get(key, base[key])
            if type(weight) is not Tensor:
                raise update.stored.error(
                    "is not implemented: it adapts a router or a gate that is quantized"
                )
            self.replacements[key] = Updated(weight.stored, weight, update)

    def _take_stacks(
        self,
        module: str,
        theirs: str,
        tensors: dict[str, Stored],
        settings: LoraConfig,
        base: dict[str, Tensor],
    ) -> None:
        """Reads the adapters on a module's stacked experts, and removes them from `tensors`."""
        assert self.config.mixture is not None
        count = self.config.mixture.num_experts
        selected = [parameter for parameter in LAYERS if settings.targets_parameter(f"{theirs}.{parameter}")]
        for parameter, wrapper in wrapper_names(theirs, selected).items():
            name, layers = f"{theirs}.{parameter}", LAYERS[parameter]
            a, b = (tensors.pop(f"{wrapper}.lora_{factor}.weight", None) for factor in "AB")
            if a is None or b is None:
                raise self._missing(name)
            width, k = base[f"{module}.0.{layers[0]}.weight"].shape
            n, ranks = width * len(layers), count * settings.rank(name)
            swapped = (
                settings.swaps_experts_axes if n == k else (a.shape, b.shape) == ((ranks, n), (k, ranks))
            )
            _check_shape(a, (ranks, n if swapped else k))
            _check_shape(b, (k if swapped else n, ranks))
            firsts, seconds = unstacked(_read_finite(a), _read_finite(b), count, swapped)
            scale = settings.scale(name)
            for expert, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
                for layer, rows in zip(layers, np.split(second, len(layers)), strict=True):
                    self.updates[f"{module}.{expert}.{layer}.weight"] = Update(a, first, rows, scale)

    def _check_complete(
        self, settings: LoraConfig, base: dict[str, Tensor], modules: list[str], theirs: tuple[str, str]
    ) -> None:
        """Raises if the config selects what the adapter has no tensor for, or what the model lacks."""
        ours = (self.config.prefix, self.config.head_name)
        parameters = [*base, *(f"{module}.{parameter}" for module in modules for parameter in LAYERS)]
        if settings.fields.get("target_parameters") and not any(
            settings.targets_parameter(renamed(name, ours, theirs)) for name in parameters
        ):
            raise settings.fields.error("target_parameters", "names of this model's parameters")
        for key, tensor in base.items():
            layer, suffix = split_name(renamed(key, ours, theirs))
            if suffix != "weight" or self.config.ignores(key) or ".experts." in key:
                continue
            is_linear = len(tensor.shape) == 2 and not any(p.search(layer[:-1]) for p in (_GATE, _EMBEDDING))
            adapted = (is_linear and settings.targets(layer[:-1])) or settings.targets_parameter(
                layer + suffix
            )
            if (adapted and key not in self.updates) or (
                settings.saves_whole(layer[:-1]) and key not in self.replacements
            ):
                raise self._missing(layer[:-1])

    def _missing(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} has no tensor for {name}, which its {ADAPTER_CONFIG} selects, so the adapter was "
            "made for another model"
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
    if settings.targets_parameter(f"{layer}.weight"):
        layer += ".weight"
    elif not settings.targets(layer):
        raise found.error(f"adapts a layer that {ADAPTER_CONFIG} does not select")
    rank = settings.rank(layer)
    if a.shape[:1] != (rank,):
        raise a.error(f"is {a.describe()}, but {ADAPTER_CONFIG} gives it rank {rank}")
    _check_shape(a, (rank, shape[1]))
    _check_shape(b, (shape[0], rank))
    return Update(a, _read_finite(a), _read_finite(b), settings.scale(layer))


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
