"""What all the blocks of one forward pass share."""

import dataclasses
from typing import Any

import jax

from jax_nvfp4.models._rope import Rope, Rotation


@dataclasses.dataclass
class Step:
    """Says where the `T` tokens of a forward pass lie. A token's slot counts its sequence's left padding.

    Attributes:
        start: int32 `[]`. The first token's slot.
        end: int32 `[]`. The slots from here on fill up a chunk, and must leave no trace in a cache.
        slots: int32 `[T]`. Every token's slot.
        padding: int32 `[B]`. How many of each sequence's first slots hold no token.
        lengths: int32 `[B]`. How many tokens each whole sequence has, those of later chunks included.
        shared: What a family's blocks hand to later blocks, under keys of its choice.
    """

    start: jax.Array
    end: jax.Array
    slots: jax.Array
    padding: jax.Array
    lengths: jax.Array
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def rotation(self, rope: Rope, head_dim: int) -> Rotation:
        """Returns the tokens' rotation, which is computed once for all the blocks that use it."""
        if (rope, head_dim) not in self.shared:
            positions = self.slots[None] - self.padding[:, None]
            self.shared[rope, head_dim] = rope.at(positions, head_dim, self.lengths)
        return self.shared[rope, head_dim]
