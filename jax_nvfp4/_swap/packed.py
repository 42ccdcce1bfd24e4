"""Packed weights in a tree of parameters."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_nvfp4._format.array import NVFP4Array, check_array
from jax_nvfp4._format.partition_spec import mesh_axes, shard_count
from jax_nvfp4._ops.adapted import AddTerm, MayBeAdapted
from jax_nvfp4._ops.dequantize import dequantize
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._swap.layout import Layout
from jax_nvfp4._swap.lora.factors import LoRA, low_rank, low_rank_update, plus
from jax_nvfp4._swap.reshaping import explicit_spec, resharded

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeight(MayBeAdapted):
    """A weight of any rank in NVFP4, such as attention's `[D, heads, head_dim]`.

    Attributes:
        matrices: `[..., N, K]`, where K holds the axes that the model contracts.
        layout: How the dense weight's axes fold into those.
        quantize_x: What `matmul` gets for this weight's products.
        explicit_spec: The dense weight's last axes on an Explicit mesh, if `matrices` does not show them.
        lora: The adapter that `apply_lora` gave it.
    """

    matrices: NVFP4Array
    layout: Layout = dataclasses.field(metadata=_STATIC)
    quantize_x: bool | str = dataclasses.field(default=False, metadata=_STATIC)
    explicit_spec: tuple[Any, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    lora: LoRA | None = None

    __array_ufunc__ = None  # Makes NumPy leave `x @ w` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense weight."""
        return self.layout.unfolded_shape(self.matrices.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.matrices.size

    @property
    def dtype(self) -> np.dtype:
        return self.matrices.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that the leaves take."""
        return self.matrices.nbytes

    @property
    def T(self) -> "PackedWeight":
        """Swaps the last two axes, as `NVFP4Array.T` does, for a weight that is matrices with one K."""
        if not _is_matrix(self.layout):
            raise ValueError(f"Only matrices have a transpose, and this is {self!r}.")
        layout = Layout(self.layout.shape[::-1], (1 - self.layout.contracting[0],))
        return dataclasses.replace(
            self, layout=layout, explicit_spec=self.explicit_spec and self.explicit_spec[::-1]
        )

    def separated(self) -> tuple[Any, AddTerm | None]:
        if self.lora is None or self.quantize_x or not _is_matrix(self.layout):
            return self, None
        _check_lora("w", self.lora, self.matrices.shape)
        factors = self.lora.scaled()
        return _as_array(self.matrices, self.layout), lambda y, x, sizes: plus(
            y, low_rank, x, *factors, sizes
        )

    def __rmatmul__(self, x: Any) -> jax.Array:
        return matmul(x, self)

    def __repr__(self) -> str:
        return f"PackedWeight({self.matrices!r}, {self.layout})"


def _write_static(static: tuple[Any, ...]) -> bytes:
    layout, *rest = static
    return json.dumps([dataclasses.astuple(layout), *rest]).encode()


def _read_static(encoded: bytes) -> tuple[Any, ...]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    layout, *rest = frozen(json.loads(encoded))
    return Layout(*layout), *rest


jax.export.register_pytree_node_serialization(
    PackedWeight,
    serialized_name="jax_nvfp4.PackedWeight",
    serialize_auxdata=_write_static,
    deserialize_auxdata=_read_static,
    from_children=lambda static, children: PackedWeight(children[0], *static, *children[1:]),  # type: ignore[call-arg]
)
jax.export.register_pytree_node_serialization(
    LoRA,
    serialized_name="jax_nvfp4.LoRA",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda encoded: tuple(json.loads(encoded)),
    from_children=lambda static, children: LoRA(*children, *static),
)


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, PackedWeight | NVFP4Array)


def packed_like(dense: Any, matrices: NVFP4Array, layout: Layout) -> PackedWeight | NVFP4Array:
    """Makes the leaf that replaces `dense`: a plain `NVFP4Array` if one has its shape."""
    weight, spec = PackedWeight(matrices, layout), explicit_spec(dense)
    if any(spec) and spec != tuple(dense_type(weight).sharding.spec):
        return dataclasses.replace(weight, explicit_spec=spec[-layout.ndim :])
    return _as_array(matrices, layout) if _is_matrix(layout) else weight


def _is_matrix(layout: Layout) -> bool:
    return len(layout.shape) == 2 and len(layout.contracting) == 1 and not layout.batch and not layout.splits


def _as_array(matrices: NVFP4Array, layout: Layout) -> NVFP4Array:
    return matrices if layout.contracting == (1,) else matrices.T


def with_layout(name: str, weight: PackedWeight | NVFP4Array) -> PackedWeight:
    """Returns either kind of packed leaf as a `PackedWeight`. Raises if its arrays do not fit each other."""
    if isinstance(weight, PackedWeight):
        check_array(name, weight.matrices)
        if weight.matrices.ndim < len(weight.layout.batch) + 2:
            raise ValueError(
                f"{name} has lost an axis that was not the first of the dense weight. Index, map or scan "
                "over it inside the function that accept_packed wraps."
            )
        if weight.lora is not None:
            _check_lora(name, weight.lora, weight.matrices.shape)
        return weight
    check_array(name, weight)
    if weight.ndim == 1:
        return PackedWeight(jax.tree.map(lambda leaf: leaf[None], weight), Layout(weight.shape, (0,)))
    layout = Layout(weight.shape[-2:], (2 + weight.axis,))
    return PackedWeight(weight if weight.axis == -1 else weight.T, layout)


def _check_lora(name: str, lora: LoRA, shape: tuple[int, ...]) -> None:
    *leading, n, k = shape
    rank = lora.a.shape[-1:]
    if (lora.a.shape, lora.b.shape) != ((*leading, k, *rank), (*leading, *rank, n)):
        raise ValueError(
            f"The adapter of {name} must have a {[*leading, k, 'rank']} and b {[*leading, 'rank', n]}, got "
            f"{list(lora.a.shape)} and {list(lora.b.shape)}."
        )


def dense_type(weight: PackedWeight) -> Any:
    """Returns the type that a model sees for this weight, with its sharding on an Explicit mesh."""
    codes, shape, layout = jax.typeof(weight.matrices.codes), weight.shape, weight.layout
    stored, spec = explicit_spec(codes), [None] * len(shape)
    leading, n, k = layout.group(range(len(shape)))
    for axes, entry in zip((*((axis,) for axis in leading), n, k), stored, strict=True):
        shards = shard_count(codes.sharding.mesh, entry)
        fitting = [axis for axis in axes if axis is not None and shape[axis] % shards == 0]
        if entry and fitting:
            spec[fitting[0]] = entry
    named = {name for entry in weight.explicit_spec or () for name in mesh_axes(entry)}
    if named and named <= set(codes.sharding.mesh.explicit_axes):
        spec[-layout.ndim :] = weight.explicit_spec  # type: ignore[assignment]
    sharding = codes.sharding.update(spec=PartitionSpec(*spec))
    return codes.update(shape=shape, dtype=weight.dtype, sharding=sharding)


def dequantize_params(packed: Any) -> Any:
    """Returns the dense tree that `packed` stands for, in its original structure, shapes and dtypes.

    It includes the adapters of `apply_lora`.
    """

    def dense(leaf: Any) -> Any:
        if not is_packed(leaf):
            return leaf
        expand = _expand if isinstance(leaf, PackedWeight) else dequantize
        abstract = isinstance(jax.tree.leaves(leaf)[0], jax.ShapeDtypeStruct)
        return jax.eval_shape(expand, leaf) if abstract else expand(leaf)

    return jax.tree.map(dense, packed, is_leaf=is_packed)


@jax.jit
def _expand(weight: PackedWeight) -> jax.Array:
    if weight.lora is None:
        matrices = dequantize(weight.matrices)
    else:
        matrices = plus(dequantize(weight.matrices, np.float32), low_rank_update, *weight.lora.scaled())
    dense = jnp.asarray(weight.layout.unfold(matrices.astype(weight.dtype)))
    return resharded(dense, dense_type(weight))
