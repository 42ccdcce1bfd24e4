"""The specification of a fused product: what comes before it, and what follows each weight's epilogue.

    x -> norm -> gather -> times each weight, and its epilogue -> gated -> combine -> residual -> one rounding

Each step is a *form*. A call's arrays are a dict of operands, under the names that the custom calls use, and
the rest of it is a `Fusion`. `around` does some forms in plain JAX, around a product that does the others.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_nvfp4._format.epilogue import EPILOGUE_AXES, apply_epilogue, epilogue_in

Operands = dict[str, Any]  # Each is an array or an NVFP4Array.

# The kernels number these from 1, in this order.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}

# What ends the names of each weight's own operands: `w`, and those of its epilogue.
SUFFIXES = ("", "_1", "_2")

# "weights" is several weights with a result each. The gate and up of "gated" are one weight or two.
# "norm_offset" is a norm whose gain has an offset, and "epilogue" is that of each weight.
BEFORE = frozenset({"norm", "norm_offset", "gather"})
AFTER = frozenset({"epilogue", "gated", "combine", "residual"})
_FORM_OF = {
    "norm_gain": "norm",
    "gather": "gather",
    "combine_positions": "combine",
    "combine_weights": "combine",
    "residual": "residual",
} | {name + suffix: "epilogue" for name in EPILOGUE_AXES for suffix in SUFFIXES}

_F32 = np.dtype(np.float32)


def check_offset(gain: Any, offset: float) -> None:
    if gain is None and offset:
        raise ValueError("The norm's offset is added to its gain, and it has none.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RMSNorm:
    """`x / sqrt(mean(x**2) + epsilon) * (offset + gain)` over the last axis, in float32.

    Attributes:
        gain: `[K]`, or None for a norm without one.
        epsilon: A Python number.
        offset: A Python number, and 0 without a gain. It is 1 where gains are stored less 1, as in Gemma.
    """

    gain: Any = None
    epsilon: float = dataclasses.field(default=1e-6, metadata={"static": True})
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalizes `x` in plain JAX, and rounds it to its own dtype."""
        check_offset(self.gain, self.offset)
        gain = {} if self.gain is None else {"norm_gain": self.gain}
        return before(Fusion(self.epsilon, self.offset), gain | {"x": x})


@dataclasses.dataclass(frozen=True)
class Fusion:
    """What is static in a call's forms."""

    norm_epsilon: float | None = None
    norm_offset: float = 0.0
    activation: str | None = None

    def forms(self, operands: Mapping[str, Any]) -> frozenset[str]:
        """Those of a call, but for "epilogue", which every backend applies."""
        static = {
            "norm": self.norm_epsilon is not None,
            "norm_offset": self.norm_offset != 0,
            "gated": self.activation is not None,
            "weights": self.activation is None and "w_1" in operands,
        }
        given = {_FORM_OF[name] for name in operands if name in _FORM_OF} - {"epilogue"}
        return frozenset(form for form, present in static.items() if present) | given

    def only(self, forms: AbstractSet[str]) -> "Fusion":
        return Fusion(
            self.norm_epsilon if "norm" in forms else None,
            self.norm_offset if "norm_offset" in forms else 0.0,
            self.activation if "gated" in forms else None,
        )


def fusable(forms: frozenset[str], offered: AbstractSet[str]) -> frozenset[str]:
    """Those of a call's `forms` that a kernel can keep: it offers them, and every form that they follow."""
    follows = {"norm_offset": {"norm"}, "combine": {"gated"}, "residual": {"gated", "combine"}}
    return frozenset(form for form in forms & offered if not follows.get(form, set()) & (forms - offered))


def operands_of(forms: AbstractSet[str], operands: Mapping[str, Any]) -> Operands:
    """The operands that belong to these forms."""
    return {name: operand for name, operand in operands.items() if _FORM_OF.get(name) in forms}


def each_weight(operands: Mapping[str, Any]) -> list[Operands]:
    """For each weight, the operands of a call with that one alone."""
    names = ("w", *EPILOGUE_AXES)
    own = {name + suffix for name in names for suffix in SUFFIXES}
    shared = {name: operand for name, operand in operands.items() if name not in own}
    return [
        shared | {name: operands[name + suffix] for name in names if name + suffix in operands}
        for suffix in SUFFIXES
        if "w" + suffix in operands
    ]


