"""`ragged_dot` on the experts of Qwen3-30B-A3B."""

from collections.abc import Iterator

import numpy as np

from benchmarks import peers, timing

EXPERTS, TOP = 128, 8
LAYERS = {"gate/up": (1536, 2048), "down": (2048, 768)}
TOKENS = (1, 8, 64, 1024)


def group_sizes(tokens: int, routing: str) -> tuple[int, ...]:
    """Each token picks distinct experts. Under "skewed", the r-th most popular has weight 1/r."""
    random = np.random.default_rng(tokens)
    weights = 1 / (1 + random.permutation(EXPERTS)) if routing == "skewed" else np.ones(EXPERTS)
    picks = [random.choice(EXPERTS, TOP, replace=False, p=weights / weights.sum()) for _ in range(tokens)]
    return tuple(np.bincount(np.concatenate(picks), minlength=EXPERTS).tolist())


def moe() -> Iterator[timing.Case]:
    """128 experts, top 8. The floor reads only the experts that are hit, and bf16 has equal groups."""
    for tokens in TOKENS:
        for layer, (n, k) in LAYERS.items():
            for routing in ("uniform", "skewed"):
                names = ["nvfp4", "humming", "floor"]
                if routing == "uniform" and tokens == TOKENS[-1]:
                    names.append("bf16")
                if routing == "uniform" and layer == "gate/up":
                    names.append("ragged_dot")
                product = peers.Workload(tokens * TOP, n, k, group_sizes=group_sizes(tokens, routing))
                yield from peers.cases(product, names, layer=layer, routing=routing, tokens=tokens)
