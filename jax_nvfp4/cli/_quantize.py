"""`jax-nvfp4 quantize`."""

import argparse
import collections
import signal
import sys

import numpy as np

from jax_nvfp4 import models
from jax_nvfp4._swap.report import format_bytes
from jax_nvfp4.models._tokenizer import read_text


def run(options: argparse.Namespace) -> int:
    calibration = None if options.calibration is None else _calibration_batches(options)
    # As an exception, a request to stop removes the partial folder on its way out.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = models.quantize_checkpoint(
            options.model,
            options.out,
            method=options.method,
            calibration=calibration,
            exclude=options.exclude,
            head=options.head,
            max_shard_bytes=options.max_shard_bytes,
            overwrite=options.overwrite,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)

    outcomes = collections.defaultdict(list)
    for layer in report.layers:
        outcomes[layer.method or "Left dense", layer.note].append(layer.path)
    for (outcome, note), paths in outcomes.items():
        listed = ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
        label = outcome if outcome == "Left dense" else f"Quantized by {outcome}"
        print(f"{label} ({note}): {listed}" if note else f"{label}: {len(paths)} layers")
    if report.note:
        print(report.note)
    written = sum(file.stat().st_size for file in options.out.expanduser().glob("*.safetensors"))
    print(f"Wrote {options.out}, with {format_bytes(written)} of weights")
    return 0


def _calibration_batches(options: argparse.Namespace) -> list[np.ndarray]:
    """Windows of token ids `[1, length]`, spread evenly over the text."""
    text = read_text(options.calibration)
    if not text.strip():
        raise ValueError(f"{options.calibration} holds no text")
    tokens = np.array(models.Tokenizer(options.model).encode(text), np.int32)
    length = min(options.window, len(tokens))
    count = min(options.max_windows, round(len(tokens) / length))
    print(
        f"Calibrating on {count} x {length} of the {len(tokens)} tokens of {options.calibration}",
        file=sys.stderr,
    )
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    return [tokens[None, start : start + length] for start in starts]
