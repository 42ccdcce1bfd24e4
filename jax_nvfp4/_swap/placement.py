"""Carries a dense weight's sharding, and the names that Flax keeps for it, over to the packed leaves."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._format.array import BLOCK_SIZE
from jax_nvfp4._format.partition_spec import mesh_axes, padded_spec, shard_count
from jax_nvfp4._swap.layout import Layout

# Which of a folded weight's last two axes each stored array has after the leading ones. "-" is any other.
_TRAILING_AXES = {
    "codes": "nk",
    "block_scales": "nk",
    "scale_bits": "n",
    "input_scale_bits": "-",
    "pre_quant_scale_bits": "k",
}


def is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct)


def leaf_names(leaf: str, folded: Sequence[Any]) -> tuple[Any, ...]:
    """A stored array's axis names, given those of `[..., N, K]`."""
    last = {"n": folded[-2], "k": folded[-1], "-": None}
    return (*folded[:-2], *(last[axis] for axis in _TRAILING_AXES[leaf]))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a weight's leaves go.

    Attributes:
        sharding: That of the folded weight, or `None` to leave arrays where JAX puts them.
        whole_k: Whether the weight was split inside a block, so that K is now whole on every device.
    """

    sharding: jax.sharding.Sharding | None
    whole_k: bool = False

    @classmethod
    def of(cls, dense: Any, layout: Layout) -> "Placement":
        sharding = getattr(
            jax.typeof(dense) if isinstance(dense, jax.core.Tracer) else dense, "sharding", None
        )
        if not isinstance(sharding, NamedSharding):
            return cls(sharding if is_concrete(dense) and getattr(dense, "committed", False) else None)
        mesh = sharding.mesh
        if mesh.empty or (isinstance(dense, jax.core.Tracer) and not mesh.explicit_axes):
            return cls(None)
        leading, *merged = layout.group(padded_spec(tuple(sharding.spec), len(dense.shape)))
        n, k = (tuple(axis for entry in entries for axis in mesh_axes(entry)) for entries in merged)
        shards = shard_count(mesh, k)
        whole_k = shards > 1 and layout.k % (BLOCK_SIZE * shards) != 0
        entries = (*leading, n or None, None if whole_k else k or None)
        # A part of a split axis may have fewer elements than the axis had shards.
        spec = (
            None if size % shard_count(mesh, entry) else entry
            for size, entry in zip(layout.folded_shape(dense.shape), entries, strict=True)
        )
        return cls(sharding.update(spec=PartitionSpec(*spec)), whole_k)

    def of_leaf(self, leaf: str) -> jax.sharding.Sharding | None:
        if not isinstance(self.sharding, NamedSharding):
            return self.sharding
        return self.sharding.update(spec=PartitionSpec(*leaf_names(leaf, tuple(self.sharding.spec))))

    def put(self, leaf: str, array: Any) -> Any:
        """Moves a stored array, which may be traced or abstract, to its place."""
        sharding = self.of_leaf(leaf)
        if sharding is None:
            return array
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
            if sharding.mesh.explicit_axes:
                return jax.sharding.reshard(array, sharding)
            return jax.jit(jax.lax.with_sharding_constraint, static_argnums=1)(array, sharding)
        return jax.device_put(array, sharding)

    def fold_names(
        self, names: Sequence[Any], layout: Layout, ndim: int, rules: Mapping[Any, Any]
    ) -> tuple[Any, ...]:
        """Flax's axis names for the folded weight. `rules` maps logical names to mesh axes."""
        # Stacking without naming the new axis leaves the names of one layer, and so do we.
        leading, *merged = layout.group(names if len(names) == layout.ndim else padded_spec(names, ndim))
        # Merged axes have room for one name: the first that shards anything.
        named = ([name for name in group if name is not None] for group in merged)
        n, k = (min(group, key=lambda name: rules.get(name, name) is None, default=None) for group in named)
        return (*leading, n, None if self.whole_k else k)