def around(
    product: Callable[[Fusion, Operands, np.dtype], Sequence[jax.Array]],
    kept: AbstractSet[str],
    fusion: Fusion,
    operands: Operands,
    dtype: np.dtype,
    mesh_axes: tuple[Any, ...] = (),
) -> list[jax.Array]:
    """A call's results, where `product(fusion, operands, dtype)` computes only the `kept` forms.

    `mesh_axes` are those that split K.
    """
    epilogues = [] if "epilogue" in kept else [epilogue_in(one) for one in each_weight(operands)]
    plain = (fusion.forms(operands) | ({"epilogue"} if any(epilogues) else set())) - kept
    outer, outer_fusion = operands_of(plain, operands), fusion.only(plain)
    inner = {name: operand for name, operand in operands.items() if name not in outer}
    inner["x"] = before(outer_fusion, outer | {"x": operands["x"]}, mesh_axes)
    if "norm" in kept and "norm_offset" in plain:
        inner["norm_gain"] = operands["norm_gain"].astype(_F32) + fusion.norm_offset

    calls = [inner] if kept & {"weights", "gated"} else each_weight(inner)
    ys = [y for call in calls for y in product(fusion.only(kept), call, _F32 if plain & AFTER else dtype)]
    if any(epilogues):
        ys = [apply_epilogue(epilogue, y, _F32) for epilogue, y in zip(epilogues, ys, strict=True)]
    return after(outer_fusion, outer, ys, dtype)


def before(fusion: Fusion, operands: Operands, mesh_axes: tuple[Any, ...] = ()) -> jax.Array:
    """The rows that meet the weights, in the dtype of `x`."""
    x = operands["x"]
    if fusion.norm_epsilon is not None:
        wide = x.astype(_F32)
        mean = jnp.square(wide).sum(-1, keepdims=True) / jax.core.max_dim(x.shape[-1], 1)
        wide *= lax.rsqrt((lax.pmean(mean, mesh_axes) if mesh_axes else mean) + fusion.norm_epsilon)
        if "norm_gain" in operands:
            gain = _whole(operands["norm_gain"]).astype(_F32)
            wide *= lax.broadcast_to_rank(gain + fusion.norm_offset if fusion.norm_offset else gain, x.ndim)
        x = wide.astype(x.dtype)
    # Through float32, so that the gradient sums a repeated row's terms in that, which is also faster.
    return _rows_at(x.astype(_F32), operands["gather"]).astype(x.dtype) if "gather" in operands else x


def after(fusion: Fusion, operands: Operands, ys: Sequence[jax.Array], dtype: np.dtype) -> list[jax.Array]:
    """The results, from each weight's product. It computes in float32 and rounds once."""
    if fusion.activation is None and not operands_of({"combine", "residual"}, operands):
        return [y.astype(dtype) for y in ys]
    y = ys[0].astype(_F32)
    if fusion.activation is not None:
        gate, up = (y, ys[1].astype(_F32)) if len(ys) == 2 else _halves(y)
        y = ACTIVATIONS[fusion.activation](gate) * _sharded_like(up, gate)
    if "combine_positions" in operands:
        rows = _rows_at(y, operands["combine_positions"])
        y = (rows * _whole(operands["combine_weights"])[..., None]).sum(1)
    if "residual" in operands:
        y += _sharded_like(operands["residual"].astype(_F32), y)
    return [y.astype(dtype)]


def _halves(y: jax.Array) -> Sequence[jax.Array]:
    spec = jax.typeof(y).sharding.spec
    return jnp.split(y if spec[-1] is None else _resharded(y, *spec[:-1], None), 2, -1)


def _rows_at(a: jax.Array, indices: jax.Array) -> jax.Array:
    """`a[indices]` for a matrix, with the indices clamped."""
    sharding = jax.typeof(a).sharding
    spec = PartitionSpec(*[None] * indices.ndim, sharding.spec[-1])
    layout = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return a.at[_whole(indices)].get(mode="clip", wrap_negative_indices=False, out_sharding=layout)


# On Explicit mesh axes, JAX leaves it to the caller to make operands agree.
def _resharded(a: jax.Array, *spec: Any) -> jax.Array:
    sharding = jax.typeof(a).sharding
    if not sharding.mesh.explicit_axes:
        return a
    return jax.sharding.reshard(a, sharding.update(spec=PartitionSpec(*spec)))


def _whole(a: jax.Array) -> jax.Array:
    return _resharded(a)


def _sharded_like(a: jax.Array, other: jax.Array) -> jax.Array:
    spec = jax.typeof(other).sharding.spec
    return _resharded(a, *spec) if any(entry is not None for entry in spec) else a
