"""Moves into products what comes before them: a gather and an RMS norm. It also joins those of one `x`."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_nvfp4._format.epilogue import EPILOGUE_AXES
from jax_nvfp4._format.fusion import AFTER, SUFFIXES
from jax_nvfp4._swap.fusing.expressions import MOST_NODES, Expression, Span, is_readable, read
from jax_nvfp4._swap.fusing.graph import Graph, Node, Product, Value, source_of

_OWN_OPERANDS = ("w", *EPILOGUE_AXES)
_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def fuse_gathers(graph: Graph) -> None:
    for group in _groups(graph, _x_of):
        rows = source_of(group[0].operands["x"])
        node, x_type = rows.producer, group[0].x_type
        takes_it = all("group_sizes" in one.operands and "gather" not in one.operands for one in group)
        if node and takes_it and gathers_rows(node, x_type.shape[-1]) and _feed_only([node], group):
            x, indices = node.inputs
            for product in group:
                fused = product.with_operands(x=x, gather=indices)
                fused.x_type = x_type.update(shape=(x.aval.shape[0], x_type.shape[-1]))
                graph.put(fused, [product])


def gathers_rows(node: Node, k: int) -> bool:
    """Whether it is `matrix[indices]` for rows of `k`. One that fills in for a bad index is not."""
    if node.name != "gather" or node.eqn.params["mode"] not in _CLAMPING:
        return False
    (matrix, indices), last = (value.aval for value in node.inputs), node.outputs[0].aval.ndim - 1
    is_plain = node.eqn.params["dimension_numbers"] == lax.GatherDimensionNumbers((last,), (0,), (0,))
    return (
        is_plain
        and matrix.shape[1:] == (k,) == node.eqn.params["slice_sizes"][1:]
        and indices.dtype == np.int32
    )


def fuse_norms(graph: Graph) -> None:
    for group in _groups(graph, _x_of):
        if any("norm" in product.forms for product in group):
            continue
        x_type = group[0].x_type
        found = _norm_of(source_of(group[0].operands["x"], exact=False), x_type.shape[-1])
        if found is None:
            continue
        expression, epsilon, offset = found
        x, gain = expression.symbols["x"], expression.symbols.get("gain")
        # The kernels read x in the dtype of the product. If anything else reads the norm, it runs anyway.
        total = expression.symbols["total"].producer
        nodes = [total, *expression.nodes_after("total")]
        if x_type.dtype in (x.aval.dtype, np.float32) and _feed_only(nodes, group):
            for product in group:
                fusion = dataclasses.replace(
                    product.operation.fusion, norm_epsilon=epsilon, norm_offset=offset
                )
                fused = product.with_operands(x=x, **({"norm_gain": gain} if gain else {}))
                graph.put(fused.with_operation(fusion=fusion), [product])


def _norm_of(root: Value, k: int) -> tuple[Expression, float, float] | None:
    """If `root` is an RMS norm over runs of `k` elements, returns its expression, epsilon and offset."""
    total = _latest_sum(root)
    if total is None or (x := _squared(total.inputs[0])) is None:
        return None
    axes, shape = total.eqn.params["axes"], total.inputs[0].aval.shape
    if (
        x.size != root.size
        or math.prod(shape[min(axes, default=0) :]) != k
        or total.outputs[0].size * k != x.size
    ):
        return None

    def symbol_of(value: Value, span: Span, is_readable: bool) -> str | None:
        if value is x:
            return "x" if span == Span.of(x.size, 1) else None
        if value.producer is total:
            return "total" if span == Span.of(value.size, k) else None
        return "gain" if not is_readable and span == Span.of(k, 1) else None

    expression = read(root, symbol_of)
    if expression is None or not {"x", "total"} <= expression.symbols.keys():
        return None
    offset, has_gain = 0.0, "gain" in expression.symbols
    with np.errstate(all="ignore"):
        if has_gain:
            at_0, at_1 = expression(x=1, total=k, gain=[0, 1])
            offset = round(float(at_0 / (at_1 - at_0)), 6) + 0.0
        epsilon = float(np.float32(expression(x=1, total=0, gain=1 - offset) ** -2.0))
        means, values, gains = np.meshgrid(np.logspace(-30, 12, 15), [-3, 0.01, 1e30], [-2.5, 0.3, 1e30])
        expected = values / np.sqrt(means + epsilon) * (gains + offset if has_gain else 1)
        found = expression(x=values, total=means * k, gain=gains)
    matches = math.isfinite(epsilon + offset) and np.allclose(found, expected, expression.tolerance, 0)
    return (expression, epsilon, offset) if matches else None


def _latest_sum(root: Value) -> Node | None:
    """Returns the last `reduce_sum` that `root` is an elementwise function of."""
    waiting: dict[int, Node] = {root.producer.position: root.producer} if root.producer else {}
    for _ in range(MOST_NODES):
        if not waiting:
            break
        node = waiting.pop(max(waiting))
        if node.name == "reduce_sum":
            return node
        if is_readable(node):
            waiting |= {value.producer.position: value.producer for value in node.inputs if value.producer}
    return None


def _squared(value: Value) -> Value | None:
    """Returns what a value is the square of."""
    node = source_of(value, exact=False).producer
    if node is None or not is_readable(node):
        return None
    x = source_of(node.inputs[0])
    square = read(value, lambda value, span, _: "x" if value is x and span == Span.of(x.size, 1) else None)
    points = np.array([-300, -2, -0.3, 0, 1e-3, 0.7, 5, 1e4])
    is_square = square and x.size == value.size and np.allclose(square(x=points), points**2, 1e-9, 0)
    return x if is_square else None


def join_products(graph: Graph) -> None:
    for group in _groups(graph, shared_part):
        waiting = list(filter(is_bare, group))
        while len(waiting) > 1:
            first = waiting.pop(0)
            others = [one for one in waiting if _can_run_at(one, first)][: len(SUFFIXES) - 1]
            waiting = [one for one in waiting if one not in others]
            if others:
                fused = joined([first, *others])
                fused.outputs = [product.outputs[0] for product in (first, *others)]
                graph.put(fused, [first, *others])


def is_bare(product: Product) -> bool:
    """Whether it has one weight, and returns that weight's product."""
    return not product.forms & (AFTER | {"weights"})


