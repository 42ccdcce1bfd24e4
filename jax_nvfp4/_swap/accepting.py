"""`accept_packed`."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_nvfp4._format.validation import check_option
from jax_nvfp4._ops.forms import QUANTIZE_X
from jax_nvfp4._swap import arguments
from jax_nvfp4._swap.arguments import Static
from jax_nvfp4._swap.packed import is_packed, with_layout
from jax_nvfp4._swap.rewrite.functions import dense_types, rewrite

# As with `jax.jit`, wrapping one function again reuses its traces.
_compiled: dict[int, Callable[..., Any]] = {}


def accept_packed(fn: Callable[..., Any], *, quantize_x: bool | str = False) -> Callable[..., Any]:
    """Returns `fn`, taking packed weights anywhere in its arguments.

    The weights are those of `quantize_params`, or plain `NVFP4Array`s. `fn` sees dense arrays, and the result
    is that of `fn` on the dequantized weights, but its products run on the packed bytes. A use that forces a
    weight to be dequantized gives one `RuntimeWarning`.

    `fn` is traced and compiled as by `jax.jit`. Arguments that are not arrays, such as Python numbers and
    strings, reach it as they are, and each new value traces it again.

    `quantize_x` is as for `matmul`, and applies to every product with a packed weight.
    """
    if not callable(fn):
        raise TypeError(f"accept_packed takes a function, got {type(fn).__name__}.")
    check_option("quantize_x", quantize_x, QUANTIZE_X)
    if not jax.tree_util.all_leaves([fn]):  # A model that holds its own weights, as in Equinox.
        return functools.partial(accept_packed(_call, quantize_x=quantize_x), fn)
    compiled, warned = _compile(fn), set()

    @functools.wraps(fn, updated=())
    def accepting(*args: Any, **kwargs: Any) -> Any:
        arrays, static = arguments.split((args, kwargs), is_packed)
        if not any(map(is_packed, arrays)):
            return fn(*args, **kwargs)
        results, rest, expanded = compiled(static, quantize_x, arrays)
        for name, operation in expanded.filled(()).items():
            if name not in warned:
                warned.add(name)
                warnings.warn(
                    f"The packed weight {name} is dequantized on every call, for {operation}. The result is "
                    "right, but slow. Keep that weight dense, or use it only in products along its blocks.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return rest.filled(results)

    return accepting


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _compile(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the rewritten function, which is valid while `fn` lives and does not keep it alive."""
    key = id(fn)
    if key not in _compiled:
        try:
            _compiled[key] = _jit(weakref.ref(fn, lambda _: _compiled.pop(key)), fn)
        except TypeError:  # It takes no weak reference.
            return _jit(lambda: fn, fn)
    return _compiled[key]


def _jit(get_fn: Callable[[], Any], fn: Any) -> Callable[..., Any]:
    def run(static: Static, quantize_x: bool | str, arrays: list[Any]) -> tuple[list[Any], Static, Static]:
        paths = arguments.array_paths(static.filled(arrays), is_packed)
        names = {i: _name(path) for i, path in enumerate(paths) if is_packed(arrays[i])}
        weights = {i: with_layout(name, arrays[i]) for i, name in names.items()}
        if quantize_x:
            weights = {i: dataclasses.replace(weight, quantize_x=quantize_x) for i, weight in weights.items()}
        jaxpr, rest = arguments.trace(get_fn(), static, dense_types(arrays))
        results, expanded = rewrite(jaxpr, arrays, weights)
        return results, rest, arguments.split({names[i]: operation for i, operation in expanded.items()})[1]

    run.__name__ = run.__qualname__ = getattr(fn, "__name__", "accept_packed")
    return jax.jit(run, static_argnums=(0, 1), inline=True)


def _name(path: Sequence[Any]) -> str:
    """Names a leaf of `(args, kwargs)` as the report does, with the argument that holds it."""
    argument = f"argument {arguments.dotted(path[1:2])}"
    return f"{arguments.dotted(path[2:])} of {argument}" if path[2:] else f"in {argument}"
