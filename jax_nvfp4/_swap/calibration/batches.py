"""Traces a model on each calibration batch, and groups the batches by the memory that they hold."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4._swap.arguments import Static, split
from jax_nvfp4._swap.calibration.pausing import Program
from jax_nvfp4._swap.report import format_bytes, tree_bytes

# A program, and the arguments to run it on.
Traced = tuple[Program, Sequence[Any]]

# The batches of an iterator may always take this many bytes. Each counts as a page at least.
_ITERATOR_BYTES = 2**30
_PAGE_BYTES = 4096

_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.UnexpectedTracerError)


def collect(batches: Iterable[Any], memory: int) -> Sequence[Any]:
    """Returns the batches in a form that can be read more than once. Refuses an endless iterator."""
    is_array = isinstance(batches, jax.Array | np.ndarray)
    if (is_array and np.ndim(batches) < 2) or isinstance(batches, str | bytes | Mapping):  # type: ignore[arg-type]
        raise TypeError("calibration takes an iterable of batches. Put a single one in a list.")
    kept: list[Any] = []
    size, limit = 0, max(memory, _ITERATOR_BYTES)
    for batch in batches:
        if not is_array and not isinstance(batches, list | tuple):
            # A loader may refill one buffer for every batch.
            batch = jax.tree.map(lambda a: a if isinstance(a, jax.Array) else copy.deepcopy(a), batch)
            size += max(tree_bytes(split(batch)[0]), _PAGE_BYTES)
        if size > limit:
            raise ValueError(
                f"calibration has yielded {len(kept):,} batches, over {format_bytes(limit)}, and has not "
                "ended. Take fewer with itertools.islice, or raise calibration_memory."
            )
        kept.append(batch)
    if not kept:
        raise ValueError("calibration holds no batch. A generator is empty after its first use.")
    return kept


def as_arguments(batch: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """Returns a batch as a tuple like the example arguments. It may be that tuple, or the one argument."""
    structure: Any = jax.tree.structure(batch)
    is_the_argument = len(args) == 1 and structure == jax.tree.structure(args[0])
    batch = batch if type(batch) is tuple and not is_the_argument else (batch,)
    if args and len(batch) != len(args):
        raise ValueError(
            f"Each calibration batch must be a tuple of {len(args)} arguments, got {len(batch)}."
        )
    return batch


def trace(forward: Callable[[Any, Any], Any], state: Any, batches: Sequence[Any]) -> list[Traced] | None:
    """Traces `forward(state, batch)` for each batch. Returns `None` if the model needs an array's values.

    Only a batch's arrays are traced. The model gets its other leaves, such as strings, as they are.
    """
    programs: dict[Any, Program] = {}
    traced: list[Traced] = []
    for batch in batches:
        arrays, rest = split(batch)

        def run(state: Any, arrays: list[Any], rest: Static = rest) -> None:
            forward(state, rest.filled(arrays))

        key = rest, tuple(map(jax.typeof, arrays))
        if key not in programs:
            try:
                programs[key] = Program(jax.make_jaxpr(run)(state, arrays))
            except (TypeError, IndexError, *_TRACER_ERRORS) as error:
                # A traced shape or slice bound raises a plain TypeError or IndexError that shows the tracer.
                if isinstance(error, _TRACER_ERRORS) or "Tracer" in str(error) or "Traced<" in str(error):
                    return None
                raise
        traced.append((programs[key], jax.tree.leaves((state, arrays))))
    return traced


def in_groups(batches: Sequence[Traced], memory: int) -> list[list[Traced]]:
    """Splits the batches into groups whose activations, dense and quantized, fit in `memory` bytes."""
    groups: list[list[Traced]] = []
    held = 0
    for batch in batches:
        needed = 2 * batch[0].held_bytes
        if not groups or held + needed > memory:
            groups.append([])
            held = 0
        groups[-1].append(batch)
        held += needed
    return groups
