"""Checked access to the keys of a model's JSON files."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from jax_nvfp4.checkpoint import CheckpointError

MAX_COUNT = 2**30


@dataclasses.dataclass
class Fields:
    """Reads typed values from a JSON object, and raises errors that name the key. A null counts as absent."""

    values: Mapping[str, Any]
    origin: object

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def error(self, key: str, needed: str) -> CheckpointError:
        given = "missing" if self.get(key) is None else f"{self.values[key]!r:.80}"
        return CheckpointError(f"{self.origin}: {key} is {given}; it must be {needed}")

    def count(self, key: str, default: int | None = None, limit: int = MAX_COUNT) -> int:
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

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length:
            raise self.error(key, f"a list of {length} numbers")
        return tuple(Fields({key: value}, self.origin).number(key) for value in values)

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return value

    def optional_count(self, key: str, limit: int = MAX_COUNT) -> int:
        """Reads a count that may be 0 or absent."""
        return self.count(key, limit=limit) if self.get(key, 0) != 0 else 0
