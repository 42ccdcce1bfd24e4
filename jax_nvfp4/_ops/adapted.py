"""Products with weights that carry an adapter, whose term joins before the forms that follow a product."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_nvfp4._format.array import NVFP4Array
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.forms import is_several
from jax_nvfp4._primitive.gradient import apply_product
from jax_nvfp4._primitive.operation import Operands, Results
from jax_nvfp4._primitive.product import ProductOperation

# Adds the term to a product, given the rows that it was made of and their group sizes or None.
AddTerm = Callable[[jax.Array, jax.Array, jax.Array | None], jax.Array]


class MayBeAdapted:
    """The base of what `apply_lora` puts in a weight's place."""

    def separated(self) -> tuple[Any, AddTerm | None]:
        """The `NVFP4Array` and its adapter, or else itself and None."""
        raise NotImplementedError


def separate(w: Any) -> tuple[Any, Sequence[AddTerm | None]]:
    """`w`, which is one weight or several, without its adapters, and each weight's adapter."""
    given = w if is_several(w) else [w]
    pairs = [one.separated() if isinstance(one, MayBeAdapted) else (one, None) for one in given]
    return [one for one, _ in pairs] if is_several(w) else pairs[0][0], [add for _, add in pairs]


def apply_adapted(
    operation: ProductOperation, operands: Operands, adapters: Sequence[AddTerm | None]
) -> Results:
    """The operation's results. With an adapter, its forms are plain JAX around each weight's product."""
    if not any(adapters):
        return apply_product(operation, operands)
    remaining = iter(adapters)

    def one_weight(rest: ProductOperation, inner: Operands) -> Results:
        (y,), x, add = apply_product(rest, inner), inner["x"], next(remaining)
        if add is None:
            return [y]
        return [add(y, dequantize(x) if isinstance(x, NVFP4Array) else x, inner.get("group_sizes"))]

    return operation.around(one_weight, {"epilogue"}, operands)
