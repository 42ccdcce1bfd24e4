"""A whole decoder shaped like Llama-3.1-8B, in bf16 and in NVFP4: tokens per second, prefill and memory.

Both are `jax_nvfp4.models.Decoder` with the same random weights, the same fusions and a dense head. The rate
is the host's clock around `models.stream`, so it holds everything that a user waits for. The step is also
timed alone, and for bf16 a second time with cuBLAS in place of XLA's own choice of GEMM; the speed-up
is over the better of the two.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import results, timing
from jax_nvfp4 import models
from jax_nvfp4.checkpoint._folder import read_json
from jax_nvfp4.models._programs import Request, programs_of, steps_per_call
from jax_nvfp4.models._sampling import Sampling
from jax_nvfp4.nnx import quantize_model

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
REPEATS = 3


@functools.partial(jax.jit, static_argnums=1)
def _random_weight(seed: int, shape: tuple[int, ...]) -> jax.Array:
    if len(shape) == 1:
        return jnp.ones(shape, jnp.bfloat16)
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) * shape[0] ** -0.5


def _random_decoder(config: models.Config) -> models.Decoder:
    graph, state = nnx.split(nnx.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0))))
    leaves, structure = jax.tree.flatten(state)
    weights = [_random_weight(seed, leaf.shape) for seed, leaf in enumerate(leaves)]
    return nnx.merge(graph, jax.tree.unflatten(structure, weights))


@dataclasses.dataclass
class _Contender:
    """A model, and its programs as they compile in the background."""

    model: models.Decoder
    prompt: np.ndarray
    new_tokens: int
    pool: ThreadPoolExecutor
    also_cublas: bool = False

    def __post_init__(self) -> None:
        programs, self.weights = programs_of(self.model)
        request = Request.of([self.prompt], self.new_tokens, Sampling(), self.model.config)
        self.inputs = self.weights, jax.device_put(request), None
        prefill = programs.prefill.lower(*self.inputs)
        self.prefill = self.pool.submit(prefill.compile)
        step = programs.advance.lower(self.weights, prefill.out_info[0], True)
        self.steps = {"default": self.pool.submit(step.compile)}
        if self.also_cublas:
            self.steps["cublas"] = self.pool.submit(step.compile, timing.CUBLAS)

    def tokens_per_second(self) -> float:
        steps = models.stream(self.model, self.prompt, self.new_tokens, stop_tokens=())
        times = [time.perf_counter() for _ in steps]
        first = steps_per_call()  # Tokens arrive in groups, so the clock starts at the end of one.
        return (len(times) - 1 - first) / (times[-1] - times[first])

    def step_us(self, step: Any) -> float:
        state, _ = self.prefill.result()(*self.inputs)

        def run() -> jax.Array:
            nonlocal state
            state, tokens = step(self.weights, state)
            return tokens

        return round(timing.host_time(run, repeats=3, runs=6).us / steps_per_call(), 1)

    def measure(self) -> dict[str, Any]:
        prefill, weights = self.prefill.result(), sum(weight.nbytes for weight in self.weights)
        needs = (program.result().memory_analysis() for program in (self.prefill, self.steps["default"]))
        working = max(need.output_size_in_bytes + need.temp_size_in_bytes for need in needs)
        rates = [self.tokens_per_second() for _ in range(REPEATS + 1)][1:]
        return {
            "tokens_per_second": round(statistics.median(rates), 1),
            "step_us": {name: self.step_us(step.result()) for name, step in self.steps.items()},
            "prefill_ms": round(timing.device_time(lambda: prefill(*self.inputs)).us / 1e3, 2),
            "weight_bytes": weights,
            "memory_bytes": weights + working,
        }


def decoder(config: models.Config, context: int, new_tokens: int) -> Iterator[dict[str, Any]]:
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=context)
    with ThreadPoolExecutor(5) as pool:
        dense = _random_decoder(config)
        contenders = {"bf16": _Contender(dense, prompt, new_tokens, pool, jax.default_backend() == "gpu")}
        swapped = nnx.clone(dense)
        quantize_model(swapped, include="layers")
        contenders["nvfp4"] = _Contender(swapped, prompt, new_tokens, pool)

    rows = {}
    for name, contender in contenders.items():
        rows[name] = contender.measure()
        yield {"peer": name, "context": context, "new_tokens": new_tokens, **rows[name]}
    ours, theirs = rows["nvfp4"], rows["bf16"]
    steps = theirs["step_us"]
    best_rate = theirs["tokens_per_second"] * steps["default"] / min(steps.values())
    yield {
        "peer": "nvfp4 over bf16",
        "speed": round(ours["tokens_per_second"] / best_rate, 3),
        "prefill_speed": round(theirs["prefill_ms"] / ours["prefill_ms"], 3),
        "memory": round(ours["memory_bytes"] / theirs["memory_bytes"], 3),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file; its other parts stay")
    parser.add_argument("--context", type=int, default=512, help="tokens of prompt")
    parser.add_argument("--new-tokens", type=int, default=125, help="at least 10")
    parser.add_argument("--config", type=Path, help="another model's config.json")
    args = parser.parse_args(argv)
    config = models.Config.from_dict(read_json(args.config) if args.config else LLAMA_8B)
    results.record(args.out, "decoder", decoder(config, args.context, args.new_tokens))


if __name__ == "__main__":
    main()
