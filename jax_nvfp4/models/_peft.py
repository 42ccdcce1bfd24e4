"""PEFT's `adapter_config.json`: which layers have an adapter, and its rank and scale on each."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import read_json
from jax_nvfp4.models._fields import Fields

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# What PEFT puts before the model's own names.
PREFIX = "base_model.model."
# The key, in the metadata of our weight files, of the `Config.fingerprint` of the model that was adapted.
BASE_FINGERPRINT = "base_fingerprint"

# Keys that are read, or that do not change a trained adapter's results. Any other must be unset.
_KNOWN = re.compile(
    "peft_type|task_type|bias|init_lora_weights|r|lora_alpha|use_rslora|(rank|alpha)_pattern"
    "|(target|exclude)_modules|target_parameters|layers_(to_transform|pattern)|modules_to_save"
    "|base_model_name_or_path|revision|peft_version|auto_mapping|inference_mode|lora_dropout"
    "|ensure_weight_tying|megatron_core|qalora_group_size|eva_config|runtime_config"
)
# The others, such as PiSSA's and LoftQ's, change the base model's weights too.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The settings of a LoRA adapter. Layers have the names that transformers gives them."""

    fields: Fields

    @classmethod
    def read(cls, file: Path) -> "LoraConfig":
        """Raises `CheckpointError`, naming the key, for anything that is not implemented."""
        if not file.exists():
            raise CheckpointError(f"{file} is missing, so its folder is no PEFT adapter")
        fields = Fields(read_json(file), file)
        fields.choice("peft_type", ("LORA",))
        fields.choice("task_type", ("CAUSAL_LM",), "CAUSAL_LM")
        fields.choice("bias", ("none",), "none")
        fields.choice("init_lora_weights", _INITIALIZATIONS, True)
        for key, value in fields.values.items():
            if value and not _KNOWN.fullmatch(key):
                raise fields.error(key, "unset: it is not implemented")
        if not fields.get("target_modules") and not fields.get("target_parameters"):
            raise fields.error("target_modules", "a regex or a list of names")
        return cls(fields)

    def targets(self, layer: str) -> bool:
        """Tells whether PEFT gives a linear layer an adapter."""
        if self._names("exclude_modules", layer) or self.saves_whole(layer):
            return False
        if not self._names("target_modules", layer):
            return False
        wanted, chosen = self.fields.get("target_modules"), self.fields.indices("layers_to_transform")
        if isinstance(wanted, str) or layer in wanted or not chosen:
            return True
        for blocks in self._strings("layers_pattern") or [r"[^.]*"]:
            if match := self._fullmatch("layers_pattern", rf"(?:.*?\.)??{blocks}\.(?P<index>\d+)\..*", layer):
                return int(match["index"]) in chosen
        return False

    def targets_parameter(self, name: str) -> bool:
        """Tells whether PEFT gives an adapter to a parameter that is no linear layer's."""
        return any(f".{name}".endswith(f".{end}") for end in self._strings("target_parameters"))

    @property
    def swaps_experts_axes(self) -> bool:
        """Whether a PEFT wrote it that took stacked experts for `[E, K, N]`."""
        version = tuple(map(int, re.findall(r"\d{1,9}", str(self.fields.get("peft_version", "")))[:3]))
        return () < version < (0, 19, 1)

    def saves_whole(self, layer: str) -> bool:
        """Tells whether `modules_to_save` names a layer, or a module that holds it."""
        return any(f".{name}." in f".{layer}." for name in self._strings("modules_to_save"))

    def rank(self, layer: str) -> int:
        return self._setting("rank_pattern", "r", layer).count("r", 8)

    def scale(self, layer: str) -> float:
        alpha = self._setting("alpha_pattern", "lora_alpha", layer).get("lora_alpha", 8)
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise CheckpointError(f"{self.fields.origin}: the alpha of {layer} is {alpha!r}, not a number")
        return alpha / (math.sqrt(self.rank(layer)) if self.fields.flag("use_rslora") else self.rank(layer))

    def _setting(self, patterns: str, key: str, layer: str) -> Fields:
        for pattern, value in self.fields.section(patterns).items():
            if self._fullmatch(patterns, rf"(.*\.)?({pattern})", layer):
                return Fields({key: value}, f"{self.fields.origin}, {patterns} {pattern!r}")
        return self.fields

    def _names(self, key: str, layer: str) -> bool:
        """A string is a regex for the whole name, and a list holds the names' ends."""
        if isinstance(regex := self.fields.get(key), str):
            return bool(self._fullmatch(key, regex, layer))
        return any(f".{layer}".endswith(f".{name}") for name in self._strings(key))

    def _strings(self, key: str) -> list[str]:
        value = self.fields.get(key) or []
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in values):
            raise self.fields.error(key, "a string or a list of them")
        return values

    def _fullmatch(self, key: str, regex: str, layer: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(regex, layer)
        except re.error as error:
            raise self.fields.error(key, f"made of valid regexes ({error})") from None


def describe(
    layers: Mapping[str, tuple[int, float]],
    targets: Iterable[str],
    parameters: Iterable[str],
    whole: Iterable[str],
    base: str | None,
) -> dict[str, Any]:
    """Makes the config for adapters of these ranks and scales. Only the exceptions go into patterns."""
    ranks = {layer: rank for layer, (rank, _) in layers.items()}
    alphas = {layer: _tidy(rank * scale) for layer, (rank, scale) in layers.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "bias": "none",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(layer): r for layer, r in ranks.items() if r != rank},
        "alpha_pattern": {re.escape(layer): a for layer, a in alphas.items() if a != alpha},
        "target_modules": sorted(targets),
        "modules_to_save": sorted(whole) or None,
    } | ({"target_parameters": names} if (names := sorted(parameters)) else {})


def _tidy(alpha: float) -> float:
    """Gives back the whole number that a scale was made from."""
    return round(alpha) if math.isclose(alpha, round(alpha)) else alpha
