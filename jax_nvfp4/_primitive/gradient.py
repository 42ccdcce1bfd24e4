"""Applies a product, with its gradient. The weights get none, and a quantized x counts as the dense one.

The backward pass saves the packed weights and the call's own operands, and recomputes the norm. A gate or a
combination also needs the products, which it saves in the result's dtype: recomputing them would take as long
as the gradient itself.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._format import fusion
from jax_nvfp4._format.array import NVFP4Array, without_swizzle
from jax_nvfp4._format.epilogue import EPILOGUE_AXES, epilogue_gradient
from jax_nvfp4._format.fusion import BEFORE, SUFFIXES, Operands
from jax_nvfp4._primitive.operation import same_variance
from jax_nvfp4._primitive.product import ProductOperation

# The forms whose gradients depend on the products.
_NONLINEAR = frozenset({"gated", "combine"})


@functools.partial(jax.jit, static_argnums=0)
def apply_product(operation: ProductOperation, operands: Operands) -> list[jax.Array]:
    """The operation's results. Gradients reach all its dense floating-point operands but `input_scale`."""
    # Inside shard_map, the transpose of this step sums gradients over the axes that an operand lacked.
    operands = same_variance(operands)
    types = tuple((name, jax.typeof(a) if _has_gradient(name, a) else None) for name, a in operands.items())
    return _differentiable(operation, types, operands)


def _has_gradient(name: str, operand: Any) -> bool:
    dense = not isinstance(operand, NVFP4Array)
    return dense and name != "input_scale" and jnp.issubdtype(operand.dtype, jnp.floating)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(operation: ProductOperation, types: Any, operands: Operands) -> list[jax.Array]:
    """`types` pairs each operand's name with its type if it gets a gradient, or else with None."""
    return list(operation.apply(operands))


def _forward(operation: ProductOperation, types: Any, operands: Operands) -> tuple[list[jax.Array], Any]:
    forms = operation.fusion.forms(operands)
    needed = {
        "group_sizes",
        *fusion.operands_of(BEFORE | _NONLINEAR, operands),
        *["x"] * bool(forms & BEFORE),
    }
    saved = {name: operands[name] for name in needed & set(operands)}
    saved |= {name: without_swizzle(operands[name]) for name in _weight_names(operands)}
    if not forms & _NONLINEAR:
        return _differentiable(operation, types, operands), (saved, None)

    outer = fusion.operands_of({"combine", "residual"}, operands)
    inner = {name: operand for name, operand in operands.items() if name not in outer}
    products = apply_product(operation.with_forms(operation.fusion.only(BEFORE), np.dtype(np.float32)), inner)
    results = fusion.after(operation.fusion, outer, products, operation.dtype)
    (like,) = jax.make_jaxpr(operation.apply)(operands).out_avals
    return [_with_type(results[0], like)], (saved, [y.astype(operation.dtype) for y in products])


def _backward(operation: ProductOperation, types: Any, kept: Any, cotangents: Sequence[jax.Array]) -> Any:
    (saved, products), avals = kept, dict(types)
    gradients = {"residual": cotangents[0]}

    if products is not None:

        def after(products: list[jax.Array], given: Operands) -> list[jax.Array]:
            outer = fusion.operands_of({"combine"}, saved | given)
            return fusion.after(operation.fusion, outer, products, operation.dtype)

        (y,), pull_back = jax.vjp(after, products, _among(saved, "combine_weights"))
        cotangents, found = pull_back([_with_type(cotangents[0], jax.typeof(y))])
        gradients |= found

    for suffix, cotangent in zip(SUFFIXES, cotangents, strict=False):
        for name in EPILOGUE_AXES:
            if name + suffix in avals:
                gradients[name + suffix] = epilogue_gradient(name, cotangent)

    if (x := avals["x"]) is not None:
        transposed, sizes = operation.transpose(x.dtype), _among(saved, "group_sizes")
        terms = [
            apply_product(transposed, sizes | {"w": saved[name], "x": cotangent})[0]
            for name, cotangent in zip(_weight_names(saved), cotangents, strict=True)
        ]
        gradients |= _before_gradients(operation.fusion, saved, terms)
    return ({name: None if aval is None else _with_type(gradients[name], aval) for name, aval in types},)


_differentiable.defvjp(_forward, _backward)


def _before_gradients(static: fusion.Fusion, saved: Operands, terms: list[jax.Array]) -> Operands:
    """The gradients of `x` and the gain, from the rows' cotangent: the sum of the weights' `terms`."""
    rows: Any = terms[0]
    if len(terms) > 1:
        rows = sum(_with_type(term, jax.typeof(rows)).astype(jnp.float32) for term in terms)
    if "x" not in saved:
        return {"x": rows}
    given = _among(saved, "x") | _among(saved, "norm_gain")
    y, pull_back = jax.vjp(lambda given: fusion.before(static, saved | given), given)
    return pull_back(_with_type(rows, jax.typeof(y)))[0]


def _weight_names(operands: Operands) -> list[str]:
    return ["w" + suffix for suffix in SUFFIXES if "w" + suffix in operands]


def _among(operands: Operands, name: str) -> Operands:
    return {name: operands[name]} if name in operands else {}


def _with_type(array: jax.Array, like: Any) -> jax.Array:
    """The array with the dtype of an abstract one, and with its sharding on Explicit mesh axes."""
    explicit = jax.typeof(array).sharding.mesh.explicit_axes and not like.sharding.mesh.empty
    return (jax.sharding.reshard(array, like.sharding) if explicit else array).astype(like.dtype)
