"""Runs each kernel that this device can run beside the specification."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends import cuda, table, xla
from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.quantize import quantize
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._primitive import devices

# Neither is a whole number of any kernel's tiles.
_K, _N = 1088, 328
_ROWS = (1, 13, 300)
_GROUP_SIZES = (5, 0, 70, 21)
_BF16_TOLERANCE = 3e-3
_FP8_TOLERANCE = 4e-3  # Those tensor cores also sum in less than float32.


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def check_kernels() -> Iterator[Check]:
    """One outcome for each kernel, as it finishes. A kernel that raises has failed."""
    gpu = devices.default_gpu()
    names = [
        name
        for name, one in (table.BACKENDS | table.CODECS).items()
        if one.handler and not one.device_obstacle(gpu)
    ]
    if not names:
        return
    for name, measure, tolerance in _comparisons(names):
        try:
            error = measure()
        except (jax.errors.JaxRuntimeError, ValueError) as failure:
            yield Check(name, False, str(failure))
        else:
            yield Check(name, error <= tolerance, f"relative error {error:.1e}, allowed {tolerance:g}")


def _comparisons(names: list[str]) -> Iterator[tuple[str, Callable[[], float], float]]:
    random = np.random.default_rng(0)
    dense = random.standard_normal((len(_GROUP_SIZES), _K, _N)).astype(jnp.bfloat16)
    x = random.standard_normal((max(_ROWS), _K)).astype(jnp.bfloat16)
    experts = jax.device_get(_on_cpu(quantize, dense))
    w, bias, sizes = (
        jax.tree.map(lambda leaf: leaf[0], experts),
        dense[0, 0],
        np.array(_GROUP_SIZES, np.int32),
    )

    if cuda.CODEC.name in names:
        for method in METHODS:
            yield f"quantize ({method})", functools.partial(_round_trip_error, dense[0], method), 0
        yield "dequantize", lambda: _error(dequantize(w), _on_cpu(dequantize, w)), 0

    def products(x: Any, w: Any, bias: Any, **options: Any) -> jax.Array:
        return jnp.concatenate([matmul(x[:rows], w, bias, **options) for rows in _ROWS])

    for name, backend in table.BACKENDS.items():
        if name not in names:
            continue
        options: dict[str, Any] = {"quantize_x": backend.quantize_x[0]}
        tolerance = _FP8_TOLERANCE if options["quantize_x"] == "fp8" else _BF16_TOLERANCE
        product = functools.partial(products, **options)
        yield f"matmul ({name})", functools.partial(_product_error, product, name, x, w, bias), tolerance
        if "ragged" in backend.kinds:
            product = functools.partial(ragged_dot, **options)
            measure = functools.partial(_product_error, product, name, x, experts, sizes)
            yield f"ragged_dot ({name})", measure, tolerance


def _on_cpu(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The specification, compiled by XLA for the CPU."""
    with jax.default_device("cpu"):
        return jax.jit(functools.partial(function, **options))(*arguments)


def _round_trip_error(dense: np.ndarray, method: str) -> float:
    ours = jax.device_get(quantize(dense, method=method, implementation=cuda.CODEC.name))
    return _error(_on_cpu(dequantize, ours), _on_cpu(dequantize, _on_cpu(quantize, dense, method=method)))


def _product_error(product: Callable[..., Any], implementation: str, *operands: Any) -> float:
    ours = jax.jit(functools.partial(product, implementation=implementation))(*operands)
    options = {"preferred_element_type": jnp.float32, "implementation": xla.BACKEND.name}
    return _error(ours, _on_cpu(product, *operands, **options))


def _error(actual: Any, expected: Any) -> float:
    """That of the worst row, so that one bad tile cannot hide in the rest."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    sizes = np.linalg.norm(expected, axis=-1)
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / np.where(sizes > 0, sizes, 1)))
