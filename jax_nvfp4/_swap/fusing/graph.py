"""A jaxpr as a graph that can be edited, in which each call of `matmul` or `ragged_dot` is one node."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._primitive.gradient import apply_product
from jax_nvfp4._primitive.product import ProductOperation
from jax_nvfp4._swap import walker
from jax_nvfp4._swap.reshaping import reshape, resharded
from jax_nvfp4._swap.walker import Equation

# A `jit` of at most this many equations is opened, since it may hold part of a pattern: an activation, a norm
# or one layer. A larger one stays whole, so that the layers that share it are still traced and lowered once.
_MOST_OPENED_EQUATIONS = 40
_PRODUCT_NAME = apply_product.__name__  # type: ignore[attr-defined]


@dataclasses.dataclass(eq=False)
class Value:
    """A variable. One with no producer has its `array`."""

    aval: Any
    producer: Node | None = None
    array: Any = None
    readers: list[Node] = dataclasses.field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)


@dataclasses.dataclass(eq=False)
class Node:
    """An equation. Nodes run in the order of their positions."""

    eqn: Equation
    inputs: list[Value]
    outputs: list[Value]
    position: int

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else "result"

    @property
    def is_cast(self) -> bool:
        types = (value.aval.dtype for value in (*self.inputs, *self.outputs))
        return self.name == "convert_element_type" and all(dtype in FLOAT_DTYPES for dtype in types)

    @property
    def is_move(self) -> bool:
        """Whether its result has its operand's elements in the same order, and on the same devices."""
        if self.name == "transpose":
            moved = [axis for axis in self.eqn.params["permutation"] if self.inputs[0].aval.shape[axis] != 1]
            return moved == sorted(moved)
        if self.name == "sharding_constraint":
            return self.eqn.params["sharding"].num_devices == 1
        if self.name == "reshape":
            return self.eqn.params["dimensions"] is None
        kinds = "broadcast_in_dim", "squeeze", "copy", "name", "pvary"
        return self.name in kinds and self.inputs[0].size == self.outputs[0].size

    def compute(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return walker.bind(self.eqn, arrays)


@dataclasses.dataclass(eq=False)
class Product(Node):
    """A call of `apply_product`. Its dense operands and its results may have any shape of the right size.

    Attributes:
        operands: The call's, with a `Value` for each array.
        x_type: The shape and dtype that `x` is converted to.
    """

    operation: Any
    operands: dict[str, Any]
    x_type: jax.ShapeDtypeStruct

    @property
    def name(self) -> str:
        return "product"

    @property
    def forms(self) -> frozenset[str]:
        return self.operation.fusion.forms(self.operands)

    def with_operands(self, **operands: Any) -> Product:
        operands = self.operands | operands
        return dataclasses.replace(self, operands=operands, inputs=jax.tree.leaves(operands))

    def with_operation(self, **changes: Any) -> Product:
        return dataclasses.replace(self, operation=dataclasses.replace(self.operation, **changes))

    def compute(self, arrays: Sequence[Any]) -> Sequence[Any]:
        operands = jax.tree.unflatten(jax.tree.structure(self.operands), arrays)
        operands["x"] = reshape(jnp.asarray(operands["x"]), self.x_type.shape).astype(self.x_type.dtype)
        rows = self.outputs[0].size // self.columns
        leading = (rows,) if "group_sizes" in operands else self.x_type.shape[:-1]
        for name in sorted(operands.keys() & {"norm_gain", "gather"}):
            operands[name] = reshape(operands[name], [operands[name].size])
        if "combine_weights" in operands:
            shape = rows, operands["combine_weights"].size // rows
            operands["combine_positions"] = reshape(operands["combine_positions"], shape)
            operands["combine_weights"] = reshape(operands["combine_weights"], shape).astype(np.float32)
        if "residual" in operands:
            operands["residual"] = reshape(operands["residual"], (*leading, self.columns))
        results = zip(apply_product(self.operation, operands), self.outputs, strict=True)
        return [resharded(reshape(y, value.aval.shape), value.aval) for y, value in results]

    @property
    def columns(self) -> int:
        """The size of the last axis of the first result."""
        n = self.operands["w"].scale_bits.aval.shape[-1]
        return n // 2 if self.operation.weight_axes == "j" else n


class Graph:
    """A closed jaxpr with no arguments. It holds only the nodes that a result or an effect needs."""

    def __init__(self, closed: Any) -> None:
        self.nodes: dict[int, Node] = {}
        self._positions = itertools.count()
        self.results = self._add_jaxpr(closed, [], source_info_util.new_name_stack())
        self._add(Node(None, self.results, [], next(self._positions)))
        for node in reversed(list(self.nodes.values())):
            self._remove_if_unread(node)

    @property
    def has_symbolic_shapes(self) -> bool:
        values = (value for node in self.nodes.values() for value in node.inputs)
        return not all(isinstance(size, int) for value in values for size in getattr(value.aval, "shape", ()))

    def products(self) -> Iterator[Product]:
        """Yields those that are in the graph when their turn comes."""
        for position in sorted(self.nodes):
            if isinstance(node := self.nodes.get(position), Product):
                yield node

    def put(self, node: Node, instead_of: Sequence[Node]) -> None:
        """Adds a node that computes the outputs of others, and removes what only those needed."""
        for old in instead_of:
            del self.nodes[old.position]
        self._add(node)
        for old in instead_of:
            self._release_inputs(old)

    def evaluate(self) -> list[Any]:
        done: set[Node] = set()

        def run(node: Node) -> None:
            done.add(node)
            for value in node.inputs:  # A joined product may need a later reshape of a weight.
                if value.producer and value.producer not in done:
                    run(value.producer)
            with walker.context_of(node.eqn):
                results = node.compute([value.array for value in node.inputs])
            for value, array in zip(node.outputs, results, strict=True):
                value.array = array

        for position in sorted(self.nodes)[:-1]:
            if self.nodes[position] not in done:
                run(self.nodes[position])
        return [value.array for value in self.results]

    def _add(self, node: Node) -> None:
        self.nodes[node.position] = node
        for value in node.inputs:
            value.readers.append(node)
        for value in node.outputs:
            value.producer = node

    def _release_inputs(self, node: Node) -> None:
        released = [node]
        while released:
            node = released.pop()
            for value in node.inputs:
                value.readers.remove(node)
                if value.producer and self._is_unread(value.producer):
                    released.append(self.nodes.pop(value.producer.position))

    def _remove_if_unread(self, node: Node) -> None:
        if self._is_unread(node):
            self._release_inputs(self.nodes.pop(node.position))

    def _is_unread(self, node: Node) -> bool:
        is_pure = self.nodes.get(node.position) is node and node.eqn and not node.eqn.effects
        return bool(is_pure) and not any(value.readers for value in node.outputs)

    def _add_jaxpr(self, closed: Any, arguments: Sequence[Value], scopes: Any) -> list[Value]:
        """Adds a jaxpr's equations, under the named scopes of the calls that were opened to reach it."""
        jaxpr = walker.unclosed(closed)
        constants = [Value(jax.typeof(array), array=array) for array in getattr(closed, "consts", ())]
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [Value(a.aval, array=a.val) if isinstance(a, core.Literal) else values[a] for a in atoms]

        for eqn in jaxpr.eqns:
            source = eqn.source_info.replace(name_stack=scopes + eqn.source_info.name_stack)
            eqn = eqn.replace(source_info=source)
            inputs, outputs = read(eqn.invars), [Value(variable.aval) for variable in eqn.outvars]
            if signature := _product_in(eqn):
                operands = signature.tree.unflatten(inputs)
                x_type = jax.ShapeDtypeStruct(operands["x"].aval.shape, operands["x"].aval.dtype)
                position = next(self._positions)
                self._add(Product(eqn, inputs, outputs, position, signature.operation, operands, x_type))
            elif _is_opened(eqn):
                outputs = self._add_jaxpr(eqn.params["jaxpr"], inputs, source.name_stack)
            elif original := _transposed_back(eqn, inputs):
                outputs = original
            else:
                self._add(Node(eqn, inputs, outputs, next(self._positions)))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)


