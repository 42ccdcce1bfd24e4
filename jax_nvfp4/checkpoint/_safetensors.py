"""The safetensors container, one tensor at a time.

A file is an 8-byte little-endian length, a JSON header of that length, and the tensors' bytes. The
`safetensors` package cannot give FP8 tensors to NumPy or JAX, and writes only what is in memory all at once.
"""

import dataclasses
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np

from jax_nvfp4.checkpoint._errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_RANK = 32

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    file: Path
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def error(self, problem: str) -> CheckpointError:
        return _tensor_error(self.file, self.name, problem)

    def describe(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def rows(self, rows: range) -> "Stored":
        """Returns where a run of the first axis lies."""
        offset = self.offset + rows.start * (self.nbytes // self.shape[0])
        return dataclasses.replace(self, shape=(len(rows), *self.shape[1:]), offset=offset)

    def read(self) -> np.ndarray:
        # Not a memory map: a file that shrinks under one kills the process.
        data = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
        if data.size != self.nbytes:
            raise self.error("ends past the end of the file, which changed while it was being read")
        return data.view(self.dtype).reshape(self.shape)

    def has_bytes_of(self, other: "Stored") -> bool:
        """Compares piece by piece, so that neither tensor is in memory."""
        with self.file.open("rb") as mine, other.file.open("rb") as theirs:
            mine.seek(self.offset)
            theirs.seek(other.offset)
            sizes = (min(2**24, self.nbytes - start) for start in range(0, self.nbytes, 2**24))
            return self.nbytes == other.nbytes and all(mine.read(size) == theirs.read(size) for size in sizes)


def _tensor_error(file: Path, name: str, problem: str) -> CheckpointError:
    return CheckpointError(f"{file}: tensor {name!r} {problem}")


def read_header(file: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Returns the tensors of a file and its metadata, once the header has been checked against the file."""
    header, data_start, file_size = _parse_header(file)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"{file}: the header's __metadata__ is not a JSON object")
    tensors = {name: _parse_entry(file, name, entry, data_start) for name, entry in header.items()}

    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise tensor.error(f"starts at byte {tensor.offset}, but what precedes it ends at byte {end}")
        end += tensor.nbytes
        if end > file_size:
            raise tensor.error(f"ends at byte {end}, but the file has {file_size} bytes: it is truncated")
    if end != file_size:
        raise CheckpointError(f"{file}: the last {file_size - end} bytes belong to no tensor")
    return tensors, metadata


def _parse_header(file: Path) -> tuple[dict[str, Any], int, int]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"{key!r} appears twice")
            result[key] = value
        return result

    with file.open("rb") as stream:
        file_size = os.fstat(stream.fileno()).st_size
        prefix = stream.read(8)
        if prefix == b"version ":
            raise CheckpointError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        length = int.from_bytes(prefix, "little")
        if length > min(file_size - 8, MAX_HEADER_BYTES):
            raise CheckpointError(
                f"{file} is truncated or is not a safetensors file: it has {file_size} bytes "
                f"and announces a header of {length}"
            )
        try:
            header = json.loads(stream.read(length), object_pairs_hook=without_duplicates)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file}: the header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise CheckpointError(f"{file}: the header is not a JSON object")
    return header, 8 + length, file_size


def _parse_entry(file: Path, name: str, entry: Any, data_start: int) -> Stored:
    def is_counts(value: Any) -> TypeGuard[list[int]]:
        return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**48 for n in value)

    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise _tensor_error(file, name, f"has dtype {dtype!r}; supported are {', '.join(DTYPES)}")
    # An empty tensor has no bytes to bound its other dimensions.
    if not is_counts(shape) or len(shape) > MAX_RANK or math.prod(filter(None, shape)) >= 2**48:
        raise _tensor_error(file, name, f"has the impossible shape {shape!r:.80}")
    if not is_counts(offsets) or len(offsets) != 2:
        raise _tensor_error(file, name, f"has the impossible data_offsets {offsets!r:.80}")
    tensor = Stored(file, name, DTYPES[dtype], tuple(shape), data_start + offsets[0])
    if offsets[1] - offsets[0] != tensor.nbytes:
        raise tensor.error(
            f"is {tensor.describe()}, which takes {tensor.nbytes} bytes, but has {offsets[1] - offsets[0]}"
        )
    return tensor


class _Spooled(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class FileWriter:
    """Writes one file. The header comes first but is known last, so the tensors wait in a temporary file."""

    def __init__(self, file: Path, metadata: dict[str, str] | None = None) -> None:
        self.file = file
        self._metadata = {"format": "pt", **(metadata or {})}
        self.nbytes = 0
        self._spool = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115 - closed by close()
        self._tensors: list[_Spooled] = []

    def add(self, name: str, array: np.ndarray) -> None:
        if array.dtype not in _DTYPE_NAMES:
            raise CheckpointError(f"tensor {name!r} has dtype {array.dtype}, which cannot be saved")
        self._tensors.append(_Spooled(name, array.dtype, array.shape, self.nbytes, array.nbytes))
        self._spool.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.nbytes += array.nbytes

    def finish(self) -> None:
        # Widest first keeps every tensor aligned, which readers that map the file need.
        tensors = sorted(self._tensors, key=lambda tensor: -tensor.dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": self._metadata}
        end = 0
        for tensor in tensors:
            header[tensor.name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [end, end + tensor.nbytes],
            }
            end += tensor.nbytes
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        with self.file.open("xb") as stream:
            stream.write(len(encoded).to_bytes(8, "little") + encoded)
            for tensor in tensors:
                self._spool.seek(tensor.offset)
                stream.write(self._spool.read(tensor.nbytes))
        self.close()

    def close(self) -> None:
        self._spool.close()
