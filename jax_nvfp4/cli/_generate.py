"""`jax-nvfp4 generate`."""

import argparse
import time
from collections.abc import Iterator

import jax

from jax_nvfp4 import explain, models
from jax_nvfp4.cli._setup import load_model, packed_params, read_sampling, remark, swap
from jax_nvfp4.models._chat import room_after, stop_tokens_of
from jax_nvfp4.models._programs import chunk_length


def run(options: argparse.Namespace) -> int:
    sampling, tokenizer = read_sampling(options), models.Tokenizer(options.model)
    prompt = _encode(tokenizer, options)
    model = load_model(options)
    room = room_after(prompt, model.config)
    remark(f"Weights: {swap(model, options)}")

    limit, stops = min(options.max_new_tokens, room), stop_tokens_of(model, tokenizer)
    steps = models.stream(model, prompt, limit, **sampling, stop_tokens=stops)
    remark(f"Compiling, and reading {len(prompt)} tokens of prompt\n")
    times, is_cut = [time.perf_counter()], False

    def tokens() -> Iterator[int]:
        nonlocal is_cut
        for token in map(int, steps):
            times.append(time.perf_counter())
            if token in stops:
                return
            yield token
        is_cut = True

    for piece in tokenizer.decode_stream(tokens(), prompt, options.stop):
        print(piece, end="", flush=True)
    print(flush=True)

    count = len(times) - 1
    rate = f", then {(count - 1) / (times[-1] - times[1]):.1f} tokens per second" if count > 1 else ""
    cut = "" if not is_cut else " (cut off by --max-new-tokens)" if limit < room else " (the context is full)"
    remark(f"\nTokens: {count}{cut}. The first after {times[1] - times[0]:.1f} s, with compilation{rate}")
    for phase, rows in (("the prompt", chunk_length(len(prompt), 1)), ("each token", 1)):
        remark(f"Kernels for {phase}: {_kernels(model, rows)}")
    return 0


def _encode(tokenizer: models.Tokenizer, options: argparse.Namespace) -> list[int]:
    if options.raw or tokenizer.chat_template is None:
        if options.system is not None:
            raise ValueError("--system needs a chat template, and none is in use")
        if not options.raw:
            remark("The model has no chat template, so it continues the prompt as it is")
        return tokenizer.encode(options.prompt)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return tokenizer.encode_chat([*system, {"role": "user", "content": options.prompt}])


def _kernels(model: models.Decoder, tokens: int) -> str:
    """Names the implementations that the NVFP4 layers get for this many tokens, each with a reason."""
    reasons = {}
    for path, param in packed_params(model):
        rows = 1 if path[0] == "lm_head" else tokens
        if param.weight.ndim == 3 and model.config.mixture is not None:
            rows *= model.config.mixture.experts_per_token
        x = jax.ShapeDtypeStruct((rows, param.layout.k), model.dtype)
        choice = explain(x, param.weight.T, quantize_x=param.x_rounding)
        reasons[choice.implementation] = choice.reason
    return "; ".join(f"{name} ({reason})" for name, reason in reasons.items()) or "XLA's dense dot"
