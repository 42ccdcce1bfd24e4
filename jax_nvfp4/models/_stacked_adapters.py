"""How PEFT stores adapters on experts that transformers 5 holds as two stacked parameters.

PEFT wraps the `experts` module once for each parameter that `target_parameters` selects, `gate_up_proj`
first. So the last one's factors are named after the module, and those before it after its `base_layer`. For
E experts, `lora_A` is `[E * rank, K]` and `lora_B` is `[N, rank * E]`.
"""

from collections.abc import Collection, Sequence

import numpy as np

from jax_nvfp4._swap.lora.factors import LoRA
from jax_nvfp4.checkpoint._experts import DOWN, GATE_UP

# The layers that a checkpoint has for each expert of a stacked parameter, in the order of its outputs.
LAYERS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


def wrapper_names(module: str, parameters: Collection[str]) -> dict[str, str]:
    """Returns what precedes `.lora_A` in the tensors' names, for each of a module's adapted parameters."""
    outer_first = [parameter for parameter in (DOWN, GATE_UP) if parameter in parameters]
    return {parameter: module + ".base_layer" * depth for depth, parameter in enumerate(outer_first)}


def unstacked(a: np.ndarray, b: np.ndarray, experts: int, swapped: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns `a [E, rank, K]` and `b [E, N, rank]`. Before 0.19.1, PEFT `swapped` the roles of N and K."""
    a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
    return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if swapped else (a, b)


def stacked(adapters: Sequence[LoRA]) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns `lora_A`, `lora_B` and the scale for the sum of one parameter's adapters.

    Their ranks add up, unless they share their first factor.
    """
    first = adapters[0]
    scale = first.scale if all(one.scale == first.scale for one in adapters) else 1.0
    bs = [np.asarray(one.b if one.scale == scale else np.float32(one.b) * one.scale) for one in adapters]
    if all(np.array_equal(one.a, first.a) for one in adapters):
        a, b = np.asarray(first.a), np.sum(bs, 0, bs[0].dtype)
    else:
        a, b = np.concatenate([one.a for one in adapters], 2), np.concatenate(bs, 1)
    return a.swapaxes(1, 2).reshape(-1, a.shape[1]), b.transpose(2, 1, 0).reshape(b.shape[2], -1), scale
