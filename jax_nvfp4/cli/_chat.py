"""`jax-nvfp4 chat`."""

import argparse
import sys

from jax_nvfp4 import models
from jax_nvfp4.cli._setup import load_model, read_sampling, remark, swap


def run(options: argparse.Namespace) -> int:
    sampling, tokenizer = read_sampling(options), models.Tokenizer(options.model)
    if tokenizer.chat_template is None:
        raise ValueError(f"{options.model} has no chat template; use `generate` to continue a text")
    model = load_model(options)
    remark(f"Weights: {swap(model, options)}")
    remark("Write one message a line. Ctrl-D ends the chat.")

    chat = models.Chat(model, tokenizer, options.system)
    while True:
        if sys.stdin.isatty():
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return 0
        if message := line.lstrip("\N{BYTE ORDER MARK}").strip():
            for piece in chat.send(message, options.max_new_tokens, stop=options.stop, **sampling):
                print(piece, end="", flush=True)
            print(flush=True)
