"""Moves into products what follows them: a gated activation, the experts' weighted sum, and a residual.

What is moved must have no other reader, or the product would have to be computed twice.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap.fusing.before import gathers_rows, is_bare, joined, shared_part
from jax_nvfp4._swap.fusing.expressions import ACTIVATIONS, MOST_NODES, Expression, Span, is_readable, read
from jax_nvfp4._swap.fusing.graph import Graph, Node, Product, Value, sole_reader, source_of

# The largest values show a soft cap, however high it is.
_GATES, _UPS = np.meshgrid([-1e30, -60, -12, *np.linspace(-5, 5, 23), 12, 60, 1e30], [-1e30, 0.2, 1.5, 1e30])


def fuse_gates(graph: Graph) -> None:
    for product in graph.products():
        if is_bare(product):
            halves = _halves(product)
            for root in _last_steps(halves or product.outputs):
                if _fuse_gate(graph, product, halves, root):
                    break


def _fuse_gate(graph: Graph, product: Product, halves: list[Value], root: Node) -> bool:
    """Tries `root` as the last step of a gated activation, where `product` gives the gate or both halves."""
    gate = halves[0] if halves else product.outputs[0]

    def symbol_of(value: Value, span: Span, is_readable: bool) -> str | None:
        if is_readable or span != Span.of(gate.size, 1):
            return None
        return "gate" if value is gate else "up"

    expression = read(root.outputs[0], symbol_of) if root.outputs[0].size == gate.size else None
    if expression is None or len(expression.symbols) < 2:
        return False
    up, fused = expression.symbols["up"], product
    is_pair = bool(halves) and up is halves[1]
    if not halves and isinstance(other := up.producer, Product) and is_bare(other):
        is_pair, fused = shared_part(other) == shared_part(product), joined([product, other])
    inner = expression.nodes_after("gate", "up")
    values = [gate, up, *(node.outputs[0] for node in inner - {root})]
    if not is_pair or any(reader not in inner for value in values for reader in value.readers):
        return False
    if (activation := _activation(expression)) is None:
        return False
    fusion = dataclasses.replace(fused.operation.fusion, activation=activation)
    return _end_at(graph, fused.with_operation(fusion=fusion), root)


def _activation(expression: Expression) -> str | None:
    found, errors = expression(gate=_GATES, up=_UPS) / _UPS, {}
    for name, function in ACTIVATIONS.items():
        expected = function(_GATES)
        errors[name] = np.max(np.abs(found - expected) / (np.abs(expected) + 0.25))
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= expression.tolerance else None


def _last_steps(values: list[Value]) -> Iterator[Node]:
    """Yields, in order, those of the first elementwise steps after values that may end a gated activation."""
    waiting = {node.position: node for value in values for node in value.readers}
    for _ in range(MOST_NODES):
        if not waiting:
            return
        node = waiting.pop(min(waiting))
        if is_readable(node):
            if node.name in ("mul", "div", "transpose"):
                yield node
            waiting |= {reader.position: reader for reader in node.outputs[0].readers}


def _halves(product: Product) -> list[Value]:
    """Returns the two halves of a product's columns, if nothing else is taken from it."""
    whole, _ = sole_reader(product.outputs[0])
    shape, parts = whole.aval.shape, dict[Value, list[int]]()
    for node in whole.readers:
        if node.name == "unstack" and len(node.outputs) == 2 and len(whole.readers) == 1:
            return node.outputs if math.prod(shape[node.eqn.params["axis"] :]) == product.columns else []
        if node.name == "split" and len(node.outputs) == 2:
            offset = [
                size * (i == node.eqn.params["axis"]) for i, size in enumerate(node.outputs[0].aval.shape)
            ]
            parts |= dict(zip(node.outputs, ([0] * len(shape), offset), strict=True))
        elif node.name == "slice" and set(node.eqn.params["strides"] or [1]) == {1}:
            parts[node.outputs[0]] = list(node.eqn.params["start_indices"])
        else:
            return []
    halves = sorted(parts, key=parts.__getitem__)
    for axis in (axis for axis in range(len(shape)) if math.prod(shape[axis:]) == product.columns):
        half = (*shape[:axis], shape[axis] / 2, *shape[axis + 1 :])
        starts = [[0] * len(shape), [half[axis] * (i == axis) for i in range(len(shape))]]
        if [parts[value] for value in halves] == starts and all(v.aval.shape == half for v in halves):
            return halves
    return []