def shared_part(product: Product) -> Hashable:
    """What two products must have in common to be one."""
    others = (item for item in product.operands.items() if item[0] not in ("x", *_OWN_OPERANDS))
    return _x_of(product), product.operation, frozenset(others)


def joined(products: list[Product]) -> Product:
    """Returns the first product, with the weights of all."""
    own = {
        name + suffix: operand
        for product, suffix in zip(products, SUFFIXES, strict=False)
        for name, operand in product.operands.items()
        if name in _OWN_OPERANDS
    }
    return products[0].with_operands(**own).with_operation(weight_count=len(products))


def _can_run_at(product: Product, first: Product) -> bool:
    """Whether a product's own operands need nothing after `first` but a few pure steps of other kinds."""
    waiting = jax.tree.leaves([product.operands.get(name) for name in _OWN_OPERANDS])
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop().producer
        if node and node.position >= first.position and node not in seen:
            if isinstance(node, Product) or node.eqn.effects or len(seen) > MOST_NODES:
                return False
            seen.add(node)
            waiting += node.inputs
    return True


def _x_of(product: Product) -> Hashable:
    """The array that `x` comes from, every dtype that rounds it on the way, and what it becomes."""
    value, dtype = product.operands["x"], product.x_type.dtype
    source, roundings = source_of(value, exact=False), {dtype}
    while value is not source:
        roundings.add(value.aval.dtype)
        value = value.producer.inputs[0]
    exact = {source.aval.dtype, np.dtype(np.float32)}
    return source, frozenset(roundings - exact), dtype, product.x_type.shape[-1]


def _groups(graph: Graph, key: Callable[[Product], Hashable]) -> Iterable[list[Product]]:
    groups = collections.defaultdict(list)
    for product in graph.products():
        groups[key(product)].append(product)
    return groups.values()


def _feed_only(nodes: Collection[Any], products: Collection[Product]) -> bool:
    """Whether the nodes' results go only to each other and, through moves and casts, to the products' `x`."""
    waiting = [value for node in nodes for value in node.outputs]
    while waiting:
        value = waiting.pop()
        for reader in value.readers:
            if reader in products and reader.inputs.count(value) == 1 and reader.operands["x"] is value:
                continue
            if reader not in nodes:
                if not (reader.is_move or reader.is_cast):
                    return False
                waiting += reader.outputs
    return True
