"""The NVFP4 array and its invariants."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._format.validation import as_array, float_dtype, holds, on_device

BLOCK_SIZE = 16
LARGEST_SCALE_BYTE = 0x7E  # 448 in E4M3. 0x7F is NaN, and the bytes above it are negative.


def block_count(k: int) -> int:
    """How many block scales a row of `k` values has."""
    return (k + BLOCK_SIZE - 1) // BLOCK_SIZE


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NVFP4Array:
    """Matrices in NVFP4: each value is a 4-bit code x its block's scale x its row's scale.

    `quantize` and `from_packed` make one. The constructor takes the leaves as they are and checks nothing,
    since JAX also builds pytrees of tracers, shardings and placeholders.

    Attributes:
        codes: uint8 `[..., N, K/2]`. Two E2M1 codes a byte, the even one in the low nibble.
        block_scales: uint8 `[..., N, ceil(K/16)]`. E4M3 bytes, from 0 to 0x7E.
        scale_bits: uint32 `[..., N]`. The bits of a float32, so that no tree-wide cast or optimizer moves it.
        swizzled_scales: `None`, or the second copy of the block scales that `prepack` adds.
        axis: The axis that blocks run along: -1 for shape `[..., N, K]`, -2 for `[..., K, N]`.
        dtype: What the array dequantizes to.
        swizzled_for: The matrix of block scales that `swizzled_scales` was made from, as (rows, columns).
            It tells a whole copy from a shard of one, which is not in general the shard's own swizzle.
        uneven_k: K if it is no multiple of 16, filled in from the leaves. Such an array cannot be split along
            K, and the shapes of a shard alone would not always show that it was.
    """

    codes: jax.Array
    block_scales: jax.Array
    scale_bits: jax.Array
    swizzled_scales: jax.Array | None = None
    _: dataclasses.KW_ONLY
    axis: int = -1
    dtype: np.dtype = np.dtype(jnp.bfloat16)  # noqa: RUF009
    swizzled_for: tuple[int, int] | None = None
    uneven_k: int | None = None

    __array_ufunc__ = None  # Makes NumPy leave `x @ w` to `__rmatmul__`.

    def __post_init__(self) -> None:
        if self.axis not in (-1, -2):
            raise ValueError(f"An NVFP4Array's axis must be -1 or -2, got {self.axis!r}.")
        object.__setattr__(self, "dtype", float_dtype("An NVFP4Array's dtype", self.dtype))
        if self.uneven_k is None and getattr(self.codes, "dtype", None) == np.uint8 and self.codes.shape:
            k = 2 * self.codes.shape[-1]
            object.__setattr__(self, "uneven_k", k if isinstance(k, int) and k % BLOCK_SIZE else None)

    @classmethod
    def from_packed(
        cls,
        codes: ArrayLike,
        block_scales: ArrayLike,
        scale: ArrayLike,
        *,
        block_size: int = BLOCK_SIZE,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> NVFP4Array:
        """Wraps a checkpoint's bytes as an `[..., N, K]` array with `axis=-1`.

        Values that are known are checked. Under a trace, a row with a bad scale becomes NaN.

        Args:
            codes: uint8 `[..., N, K/2]`, the even column in the low nibble.
            block_scales: uint8 or float8_e4m3fn `[..., N, ceil(K/block_size)]`.
            scale: The second-level multiplier: a scalar, `[...]` or `[..., N]`.
            block_size: A multiple of 16. Larger blocks are taken exactly, by repeating their scales.
            dtype: What the array dequantizes to.
        """
        codes, block_scales = as_array("codes", codes), as_array("block_scales", block_scales)
        _check_packed(codes, block_scales, block_size)
        if block_scales.dtype != np.uint8:
            with jax.ensure_compile_time_eval():
                block_scales = block_scales.view(np.uint8)
        if not holds(_is_scale_byte, block_scales):
            raise ValueError("block_scales holds a NaN or negative E4M3 value (a byte above 0x7E).")

        scale = as_array("scale", scale)
        if not holds(_is_multiplier, scale):
            raise ValueError("scale must be finite and not negative.")
        traced = isinstance(block_scales, jax.core.Tracer) or isinstance(scale, jax.core.Tracer)
        scale = scale_per_row(scale, codes.shape[:-1])
        if traced:
            valid = _is_multiplier(scale) & _is_scale_byte(block_scales).all(-1)
            scale = jnp.where(valid, scale, jnp.nan)

        if block_size != BLOCK_SIZE:
            block_scales = block_scales.repeat(block_size // BLOCK_SIZE, axis=-1)
            block_scales = block_scales[..., : block_count(2 * codes.shape[-1])]
        leaves = map(on_device, (codes, block_scales, scale.view(np.uint32)))
        return cls(*leaves, dtype=float_dtype("dtype", dtype))

    def to_packed(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Codes `[..., N, K/2]` and block scales `[..., N, ceil(K/16)]` in uint8, and float32 `[..., N]`."""
        return self.codes, self.block_scales, lax.bitcast_convert_type(self.scale_bits, jnp.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        rows, k = self.codes.shape[:-1], 2 * self.codes.shape[-1]
        return (*rows, k) if self.axis == -1 else (*rows[:-1], k, *rows[-1:])

    @property
    def ndim(self) -> int:
        return len(self.codes.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the leaves take."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> NVFP4Array:
        """The same leaves, seen with the last two axes swapped."""
        return dataclasses.replace(self, axis=-3 - self.axis)

    def astype(self, dtype: DTypeLike) -> NVFP4Array:
        """The same leaves, dequantizing to another dtype."""
        return dataclasses.replace(self, dtype=float_dtype("dtype", dtype))

    def __getitem__(self, key: Any) -> NVFP4Array:
        """Indexes the axes in front of the blocked one: the stacking axes, and N too where `axis` is -1."""
        key = key if isinstance(key, tuple) else (key,)
        if key and key[-1] is Ellipsis:
            key = key[:-1]
        used = sum(_axes_taken(index) for index in key)
        if any(index is Ellipsis for index in key) or used > self.ndim + self.axis:
            raise IndexError(
                f"Only the axes in front of the blocked one can be indexed, and {self!r} has "
                f"{max(self.ndim + self.axis, 0)}. Dequantize it to index the others."
            )
        # Indexing with a NumPy array that takes no memory raises where JAX would clamp.
        if all(index is None or isinstance(index, int | np.integer) for index in key):
            np.broadcast_to(0, self.scale_bits.shape)[key]
        keeps_matrices = used <= self.ndim - 2
        source = self if keeps_matrices else without_swizzle(self)
        return jax.tree.map(lambda leaf: leaf[key], source)

    def __iter__(self) -> Iterator[NVFP4Array]:
        return (self[i] for i in range(self.shape[0]))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An NVFP4Array never turns dense by itself. Call jax_nvfp4.dequantize on it.")

    def __repr__(self) -> str:
        if not getattr(self.codes, "shape", ()) or not hasattr(self.codes, "dtype"):
            return f"NVFP4Array({', '.join(map(repr, jax.tree.leaves(self)))}, axis={self.axis})"
        prepacked = "" if self.swizzled_scales is None else ", prepacked"
        return f"NVFP4Array(shape={self.shape}, dtype={self.dtype}, axis={self.axis}{prepacked})"

    if TYPE_CHECKING:  # `_ops.matmul` supplies these, so that this module imports no operation.

        def __matmul__(self, other: ArrayLike | NVFP4Array) -> jax.Array: ...
        def __rmatmul__(self, other: ArrayLike) -> jax.Array: ...

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        # An absent fourth leaf is no child at all, so that checkpoints hold no entry for it.
        names = ["codes", "block_scales", "scale_bits"]
        if self.swizzled_for is not None:
            names.append("swizzled_scales")
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, (self.axis, self.dtype, self.swizzled_for, self.uneven_k)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> NVFP4Array:
        return cls(*leaves, axis=static[0], dtype=static[1], swizzled_for=static[2], uneven_k=static[3])


def _read_static(encoded: bytes) -> tuple[Any, ...]:
    axis, dtype, swizzled_for, uneven_k = json.loads(encoded)
    return axis, jnp.dtype(dtype), swizzled_for and tuple(swizzled_for), uneven_k


jax.export.register_pytree_node_serialization(
    NVFP4Array,
    serialized_name="jax_nvfp4.NVFP4Array",
    serialize_auxdata=lambda static: json.dumps(static, default=str).encode(),
    deserialize_auxdata=_read_static,
)


def abstract_array(shape: tuple[int, ...]) -> NVFP4Array:
    """An `[..., N, K]` array whose leaves have shapes and dtypes, and no values."""
    *rows, k = shape
    leaves: Any = (
        jax.ShapeDtypeStruct((*rows, k // 2), np.uint8),
        jax.ShapeDtypeStruct((*rows, block_count(k)), np.uint8),
        jax.ShapeDtypeStruct(rows, np.uint32),
    )
    return NVFP4Array(*leaves)


def without_swizzle(w: NVFP4Array) -> NVFP4Array:
    """`w` without what `prepack` added."""
    return dataclasses.replace(w, swizzled_scales=None, swizzled_for=None)


def check_array(name: str, w: Any) -> None:
    """Raises unless `w` is an NVFP4Array whose leaves fit each other."""
    if not isinstance(w, NVFP4Array):
        raise TypeError(f"{name} must be an NVFP4Array, got {type(w).__name__}. Quantize it first.")
    shape = w.codes.shape
    given = [(leaf.dtype, leaf.shape) for leaf in (w.codes, w.block_scales, w.scale_bits)]
    if not shape or given != [
        (np.uint8, shape),
        (np.uint8, (*shape[:-1], block_count(2 * shape[-1]))),
        (np.uint32, shape[:-1]),
    ]:
        raise ValueError(
            f"The leaves of {name} must be uint8 [..., N, K/2], uint8 [..., N, ceil(K/16)] and uint32 "
            f"[..., N], got {', '.join(f'{dtype} {list(dims)}' for dtype, dims in given)}. Was the tree "
            "cast, or split inside a block of 16?"
        )
    if w.uneven_k not in (None, 2 * shape[-1]):
        raise ValueError(
            f"{name} is a part, with K = {2 * shape[-1]}, of an array with K = {w.uneven_k}. That split "
            "cuts a block of 16. Shard along N, or pad K."
        )


def scale_per_row(scale: Any, rows: tuple[int, ...]) -> Any:
    """A scalar, `[...]` or `[..., N]` scale as float32 `rows = [..., N]`, on the host if it is there."""
    if not jnp.issubdtype(scale.dtype, jnp.floating) and not jnp.issubdtype(scale.dtype, jnp.integer):
        raise TypeError(f"scale must be a real number, got dtype {scale.dtype}.")
    if scale.shape == rows[:-1]:
        scale = scale[..., None]
    elif scale.shape not in (rows, (), (1,)):
        raise ValueError(
            f"scale must be a scalar, one per matrix {rows[:-1]} or one per row {rows}, "
            f"got shape {scale.shape}."
        )
    if isinstance(scale, np.ndarray):
        return np.broadcast_to(scale, rows).astype(np.float32, order="C")
    return jnp.broadcast_to(scale, rows).astype(jnp.float32)


def _is_scale_byte(byte: Any) -> Any:
    return byte <= LARGEST_SCALE_BYTE


def _is_multiplier(scale: Any) -> Any:
    return (scale >= 0) & (scale <= np.finfo(np.float32).max)


def _axes_taken(index: Any) -> int:
    if index is None or isinstance(index, slice) or index is Ellipsis:
        return int(index is not None)
    index = index if hasattr(index, "dtype") else np.asarray(index)
    return index.ndim if index.dtype == bool else 1


def _check_packed(codes: Any, block_scales: Any, block_size: int) -> None:
    if codes.dtype != np.uint8:
        raise TypeError(f"codes must be uint8, two values to a byte, got {codes.dtype}.")
    if block_scales.dtype not in (np.uint8, jnp.float8_e4m3fn):
        raise TypeError(f"block_scales must be uint8 or float8_e4m3fn, got {block_scales.dtype}.")
    if codes.ndim < 2:
        raise ValueError(f"codes must have shape [..., N, K/2], got {codes.shape}.")
    if not isinstance(block_size, int | np.integer) or block_size <= 0 or block_size % BLOCK_SIZE:
        raise ValueError(f"block_size must be a positive multiple of 16, got {block_size!r}.")
    k = 2 * codes.shape[-1]
    needed = (*codes.shape[:-1], (k + block_size - 1) // block_size)
    if block_scales.shape != needed:
        raise ValueError(
            f"codes of shape {codes.shape} (K = {k}) with block_size={block_size} need block_scales of shape "
            f"{needed}, got {block_scales.shape}. Pass the checkpoint's block_size if it is another."
        )
