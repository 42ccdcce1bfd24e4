"""Whole decoders with random weights: tokens per second, the first token's time, and memory.

Times are the host's clock around `models.stream` with its default settings, so they hold everything that a
user waits for. The NVFP4 model comes from `models.load`. The bf16 one has the same attention and loop.
"fp8" is the NVFP4 model with `quantize_x="fp8"`. The head is dense unless a recipe says otherwise.

The forms of one model load and compile at once, each in its own process, and are then timed in turn.
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import checkpoints, families, results
from jax_nvfp4 import models
from jax_nvfp4._swap.report import tree_bytes
from jax_nvfp4.checkpoint._folder import read_json
from jax_nvfp4.models._programs import Request, State, programs_of
from jax_nvfp4.nnx import configure

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
NEW_TOKENS = 101
_MOST_REPEATS, _ENOUGH_SECONDS = 5, 0.7
PEERS = ("nvfp4", "fp8", "bf16")


@dataclasses.dataclass(frozen=True)
class Contender:
    """A model of one shape and form, and the (batch, context) pairs that it is timed at."""

    model: str
    peer: str
    config: Mapping[str, Any]
    sizes: tuple[tuple[int, int], ...]
    recipe: checkpoints.Recipe = checkpoints.blocks_in_nvfp4
    period: int | None = None  # See `checkpoints.loaded`.


CONTENDERS = [
    *(
        Contender("Llama-3.1-8B", peer, LLAMA_8B, ((1, 512), (1, 16384), (16, 512), (32, 4096)))
        for peer in ("nvfp4", "bf16")
    ),
    Contender("Llama-3.1-8B", "fp8", LLAMA_8B, ((1, 512), (1, 16384))),
    Contender("Qwen3-30B-A3B, 12 layers", "nvfp4", QWEN3_30B_A3B, ((1, 512), (16, 512))),
    Contender(
        "Qwen3.5-27B", "nvfp4", families.QWEN3_5_27B, ((1, 512), (16, 512)), families.nvidias_recipe, 4
    ),
    Contender("Gemma-4-31B", "nvfp4", families.GEMMA4_31B, ((1, 512),), period=6),
]


class Session:
    """A contender's model, with its programs compiled."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        if contender.peer == "bf16":
            self.model, self.file_bytes = checkpoints.dense(contender.config), None
        else:
            self.model, self.file_bytes = checkpoints.loaded(
                contender.config, contender.recipe, contender.period
            )
        if contender.peer == "fp8":
            configure(self.model, quantize_x="fp8")
        random, vocabulary = np.random.default_rng(0), self.model.config.vocab_size
        self.prompts = [random.integers(vocabulary, size=size) for size in contender.sizes]
        programs, weights = programs_of(self.model)
        self.weight_bytes = sum(weight.nbytes for weight in weights)
        compiling = []
        with ThreadPoolExecutor(2 * len(self.prompts)) as pool:
            for prompts in self.prompts:
                prefill = programs.prefill.lower(weights, Request.of(list(prompts), NEW_TOKENS), None)
                first = pool.submit(prefill.compile)
                cache, _ = prefill.out_info
                advance = programs.advance.lower(weights, State(cache, cache.lengths, None))
                compiling.append((first, pool.submit(advance.compile)))
        self.programs = [[program.result() for program in pair] for pair in compiling]

    def _clock(self, prompts: np.ndarray) -> tuple[float, float]:
        """The seconds until the first token, and for each later step."""
        start = time.perf_counter()
        times = [time.perf_counter() for _ in models.stream(self.model, prompts, NEW_TOKENS)]
        return times[0] - start, (times[-1] - times[0]) / (len(times) - 1)

    def _step_bytes(self, batch: int, context: int) -> int | None:
        """What a step must read: the weights and the cache. With experts, that depends on the tokens."""
        config = self.model.config
        cache = jax.eval_shape(lambda: models.Cache.empty(config, batch, context, self.model.dtype))
        looked_up = 0 if config.tied_head else tree_bytes(self.model.embed_tokens)
        return None if config.mixture else self.weight_bytes - looked_up + tree_bytes(cache)

    def rows(self) -> Iterator[dict[str, Any]]:
        for prompts, programs in zip(self.prompts, self.programs, strict=True):
            self._clock(prompts)  # It loads the kernels, and records the CUDA graph.
            runs, start = [], time.monotonic()
            while len(runs) < _MOST_REPEATS and time.monotonic() < start + _ENOUGH_SECONDS:
                runs.append(self._clock(prompts))
            first, step = map(statistics.median, zip(*runs, strict=True))
            needs = (program.memory_analysis() for program in programs)
            working = max(need.output_size_in_bytes + need.temp_size_in_bytes for need in needs)
            yield {
                "model": self.contender.model,
                "peer": self.contender.peer,
                "batch": prompts.shape[0],
                "context": prompts.shape[1],
                "tokens_per_second": round(len(prompts) / step, 1),
                "first_token_ms": round(first * 1e3, 1),
                "runs": len(runs),
                "memory_bytes": self.weight_bytes + working,
                "file_bytes": self.file_bytes,
                "step_bytes": self._step_bytes(*prompts.shape),
            }


_sessions: list[Session] = []  # That of this process.


def _prepare(contender: Contender) -> None:
    _sessions.append(Session(contender))


def _measure() -> list[dict[str, Any]]:
    return list(_sessions.pop().rows())


def _side_by_side(contenders: Sequence[Contender]) -> Iterator[dict[str, Any]]:
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in contenders]
    preparing = [process.submit(_prepare, one) for process, one in zip(processes, contenders, strict=True)]
    errors = [one.exception() for one in preparing]
    for process, contender, error in zip(processes, contenders, errors, strict=True):
        with process:
            failure = {"model": contender.model, "peer": contender.peer, "failed": repr(error)[:500]}
            yield from [failure] if error else process.submit(_measure).result()


def decoders(contenders: Sequence[Contender]) -> Iterator[dict[str, Any]]:
    """One model at a time: together they outgrow an H200's memory."""
    for _, forms in itertools.groupby(contenders, lambda one: one.model):
        yield from _side_by_side(list(forms))


def _size(text: str) -> tuple[int, int]:
    batch, context = map(int, text.split("x"))
    return batch, context


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file; its other parts stay")
    parser.add_argument("--model", default="", help="only the models whose name holds this")
    parser.add_argument("--skip", action="append", default=[], choices=PEERS, help="leave out a peer")
    parser.add_argument("--config", type=Path, help="time the model of this config.json instead")
    parser.add_argument("--sizes", type=_size, nargs="+", metavar="BATCHxCONTEXT", help="time these instead")
    args = parser.parse_args(argv)
    contenders = [one for one in CONTENDERS if args.model in one.model]
    if args.config:
        config = read_json(args.config)
        contenders = [Contender(str(args.config), peer, config, ((1, 512),)) for peer in ("nvfp4", "bf16")]
    contenders = [
        dataclasses.replace(one, sizes=args.sizes or one.sizes)
        for one in contenders
        if one.peer not in args.skip
    ]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    rows = results.record(args.out, "decoders", decoders(contenders))
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
