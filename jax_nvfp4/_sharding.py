"""Keeps a primitive local under every kind of mesh."""

from typing import Any


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
