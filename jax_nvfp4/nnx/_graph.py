"""Walks and edits the graph of an NNX model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jax_nvfp4.nnx._param import SwappedParam


@dataclasses.dataclass(frozen=True)
class Visit:
    """A module or variable, and one way to reach it."""

    path: str
    node: Any
    ancestors: tuple[Any, ...]


def walk(node: Any, path: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[Visit]:
    """Visits a shared node once for each path to it, where `nnx.iter_graph` keeps only the first."""
    if any(node is ancestor for ancestor in ancestors):
        return
    if is_node(node):
        yield Visit(path, node, ancestors)
    if isinstance(node, nnx.Variable | SwappedParam):
        return
    if isinstance(node, nnx.Pytree):
        children, ancestors = list(vars(node).items()), (*ancestors, node)
        children.sort(key=lambda item: (len(item[0]) * item[0].isdigit(), item[0]))
    else:
        leaves = jax.tree.leaves_with_path(node, is_leaf=is_node)
        children = [(jax.tree_util.keystr(p, simple=True, separator="."), v) for p, v in leaves if is_node(v)]
    for name, child in children:
        yield from walk(child, f"{path}.{name}" if path else name, ancestors)


def replace_child(parent: Any, old: Any, new: Any) -> None:
    """Puts `new` wherever a module holds `old`, as an attribute or in a container."""
    for name, value in list(vars(parent).items()):
        if any(leaf is old for leaf in jax.tree.leaves(value, is_node)):
            setattr(
                parent, name, jax.tree.map(lambda leaf: new if leaf is old else leaf, value, is_leaf=is_node)
            )


def is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