def _product_in(call: Equation) -> Any:
    """Returns the signature of a call of `apply_product`, if its batch axes are only rows of a dense `x`."""
    if call.primitive.name != "jit" or call.params["name"] != _PRODUCT_NAME:
        return None
    eqn = _sole_step(call)
    if eqn is None or eqn.primitive.name != "custom_vjp_call":  # It has been differentiated.
        return None
    while eqn is not None and eqn.primitive.name in ("custom_vjp_call", "shard_map"):
        eqn = _sole_step(eqn)
    signature: Any = eqn and eqn.params.get("signature")
    operation, shapes = getattr(signature, "operation", None), [atom.aval.shape for atom in call.invars]
    if not isinstance(operation, ProductOperation) or operation.transposed:
        return None
    names, rows = [leaf.operand for leaf in signature.leaves], {*operation.rows} - {*operation.shared_rows}
    ranks = [len(leaf.batch_axes) for leaf in signature.leaves]
    has_only_rows = ranks == [signature.batch_rank * (name in rows) for name in names]
    has_elements = all(0 not in shape for shape in shapes)
    is_whole = len(shapes) == len(names) and len(call.outvars) == len(operation.result_axes)
    return signature if has_only_rows and has_elements and is_whole and names.count("x") == 1 else None


def _sole_step(call: Equation) -> Equation | None:
    """Returns the one equation of a call that does more than place arrays on a mesh."""
    equations = walker.unclosed(walker.body_of(call)).eqns
    steps = [eqn for eqn in equations if eqn.primitive.name not in ("pvary", "reshard")]
    return steps[0] if len(steps) == 1 else None


