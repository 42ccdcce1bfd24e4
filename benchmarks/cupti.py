"""When each kernel, copy and fill ran on the GPU, whichever framework launched it.

This asks CUPTI, which JAX's CUDA plugin has loaded already. JAX's own profiler will not do: XLA stops using
CUDA graphs while that is on.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p

_KINDS = (1, 2, 10)  # CUPTI_ACTIVITY_KIND_MEMCPY, _MEMSET and _CONCURRENT_KERNEL
_TIMES_OFFSET = 16  # In the records of all three kinds, the start and the end lie here.
_FLUSH_FORCED = 1
_BUFFER_BYTES = 1 << 20

_buffers: dict[int, ctypes.Array] = {}
_intervals: list[tuple[int, int]] = []


@ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
def _lend_buffer(address, size, most_records):
    buffer = (c_uint64 * (_BUFFER_BYTES // 8))()
    _buffers[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0


@ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
def _read_buffer(context, stream, address, size, used):
    record = c_void_p()
    while _library().cuptiActivityGetNextRecord(c_void_p(address), c_size_t(used), ctypes.byref(record)) == 0:
        start, end = (c_uint64 * 2).from_address(record.value + _TIMES_OFFSET)
        if c_uint32.from_address(record.value).value in _KINDS and 0 < start <= end:
            _intervals.append((start, end))
    _buffers.pop(address, None)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcupti.so.13")
    _check(library.cuptiActivityRegisterCallbacks(_lend_buffer, _read_buffer))
    return library


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUPTI failed with status {status}. Is another profiler attached?")


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Records device activity inside the block, for `take`."""
    for kind in _KINDS:
        _check(_library().cuptiActivityEnable(kind))
    try:
        yield
    finally:
        for kind in _KINDS:
            _check(_library().cuptiActivityDisable(kind))


def take() -> list[tuple[int, int]]:
    """Waits for the GPU, and returns (start, end) in nanoseconds for all that ran since the last call."""
    driver = ctypes.CDLL("libcuda.so.1")
    context = c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    if status := driver.cuCtxSynchronize():
        raise RuntimeError(f"The GPU failed with status {status}.")
    _check(_library().cuptiActivityFlushAll(_FLUSH_FORCED))
    taken = _intervals.copy()
    _intervals.clear()
    return taken
