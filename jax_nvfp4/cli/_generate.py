"""`jax-nvfp4 generate`."""

import argparse
import sys
import time
from collections.abc import Iterator

import jax
from flax import nnx

from jax_nvfp4 import explain, models
from jax_nvfp4._progress import progress_callback
from jax_nvfp4._swap.report import format_bytes, tree_bytes
from jax_nvfp4.models._generate import Sampling, check_integer, chunk_prompts
from jax_nvfp4.nnx import PackedParam, quantize_model


def run(options: argparse.Namespace) -> int:
    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    if sampling.temperature == 0 and sampling != Sampling():
        raise ValueError("--top-k and --top-p need a --temperature above 0")
    check_integer("--seed", options.seed, -(2**63))
    tokenizer = models.Tokenizer(options.model)
    prompt = _encode(tokenizer, options)
    _remark(f"Loading {options.model} on {jax.devices()[0].device_kind}")
    model = models.load(options.model, dtype=options.dtype)
    room = model.config.context_length - len(prompt)
    if room < 1:
        raise ValueError(
            f"The prompt has {len(prompt)} tokens; the model's context is {model.config.context_length}."
        )
    _remark(f"Weights: {_swap(model, options)}")

    limit = min(options.max_new_tokens, room)
    stops = {token for token in (*model.config.stop_tokens, tokenizer.end_token) if token is not None}
    steps = models.stream(model, prompt, limit, **vars(sampling), seed=options.seed, stop_tokens=stops)
    _remark(f"Compiling, and reading {len(prompt)} tokens of prompt\n")
    times, ended = [time.perf_counter()], False

    def tokens() -> Iterator[int]:
        nonlocal ended
        for token in map(int, steps):
            times.append(time.perf_counter())
            ended = token in stops
            if not ended:
                yield token

    for piece in tokenizer.decode_stream(tokens(), context=prompt):
        print(piece, end="", flush=True)
    print(flush=True)

    count = len(times) - 1
    rate = f", then {(count - 1) / (times[-1] - times[1]):.1f} tokens per second" if count > 1 else ""
    cut = "" if ended else " (cut off by --max-new-tokens)" if limit < room else " (the context is full)"
    _remark(f"\nTokens: {count}{cut}. The first after {times[1] - times[0]:.1f} s, with compilation{rate}")
    prompt_rows = chunk_prompts(prompt, limit, model.config)[0].shape[-1]
    for phase, rows in (("the prompt", prompt_rows), ("each token", 1)):
        _remark(f"Kernels for {phase}: {_kernels(model, rows)}")
    return 0


def _remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _encode(tokenizer: models.Tokenizer, options: argparse.Namespace) -> list[int]:
    if options.raw or tokenizer.chat_template is None:
        if options.system is not None:
            raise ValueError("--system needs a chat template, and none is in use")
        if not options.raw:
            _remark("The model has no chat template, so it continues the prompt as it is")
        return tokenizer.encode(options.prompt)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": options.prompt}])


def _packed_kernels(model: models.Decoder) -> list[tuple[tuple[object, ...], PackedParam]]:
    return [(path, module) for path, module in nnx.iter_modules(model) if isinstance(module, PackedParam)]


def _swap(model: models.Decoder, options: argparse.Namespace) -> str:
    """Swaps a dense model, and says what the weights take."""
    before = tree_bytes(nnx.state(model))
    if packed := [kernel for _, kernel in _packed_kernels(model)]:
        dense = before + sum(
            kernel.weight.size * model.dtype.itemsize - tree_bytes(kernel) for kernel in packed
        )
        return f"{format_bytes(dense)} in {model.dtype} -> {format_bytes(before)} as stored, in NVFP4"
    if options.no_swap:
        return f"{format_bytes(before)} in {model.dtype}"
    with progress_callback("Quantizing") as advance:
        report = quantize_model(model, include="layers", method=options.method, progress=advance)
    return (
        f"{format_bytes(before)} in {model.dtype} -> {format_bytes(tree_bytes(nnx.state(model)))} "
        f"({len(report.swapped)} layers in NVFP4; the embedding and the head stay dense)"
    )


def _kernels(model: models.Decoder, tokens: int) -> str:
    """Names the implementations that the NVFP4 layers get for this many tokens, each with a reason."""
    reasons = {}
    for path, kernel in _packed_kernels(model):
        rows = 1 if path[0] == "lm_head" else tokens
        if kernel.weight.ndim == 3 and model.config.mixture is not None:
            rows *= model.config.mixture.experts_per_token
        choice = explain(jax.ShapeDtypeStruct((rows, kernel.layout.k), model.dtype), kernel.weight.T)
        reasons[choice.implementation] = choice.reason
    return "; ".join(f"{name} ({reason})" for name, reason in reasons.items()) or "XLA's dense dot"
