"""`jax-nvfp4 perplexity`."""

import argparse
import math
from pathlib import Path

import jax

from jax_nvfp4 import models
from jax_nvfp4.cli._arguments import DEFAULT_WINDOW
from jax_nvfp4.cli._setup import quantize_x
from jax_nvfp4.models._perplexity import windows_of
from jax_nvfp4.models._tokenizer import read_pieces

_PIECE_CHARACTERS = 2**16
# Cutting a text can change its last tokens, so this many more are read than are used.
_SPARE_TOKENS = 256


def run(options: argparse.Namespace) -> int:
    window = options.window or DEFAULT_WINDOW
    needed = window * options.max_windows if options.max_windows else math.inf
    tokenizer = models.Tokenizer(options.model)
    tokens = _read_tokens(options.text, tokenizer, needed)
    if len(tokens) < 2:
        raise ValueError(f"{options.text} holds {len(tokens)} tokens, and a prediction needs 2")
    dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else None)
    model = models.load(options.model, adapter=options.adapter, dtype=dtype)
    quantize_x(model, options)
    reference = None if options.reference is None else models.load(options.reference, dtype=dtype)
    context = min(decoder.config.context_length for decoder in (model, reference) if decoder is not None)
    if options.window is not None and options.window > context:
        raise ValueError(f"--window {options.window} exceeds the model's context of {context} tokens")
    windows = windows_of(tokens, min(window, context), options.max_windows, tokenizer.start_tokens)

    result = models.evaluate(model, windows, reference)
    print(f"Tokens: {len(windows)} x {windows.shape[1]}, in {model.dtype}")
    print(f"Perplexity: {result.perplexity:.3f}")
    if reference is not None:
        print(f"Reference perplexity: {result.reference_perplexity:.3f}")
        print(f"KL divergence: {result.kl_divergence:.4f}")
    return 0


def _read_tokens(file: Path, tokenizer: models.Tokenizer, needed: float) -> list[int]:
    """Encodes the file, or as much of its start as holds the `needed` tokens."""
    pieces, length, next_try = [], 0, needed
    for piece in read_pieces(file, _PIECE_CHARACTERS):
        pieces.append(piece)
        length += len(piece)
        if length >= next_try:
            tokens, next_try = tokenizer.encode("".join(pieces)), 2 * length
            if len(tokens) >= needed + _SPARE_TOKENS:
                return tokens
    return tokenizer.encode("".join(pieces))