def _is_opened(eqn: Equation) -> bool:
    if eqn.primitive.name != "jit" or eqn.params["name"] == _PRODUCT_NAME:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    is_plain = not any(isinstance(s, jax.sharding.Sharding) for s in shardings) and not any(layouts)
    # Before jax 0.12, the context holds `compute_on` too.
    is_plain &= getattr(eqn.ctx, "compute_type", None) is None and not eqn.ctx.xla_metadata
    return is_plain and len(walker.unclosed(eqn.params["jaxpr"]).eqns) <= _MOST_OPENED_EQUATIONS


def _transposed_back(eqn: Equation, inputs: Sequence[Value]) -> list[Value] | None:
    """If a transpose undoes another, as those around `w @ x` under `vmap` do, returns that one's operand."""
    first = inputs[0].producer if eqn.primitive.name == "transpose" else None
    if first is None or first.name != "transpose":
        return None
    order = [first.eqn.params["permutation"][axis] for axis in eqn.params["permutation"]]
    return first.inputs if order == sorted(order) else None


def source_of(value: Value, *, exact: bool = True) -> Value:
    """Goes back through moves and casts. If `exact`, a cast that rounds stops it."""
    while node := value.producer:
        rounds = node.is_cast and value.aval.dtype not in (node.inputs[0].aval.dtype, np.float32)
        if not (node.is_cast or node.is_move) or (exact and rounds):
            break
        value = node.inputs[0]
    return value


def sole_reader(value: Value) -> tuple[Value, Node | None]:
    """Goes on through moves and casts while each has one reader. Returns the last value and its reader."""
    while len(value.readers) == 1:
        (node,) = value.readers
        if not (node.is_cast or node.is_move):
            return value, node
        value = node.outputs[0]
    return value, None
