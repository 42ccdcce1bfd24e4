"""What all the blocks of one forward pass share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4.models._rope import Rope, Rotation


@dataclasses.dataclass
class Step:
    """Says where a forward pass's `size` entries lie in each sequence: first tokens, then padding.

    Attributes:
        start: int32 `[B]`. The first entry's position.
        counts: int32 `[B]`. How many entries are tokens. The others must leave no trace in a cache.
        lengths: int32 `[B]`. How many tokens each whole sequence has, those of later chunks included.
        is_cached: Whether the blocks are given caches to continue.
        shared: What a family's blocks hand to later blocks, under keys of its choice.
    """

    size: int
    start: jax.Array
    counts: jax.Array
    lengths: jax.Array
    is_cached: bool
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_token(self) -> jax.Array:
        """Bool `[B, T]`."""
        return jnp.arange(self.size, dtype=jnp.int32)[None] < self.counts[:, None]

    def rotation(self, rope: Rope, head_dim: int) -> Rotation:
        """Returns the tokens' rotation, which is computed once for all the blocks that use it."""
        if (rope, head_dim) not in self.shared:
            positions = self.start[:, None] + jnp.arange(self.size, dtype=jnp.int32)[None]
            self.shared[rope, head_dim] = rope.at(positions, head_dim, self.lengths)
        return self.shared[rope, head_dim]
