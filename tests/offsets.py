"""Hands a function its arrays at chosen byte offsets, as XLA does with slices of a larger buffer.

From jax 0.11.1, a contiguous slice whose size is a multiple of 256 bytes reaches a custom call in place.
"""

import jax
import numpy as np
from jax import lax

SLICES_IN_PLACE = jax.__version_info__ >= (0, 11, 1)
_FILLER, _MARGIN = 0xA5, 16


def _buffer(array, offset):
    assert array.nbytes % 256 == 0, "XLA would copy it"
    return np.pad(np.frombuffer(array.tobytes(), np.uint8), (offset, _MARGIN), constant_values=_FILLER)


def _read(buffer, like, offset):
    part, width = buffer[offset : offset + like.nbytes], like.dtype.itemsize
    return (
        part.reshape(like.shape)
        if width == 1
        else lax.bitcast_convert_type(part.reshape(*like.shape, width), like.dtype)
    )


def each_and_all(count, offsets=(1, 2, 4, 8)):
    """For `count` arrays: all aligned, each one alone at each offset, and all at each offset."""
    alone = [tuple(offset * (i == j) for j in range(count)) for i in range(count) for offset in offsets]
    return [(0,) * count, *alone, *((offset,) * count for offset in offsets)]


def run_at_offsets(function, arguments, cases=each_and_all):
    """`function(*arguments)` for each case: the offsets of the arguments' arrays, then of the results'."""
    inputs, tree = jax.tree.flatten(jax.device_get(arguments))
    shapes, result_tree = jax.tree.flatten(jax.eval_shape(function, *arguments))
    outputs = [np.zeros(shape.shape, shape.dtype) for shape in shapes]
    cases = cases(len(inputs) + len(outputs))

    def run_case(buffers, offsets):
        arrays = map(_read, buffers, inputs, offsets)
        results = jax.tree.leaves(function(*tree.unflatten(arrays)))
        return [
            lax.dynamic_update_slice(buffer, lax.bitcast_convert_type(result, np.uint8).ravel(), [offset])
            for result, buffer, offset in zip(
                results, buffers[len(inputs) :], offsets[len(inputs) :], strict=True
            )
        ]

    buffers = [list(map(_buffer, inputs + outputs, offsets)) for offsets in cases]
    program = jax.jit(lambda buffers: list(map(run_case, buffers, cases))).lower(buffers).compile()
    if SLICES_IN_PLACE and jax.default_backend() == "gpu":
        assert program.as_text().count("kind=kCustom") >= len(cases) - 1, "XLA copied the slices"

    found = {}
    for offsets, written in zip(cases, jax.device_get(program(buffers)), strict=True):
        results = []
        for buffer, like, offset in zip(written, outputs, offsets[len(inputs) :], strict=True):
            assert (np.delete(buffer, slice(offset, offset + like.nbytes)) == _FILLER).all(), offsets
            results.append(
                np.frombuffer(buffer[offset : offset + like.nbytes].tobytes(), like.dtype).reshape(like.shape)
            )
        found[offsets] = result_tree.unflatten(results)
    return found
