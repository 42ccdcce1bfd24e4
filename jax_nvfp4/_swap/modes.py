"""JAX's strict modes, around the work that prepares a model."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Allows broadcasts, promotions and transfers, whatever the user has set. It also works as a decorator.

    Users forbid these to check their own programs. Packing a model is steered from the host, so it has to
    move values both ways. The layers that it leaves behind obey every mode.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


@jax.jit(static_argnums=0, inline=True)
def zero(dtype: DTypeLike) -> jax.Array:
    """Makes a scalar that stands for a packed weight in Flax's `promote_dtype`, with no transfer."""
    return jnp.zeros((), dtype)