def fuse_combinations(graph: Graph) -> None:
    for product in graph.products():
        if "group_sizes" not in product.operands or product.forms & {"weights", "combine", "residual"}:
            continue
        value, gather = sole_reader(product.outputs[0])
        if gather is None or not gathers_rows(gather, product.columns) or gather.inputs[0] is not value:
            continue
        if found := _weighted_sum(gather.outputs[0], product.columns):
            fused = product.with_operands(combine_positions=gather.inputs[1], combine_weights=found[0])
            _end_at(graph, fused, found[1])


def _weighted_sum(rows: Value, n: int) -> tuple[Value, Node] | None:
    """Finds `(rows [T, k, n] * weights [T, k, 1]).sum(1)`, or its einsum. Returns the weights and the sum."""
    rows, node = sole_reader(rows)
    if node is None or node.name not in ("mul", "dot_general"):
        return None
    side = node.inputs.index(rows)
    weights, shape = node.inputs[1 - side], rows.aval.shape
    if node.name == "dot_general":
        last = len(shape) - 2
        numbers = ((last,), (last,)), (tuple(range(last)),) * 2
        is_sum = node.eqn.params["dimension_numbers"] == numbers and (*weights.aval.shape, n) == shape
        return (weights, node) if is_sum and weights.aval.dtype in FLOAT_DTYPES else None

    def symbol_of(value: Value, span: Span, is_readable: bool) -> str | None:
        return "rows" if value is rows else "weights" if span == Span.of(rows.size // n, n) else None

    expression, (terms, total) = read(node.outputs[0], symbol_of), sole_reader(node.outputs[0])
    if (
        expression is None
        or "weights" not in expression.symbols
        or total is None
        or total.name != "reduce_sum"
    ):
        return None
    shape = terms.aval.shape
    is_sum = terms.size == rows.size and shape[-1] == n and total.eqn.params["axes"] == (len(shape) - 2,)
    # The weights only pass through moves and broadcasts.
    is_plain = all(
        step is node or step.is_move or step.is_cast or step.name == "broadcast_in_dim"
        for step in expression.depends
    )
    return (expression.symbols["weights"], total) if is_sum and is_plain else None


def fuse_residuals(graph: Graph) -> None:
    for product in graph.products():
        if product.forms & {"weights", "residual"}:
            continue
        y, node = sole_reader(product.outputs[0])
        if node is None or node.name != "add":
            continue
        if any(value.aval.shape != y.aval.shape for value in node.inputs):
            continue
        residual = source_of(node.inputs[1 - node.inputs.index(y)])
        if not (residual.producer and residual.producer.name == "broadcast_in_dim"):
            _end_at(graph, product.with_operands(residual=residual), node)


def _end_at(graph: Graph, product: Product, last: Node) -> bool:
    """Makes a product compute the result of `last`, and the cast after it, unless that is wider than it.

    A wider result would make the gradient's products wider too.
    """
    value, _ = sole_reader(last.outputs[0])
    while (node := value.producer or last) is not last and not (
        node.is_cast and value.aval.dtype != np.float32
    ):
        value = node.inputs[0]
    if value.aval.dtype.itemsize > product.operation.dtype.itemsize or value.aval.dtype not in FLOAT_DTYPES:
        return False
    fused = product.with_operation(dtype=np.dtype(value.aval.dtype))
    fused.outputs, fused.position = [value], node.position
    graph.put(fused, [node])
    return True
