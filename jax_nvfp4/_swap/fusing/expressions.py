"""Reads a part of a graph as a function of a few scalars, which can be evaluated on the host.

There are many spellings of a norm or an activation, so they are recognized by their values. Only analytic
operations are read: two such functions that agree at many points agree everywhere, unlike two with a clamp.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.fusing.graph import Node, Value, source_of

# No spelling of a norm or of a gated activation takes more nodes.
MOST_NODES = 48

_erfc = np.vectorize(math.erfc, otypes=[float])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "dot_general": np.multiply,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "erf": lambda a: 1 - _erfc(a),
    "erfc": _erfc,
}

# The specification's, in float64.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "silu": lambda g: g * (1 + np.tanh(g / 2)) / 2,
    "gelu": lambda g: g * _erfc(-g / math.sqrt(2)) / 2,
    "gelu_tanh": lambda g: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
}


# For each axis of a value, the step in the expression's flat index. It is 0 where the size is 1.
Strides = tuple[int, ...]


class Span(NamedTuple):
    """How a value is broadcast: the expression's element `i` reads its element `i // stride % size`."""

    size: int
    stride: int

    @classmethod
    def of(cls, size: int, stride: int) -> "Span":
        return cls(size, stride if size > 1 else 1)

    @classmethod
    def of_strides(cls, value: Value, strides: Strides) -> "Span | None":
        """Returns `None` if the value is transposed, or broadcast between two of its axes."""
        stride = min(filter(None, strides), default=1)
        return cls(value.size, stride) if strides == _in_order(value, stride) else None


# Given a value, its span and whether it could be read further, names the scalar that it stands for.
SymbolOf = Callable[[Value, Span, bool], str | None]


class _UnreadableError(Exception):
    pass


@dataclasses.dataclass
class Expression:
    """A function of the scalars that are its `symbols`.

    Attributes:
        depends: For each node of the expression, the symbols that its result depends on.
        tolerance: The relative error that the rounding of its constants may cause.
        steps: In order, each one's key, its function, and the keys or symbols of its operands.
    """

    symbols: dict[str, Value] = dataclasses.field(default_factory=dict)
    depends: dict[Node, frozenset[str]] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-6
    steps: list[tuple[Any, Callable[..., Any], Sequence[Any]]] = dataclasses.field(default_factory=list)

    def __call__(self, **scalars: Any) -> Any:
        known: dict[Any, Any] = {name: np.asarray(value, float) for name, value in scalars.items()}
        with np.errstate(all="ignore"):
            for key, function, operands in self.steps:
                known[key] = function(*(known[operand] for operand in operands))
        return known[self.steps[-1][0]]

    def add_constant(self, key: Any, value: Value) -> None:
        if value.aval.dtype in FLOAT_DTYPES:
            self.tolerance = max(self.tolerance, float(jnp.finfo(value.aval.dtype).eps) / 4)
        self.steps.append((key, lambda: np.asarray(value.array, float).reshape(()), []))

    def nodes_after(self, *symbols: str) -> set[Node]:
        return {node for node, used in self.depends.items() if used & set(symbols)}


def is_readable(node: Node) -> bool:
    """Whether each element of its result is a known function of one element of each operand."""
    if node.name == "dot_general":  # An einsum that sums nothing.
        is_known = not node.eqn.params["dimension_numbers"][0][0]
    else:
        is_known = node.name in (
            *_FUNCTIONS,
            "integer_pow",
            "broadcast_in_dim",
            "transpose",
            "convert_element_type",
        )
    return (is_known or node.is_move) and node.outputs[0].aval.dtype in FLOAT_DTYPES


def read(root: Value, symbol_of: SymbolOf) -> Expression | None:
    """Returns `None` unless `root` is a function of constants and of one value for each symbol."""
    expression = Expression()

    @functools.cache
    def visit(value: Value, strides: Strides) -> frozenset[str]:
        """Adds the step that computes a value, and returns the symbols that it depends on."""
        node, span = value.producer, Span.of_strides(value, strides)
        if node is None and value.size == 1 and not isinstance(value.array, jax.Array):
            expression.add_constant((value, strides), value)
            return frozenset()
        can_go_on = node is not None and is_readable(node)
        if span and (name := symbol_of(value, span, can_go_on)):
            source = source_of(value)
            if (
                value.aval.dtype not in FLOAT_DTYPES
                or expression.symbols.setdefault(name, source) is not source
            ):
                raise _UnreadableError
            expression.steps.append(((value, strides), lambda a: a, [name]))
            return frozenset([name])
        if node is None or not can_go_on or len(expression.depends) > MOST_NODES:
            raise _UnreadableError

        expression.depends[node] = frozenset()
        operands = [(operand, _strides_of(node, i, strides)) for i, operand in enumerate(node.inputs)]
        expression.depends[node] = used = frozenset().union(*(visit(*operand) for operand in operands))
        function = _FUNCTIONS.get(node.name, lambda a: a)
        if node.name == "integer_pow":
            function = functools.partial(lambda y, a: a**y, float(node.eqn.params["y"]))
        expression.steps.append(((value, strides), function, operands))
        return used

    try:
        visit(root, _in_order(root, 1))
    except _UnreadableError:
        return None
    return expression


def _in_order(value: Value, stride: int) -> Strides:
    shape = value.aval.shape
    return tuple(stride * math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def _strides_of(node: Node, index: int, strides: Strides) -> Strides:
    """Returns the strides of one of a node's operands, given those of its result."""
    operand, params = node.inputs[index], node.eqn.params
    axes: Sequence[int] = params.get("broadcast_dimensions", range(operand.aval.ndim))
    if node.name == "transpose":
        axes = np.argsort(params["permutation"]).tolist()
    elif node.name == "dot_general":
        batch = params["dimension_numbers"][1][index]
        free = itertools.count(node.inputs[0].aval.ndim if index else len(batch))
        axes = [batch.index(axis) if axis in batch else next(free) for axis in axes]
    elif node.name in ("reshape", "squeeze"):
        if (span := Span.of_strides(node.outputs[0], strides)) is None:
            raise _UnreadableError
        return _in_order(operand, span.stride)
    return tuple(strides[axis] * (size > 1) for axis, size in zip(axes, operand.aval.shape, strict=True))
