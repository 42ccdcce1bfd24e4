"""Decides which arrays in a function's parameters can be packed, and how."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4._swap import arguments
from jax_nvfp4._swap.conversion import convert
from jax_nvfp4._swap.layout import Layout, UnsupportedLayerError
from jax_nvfp4._swap.packed import PackedWeight, is_packed, packed_like, with_layout
from jax_nvfp4._swap.patterns import Selection
from jax_nvfp4._swap.report import tree_bytes
from jax_nvfp4._swap.reshaping import explicit_spec
from jax_nvfp4._swap.rewrite.analysis import find_uses
from jax_nvfp4._swap.rewrite.functions import dense_types, rewrite
from jax_nvfp4._swap.rewrite.rewriter import TWO_WEIGHTS
from jax_nvfp4._swap.rewrite.uses import Uses

# A vector of at least this many values gets a line in the report.
_LARGE_VECTOR = 2**18


@dataclasses.dataclass(eq=False)
class Weight:
    """An array in a function's parameters.

    Attributes:
        path: Its key path in the parameters.
        position: Its place among their arrays, where a packed leaf counts as one.
        array: The leaf.
        uses: What the function does with it.
        layout: How it would be packed, or `None` if it cannot be.
        reason: Why it stays as it is, or `None` if it is to be packed.
        is_router: Whether its products choose experts.
    """

    path: tuple[Any, ...]
    position: int
    array: Any
    uses: Uses
    layout: Layout | None = None
    reason: str | None = None
    is_router: bool = False

    @property
    def name(self) -> str:
        return arguments.dotted(self.path)

    @property
    def is_only_looked_up(self) -> bool:
        return self.uses.is_table and not self.uses.products


def find_weights(
    fn: Callable[..., Any], params: Any, args: Sequence[Any], choose: Callable[[list[Weight]], None]
) -> list[Weight]:
    """Traces `fn(params, *args)` once, and describes each matrix and each large vector in `params`.

    Args:
        choose: Is given the weights, and sets the `reason` of those that it does not want packed.

    Returns:
        The weights. None of those without a `reason` would be dequantized by `accept_packed(fn)`.
    """
    arrays, static = arguments.split(((params, *args), {}), is_packed)
    paths = arguments.array_paths(params, is_packed)
    types = dense_types(arrays)
    jaxpr, _ = arguments.trace(fn, static, types)
    dense = [i for i in range(len(paths)) if not is_packed(arrays[i]) and _has_values(types[i])]
    uses = find_uses(jaxpr, dense)

    weights = [Weight(tuple(path), i, arrays[i], uses.get(i, Uses())) for i, path in enumerate(paths)]
    for weight in weights:
        try:
            weight.layout = _layout(weight, types[weight.position])
        except UnsupportedLayerError as error:
            weight.reason = str(error)
    weights = [w for w in weights if w.layout or w.array.ndim > 1 or w.array.size >= _LARGE_VECTOR]
    _mark_routers(weights)
    choose(weights)
    _keep_expanded_dense(jaxpr, arrays, types, weights)
    return weights


def reason_to_keep_dense(weight: Weight, names: Mapping[Weight, str], selection: Selection) -> str | None:
    """Says why a Flax model's raw parameter is packed only on request, if it is a table or a router."""
    if weight.uses.is_table and selection.include is None:
        return "embeddings are swapped only if included"
    if weight.is_router and not selection.singles_out(
        names[weight], [names[w] for w in names if not w.is_router]
    ):
        return "it is a router: its product feeds top_k"
    return None


def _has_values(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype in FLOAT_DTYPES and aval.size > 0


def _layout(weight: Weight, aval: Any) -> Layout:
    if is_packed(weight.array):
        raise UnsupportedLayerError("it is packed already")
    if not _has_values(aval):
        raise UnsupportedLayerError(f"its type is {aval.str_short()}")
    layout = weight.uses.layout(aval.shape)
    if aval.ndim == 1 and layout.n == 1:
        raise UnsupportedLayerError("it is a vector")
    layout.check(aval)
    if _abstractly_packed(aval, layout).nbytes >= tree_bytes(aval):
        raise UnsupportedLayerError(f"with only {layout.k} inputs it would be no smaller")
    return layout


def _abstractly_packed(aval: Any, layout: Layout) -> PackedWeight:
    dense = jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=aval.sharding if any(explicit_spec(aval)) else None
    )
    return with_layout("", packed_like(dense, convert(dense, layout, "absmax")[0], layout))


def _mark_routers(weights: Sequence[Weight]) -> None:
    """A language model's head feeds `top_k` too, when it samples. Its columns are a table's rows."""
    tables = {w.layout.n for w in weights if w.layout and w.uses.is_table and w.layout.n > w.layout.k}
    for weight in weights:
        if weight.layout and weight.uses.feeds_top_k and not weight.uses.is_table:
            weight.is_router = weight.layout.n not in tables


def _keep_expanded_dense(jaxpr: Any, arrays: list[Any], types: list[Any], weights: Sequence[Weight]) -> None:
    """Rewrites the function on abstract packed weights, and gives a reason to each that it dequantizes."""
    chosen = {weight.position: weight for weight in weights if not weight.reason}
    packed = {i: _abstractly_packed(types[i], weight.layout) for i, weight in chosen.items()}  # type: ignore[arg-type]
    packed |= {i: with_layout("a weight", array) for i, array in enumerate(arrays) if is_packed(array)}
    expanded: dict[int, str] = {}

    def run(types: list[Any], packed: dict[int, PackedWeight]) -> None:
        expanded.update((i, name) for i, name in rewrite(jaxpr, types, packed)[1].items() if i in chosen)

    while chosen:
        jax.make_jaxpr(lambda *args: run(*args))(types, packed)
        # Of two weights in one product, the other may turn out to stay dense for a reason of its own.
        certain = {i: operation for i, operation in expanded.items() if operation != TWO_WEIGHTS} or expanded
        for i, operation in certain.items():
            chosen.pop(i).reason = f"it would be dequantized for {operation}"
            del packed[i]
        if not certain:
            return
        expanded.clear()
