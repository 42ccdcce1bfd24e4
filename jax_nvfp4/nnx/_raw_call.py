"""Calls a module that multiplies by packed raw parameters, through `accept_packed`.

A raw parameter is one that the model's own code reads. The module is copied inside the trace, where the copy
gets an `nnx.Param` in the place of each `PackedParam`. What the call changes is then written to the original.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jax_nvfp4._swap.accepting import accept_packed
from jax_nvfp4.nnx._graph import is_node, replace_child, walk
from jax_nvfp4.nnx._layers import derived_class
from jax_nvfp4.nnx._param import PackedParam

# By a node's path and an attribute's name, what a call assigned. A variable's value has the name "".
Changes = dict[tuple[str, str], Any]

_DELETED = object()


def accept_raw_params(module: nnx.Module) -> None:
    """Makes calls of `module` multiply by its packed raw parameters without dequantizing them."""
    if callable(module) and not hasattr(module, "_nvfp4_accepts_raw_params"):
        object.__setattr__(module, "__class__", _accepting_class(type(module)))


def packed_raw_params(module: Any) -> dict[str, Any]:
    """Returns the leaf for `accept_packed` of each packed raw parameter, by its first path."""
    nodes = _nodes(module).items()
    return {path: n.as_leaf() for path, n in nodes if isinstance(n, PackedParam) and n.is_raw}


def split_call(module: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Returns the last arguments of `run_call`. Modules among the call's arguments are split as well."""
    leaves, structure = jax.tree.flatten((module, args, kwargs), is_node)
    nodes = {i: leaf for i, leaf in enumerate(leaves) if is_node(leaf)}
    others = [None if i in nodes else leaf for i, leaf in enumerate(leaves)]
    return *nnx.split(nodes, graph=True), structure, others


def run_call(
    weights: Mapping[str, Any], method: Any, graphdef: Any, state: Any, structure: Any, others: list[Any]
) -> tuple[Any, Changes]:
    """Calls `method` of a copy of the module, which has these dense arrays at these paths."""
    nodes = nnx.merge(graphdef, state, copy=True)
    call = module, args, kwargs = structure.unflatten([nodes.get(i, leaf) for i, leaf in enumerate(others)])
    visits, params = list(walk(module)), {}
    for visit in visits:
        if visit.path in weights and isinstance(visit.node, PackedParam):
            params[id(visit.node)] = visit.node.as_param(weights[visit.path])
        elif visit.path in weights:
            visit.node.set_raw_value(weights[visit.path])
    for visit in visits:
        if id(visit.node) in params:
            replace_child(visit.ancestors[-1], visit.node, params[id(visit.node)])

    nodes = _nodes(call)
    before = {key: jax.tree.flatten(value, is_node) for key, value in _contents(nodes).items()}
    result = method(module, *args, **kwargs)
    after = dict.fromkeys(before, _DELETED) | _contents(nodes)
    return result, {key: value for key, value in after.items() if not _is_unchanged(before.get(key), value)}


def read_only_call(weights: Mapping[str, Any], *call: Any) -> tuple[Any, Changes]:
    """Does `run_call`, less its writes to `weights`. `nnx.scan` writes back the values that it got."""
    result, changes = run_call(weights, *call)
    for path in weights:
        changes.pop(value_key(path), None)
    return result, changes


def value_key(path: str) -> tuple[str, str]:
    """Returns the key in `Changes` of the value of the module's variable at this path."""
    return f"0.{path}", ""


_run_packed = accept_packed(read_only_call)


@functools.cache
def _accepting_class(cls: Any) -> type:
    @functools.wraps(cls.__call__)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        return _call(cls.__call__, self, args, kwargs)

    return derived_class(_accepting_class, (cls,), {"__call__": call, "_nvfp4_accepts_raw_params": True})


def _call(method: Callable[..., Any], module: nnx.Module, args: Any, kwargs: Any) -> Any:
    weights = packed_raw_params(module)
    if not weights:  # An enclosing module's call has put `nnx.Param`s in their places.
        return method(module, *args, **kwargs)
    try:
        result, changes = _run_packed(weights, method, *split_call(module, args, kwargs))
    except jax.errors.JAXTypeError:
        # With these arguments the model needs an array's values. Each read of a packed weight now warns.
        return method(module, *args, **kwargs)
    nodes = _nodes((module, args, kwargs)) if changes else {}
    for (path, name), value in changes.items():
        if not name:
            nodes[path].set_raw_value(value)
        elif value is _DELETED:
            delattr(nodes[path], name)
        else:
            setattr(nodes[path], name, value)
    return result


def _nodes(tree: Any) -> dict[str, Any]:
    """Returns each node by its first path."""
    first = {id(visit.node): visit for visit in reversed(list(walk(tree)))}
    return {visit.path: visit.node for visit in first.values()}


def _contents(nodes: Mapping[str, Any]) -> Changes:
    contents: Changes = {}
    for path, node in nodes.items():
        items = {"": node.get_raw_value()} if isinstance(node, nnx.Variable) else vars(node)
        contents |= {(path, name): value for name, value in items.items() if not name.startswith("_pytree__")}
    return contents


def _is_unchanged(before: Any, value: Any) -> bool:
    leaves, structure = jax.tree.flatten(value, is_node)
    return before is not None and structure == before[1] and all(map(operator.is_, leaves, before[0]))
