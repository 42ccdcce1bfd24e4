"""`jax-nvfp4 perplexity`."""

import argparse

import jax

from jax_nvfp4 import models
from jax_nvfp4.models._perplexity import windows_of
from jax_nvfp4.models._tokenizer import read_text


def run(options: argparse.Namespace) -> int:
    tokens = models.Tokenizer(options.model).encode(read_text(options.text))
    if len(tokens) < 2:
        raise ValueError(f"{options.text} holds {len(tokens)} tokens, and a prediction needs 2")
    dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else None)
    model = models.load(options.model, dtype=dtype)
    reference = None if options.reference is None else models.load(options.reference, dtype=dtype)
    windows = windows_of(tokens, min(options.window, model.config.context_length), options.max_windows)

    result = models.evaluate(model, windows, reference)
    print(f"Tokens: {len(windows)} x {windows.shape[1]} of {len(tokens)}, in {model.dtype}")
    print(f"Perplexity: {result.perplexity:.3f}")
    if reference is not None:
        print(f"Reference perplexity: {result.reference_perplexity:.3f}")
        print(f"KL divergence: {result.kl_divergence:.4f}")
    return 0
