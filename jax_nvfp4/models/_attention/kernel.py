"""Plans and calls the kernels for one new token, which also normalize, rotate and append."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4.models._attention.plain import Preparation

_BLOCK_HEADS = 8
_MOST_SPLITS = 64
_MOST_SEQUENCES = 65535

# Fitted on an H200. Rates are in bytes a microsecond: for a block alone, by its warps, and for each SM when
# all of them read.
_RATE_ALONE, _RATE_SHARED = {8: 60e3, 4: 34e3}, 34e3
_BLOCK_US, _CLUSTER_US, _LAUNCH_US, _SPLIT_US = {8: 3.0, 4: 3.5}, 0.5, 1.8, 0.04
# A cluster lies within one group of SMs, so large ones leave some SMs idle.
_SHARE_OF_SMS = {2: 1.0, 4: 0.85, 8: 0.8}


class Tiling(NamedTuple):
    """`splits` blocks of `warps` share a KV head's keys. A cluster or a second launch merges them."""

    splits: int
    clustered: bool
    warps: int


def takes(gpu: Gpu | None, operands: Mapping[str, jax.Array]) -> bool:
    keys = operands["keys"]
    if any(x.dtype != keys.dtype for name, x in operands.items() if name not in ("positions", "cos", "sin")):
        return False
    is_16_bit = keys.dtype in (jnp.bfloat16, jnp.float16)
    if gpu is None:
        has_type = is_16_bit or keys.dtype == jnp.float32
        return extension.cpu is not None and has_type and all(x.size for x in operands.values())
    if gpu.architecture < 80 or not extension.has_handler("attention"):
        return False
    if not is_16_bit or len(keys) > _MOST_SEQUENCES:
        return False
    return keys.shape[-1] % 8 == 0 and keys.shape[-1] <= 512 and operands["cos"].shape[-1] % 16 == 0


def plan(gpu: Gpu, batch: int, capacity: int, kv_heads: int, group: int, head_dim: int) -> Tiling:
    """Returns the tiling that should be fastest when the cache is full."""

    def microseconds(tiling: Tiling) -> float:
        blocks = batch * kv_heads * -(-group // _BLOCK_HEADS) * tiling.splits
        block_bytes = 4 * head_dim * capacity / tiling.splits
        # Registers decide how many blocks an SM holds. Several hide each other's start and end.
        resident = (16 if head_dim <= 64 else 12 if head_dim <= 128 else 8) // tiling.warps
        slots = max(
            1, int(gpu.sm_count * resident * (_SHARE_OF_SMS[tiling.splits] if tiling.clustered else 1))
        )

        def wave(size: int) -> float:
            # A smooth maximum of the times that the block and the memory need.
            alone, shared = 1 / _RATE_ALONE[tiling.warps], size / gpu.sm_count / _RATE_SHARED
            return size and _BLOCK_US[tiling.warps] + block_bytes * (alone**3 + shared**3) ** (1 / 3)

        launch = (tiling.splits > 1) * (_LAUNCH_US + _SPLIT_US * tiling.splits)
        merge = _CLUSTER_US if tiling.clustered else launch
        return blocks // slots * wave(slots) + wave(blocks % slots) + merge

    ways = [(splits + 1, False) for splits in range(_MOST_SPLITS)]
    ways += [(size, True) for size in _SHARE_OF_SMS if gpu.architecture >= 90]
    return min((Tiling(*way, warps) for warps in _RATE_ALONE for way in ways), key=microseconds)


def attend_token(
    operands: Mapping[str, jax.Array],
    group: int,
    offsets: Mapping[str, int],
    preparation: Preparation,
    scale: float,
    tiling: Tiling | None,
    **attributes: int,
) -> list[jax.Array]:
    """Returns the output `[B, KV heads, group x D]` and, if there are `k` and `v`, the new keys and values.

    `q`, `k` and `v` are `[B, features]`, and the heads of the last two start at their `offsets`. With no
    `tiling`, it calls the CPU's kernel. `attributes` are further ones for the handler.
    """
    keys = operands["keys"]
    batch, _, kv_heads, head_dim = keys.shape
    results = [jax.ShapeDtypeStruct((batch, kv_heads * group * head_dim), keys.dtype)]
    if tiling is not None:
        is_merged_later = tiling.splits > 1 and not tiling.clustered
        partials = (batch * kv_heads * group, tiling.splits, head_dim + 4) if is_merged_later else (0,)
        results.append(jax.ShapeDtypeStruct(partials, jnp.float32))
        attributes |= tiling._asdict()
    caches = [jax.ShapeDtypeStruct(keys.shape, keys.dtype)] * (2 if "k" in operands else 0)
    optional = [name for name in ("k", "v", "q_gain", "k_gain") if name in operands]
    integers = {
        **{name: position for position, name in enumerate(optional)},
        **{f"{name}_offset": offset for name, offset in offsets.items()},
        **attributes,
        "group": group,
        "gated": preparation.gated,
        "normalize_v": preparation.normalize_values,
    }
    call = jax.ffi.ffi_call(
        "nvfp4_cpu_attention" if tiling is None else "nvfp4_attention",
        results + caches,
        input_output_aliases={1 + i: len(results) + i for i in range(len(caches))},
    )
    outputs = call(
        *(operands[name] for name in ("q", "keys", "values", "positions", "cos", "sin", *optional)),
        **{name: np.int32(value) for name, value in integers.items()},
        scale=np.float32(scale),
        norm_epsilon=np.float32(preparation.norm_epsilon),
        gain_offset=np.float32(preparation.gain_offset),
    )
    return [outputs[0].reshape(batch, kv_heads, -1), *outputs[len(results) :]]
