"""Separates the arrays in a tree, which JAX traces, from its other leaves."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY = object()


def is_array(leaf: Any) -> bool:
    """Says whether a leaf is an array that JAX can trace. It may be abstract."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A tree without its arrays. Two are equal if a function that is traced on one also serves the other."""

    structure: Any
    leaves: tuple[Any, ...]
    _key: Any = dataclasses.field(init=False, repr=False)

    def filled(self, arrays: Iterable[Any]) -> Any:
        """Returns the tree, with `arrays` in the places of its own."""
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if leaf is _ARRAY else leaf for leaf in self.leaves])

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", (self.structure, tuple(map(_identity, self.leaves))))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _identity(leaf: Any) -> Any:
    """Returns what tells a leaf from all that a function might treat otherwise, as it may 1, 1.0 and True."""
    with contextlib.suppress(TypeError):
        return type(leaf), hash(leaf), leaf
    # A leaf with no hash, such as a mutable config, counts by its contents now.
    with contextlib.suppress(TypeError, AttributeError, pickle.PicklingError):
        return pickle.dumps(leaf)
    return object()


def split(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Static]:
    """Returns a tree's arrays, and the rest of it. Nodes that `is_leaf` picks count as arrays."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    traced = [is_leaf(leaf) or is_array(leaf) for leaf in leaves]
    rest = tuple(_ARRAY if flag else leaf for flag, leaf in zip(traced, leaves, strict=True))
    return [leaf for flag, leaf in zip(traced, leaves, strict=True) if flag], Static(structure, rest)


def array_paths(tree: Any, is_leaf: Callable[[Any], bool]) -> list[Sequence[Any]]:
    """Lists the key path of each array that `split` returns."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return [path for path, leaf in leaves if is_leaf(leaf) or is_array(leaf)]


def dotted(path: Sequence[Any]) -> str:
    """Names a leaf as `layers.0.kernel`, without the `value` of a Flax variable that boxes it."""
    boxed = len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value")
    return jax.tree_util.keystr(tuple(path[:-1] if boxed else path), simple=True, separator=".").replace(
        "/", "."
    )


def trace(fn: Callable[..., Any], static: Static, arrays: Sequence[Any]) -> tuple[Any, Static]:
    """Traces `fn(*args, **kwargs)`, where `static` holds `(args, kwargs)`.

    Returns a jaxpr from the arguments' arrays to the result's, and the rest of the result.
    """

    def flat(*arrays: Any) -> tuple[list[Any], Static]:
        args, kwargs = static.filled(arrays)
        return split(fn(*args, **kwargs))

    jaxpr, (_, result) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return jaxpr, result
