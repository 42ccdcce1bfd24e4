"""`jax-nvfp4 quantize`."""

import argparse
import collections
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jax_nvfp4 import models
from jax_nvfp4._swap.report import format_bytes
from jax_nvfp4.checkpoint._folder import CONFIG
from jax_nvfp4.checkpoint._read import Checkpoint
from jax_nvfp4.cli._arguments import DEFAULT_WINDOW
from jax_nvfp4.models._tokenizer import read_pieces

# Ample for any text, so that a passage fills a window. Tokenizing takes far more memory than the text.
_CHARACTERS_PER_TOKEN = 32


def run(options: argparse.Namespace) -> int:
    calibration = None if options.calibration is None else _calibration_batches(options)
    # As an exception, a request to stop removes the partial folder on its way out.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = models.quantize_checkpoint(
            options.model,
            options.out,
            adapter=options.adapter,
            format=options.format,
            method=options.method,
            calibration=calibration,
            quantize_x=options.quantize_x,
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
    written = Checkpoint(options.out).nbytes
    print(f"Wrote {options.out}, with {format_bytes(written)} of weights")
    return 0


def _calibration_batches(options: argparse.Namespace) -> Iterator[np.ndarray]:
    """Returns windows of token ids `[1, length]`, spread evenly over the text."""
    checkpoint = Checkpoint(options.model)
    context = models.Config.from_dict(checkpoint.config, checkpoint.folder / CONFIG).context_length
    window = options.window or min(DEFAULT_WINDOW, context)
    if window > context:
        raise ValueError(f"--window {window} exceeds the model's context of {context} tokens")
    tokenizer = models.Tokenizer(checkpoint.location)
    passages = _passages(options.calibration, options.max_windows, window * _CHARACTERS_PER_TOKEN)
    if not any(passage.strip() for passage in passages):
        raise ValueError(f"{options.calibration} holds no text")

    encoded = [np.array(tokenizer.encode(passage), np.int32) for passage in passages]
    length = min(window, max(map(len, encoded)))
    if len(encoded) == 1:
        [tokens] = encoded
        count = min(options.max_windows, round(len(tokens) / length))
        start, text = np.split(tokens, [len(tokenizer.start_tokens)])
        offsets = np.linspace(0, len(tokens) - length, count).astype(int)
        encoded = [np.concatenate([start, text[offset : offset + length]]) for offset in offsets]
    windows = [tokens[None, :length] for tokens in encoded if len(tokens) >= length]

    def announced() -> Iterator[np.ndarray]:  # Once the destination has passed its checks.
        print(f"Calibrating on {len(windows)} x {length} tokens of {options.calibration}", file=sys.stderr)
        yield from windows

    return announced()


def _passages(file: Path, count: int, size: int) -> list[str]:
    """Returns a short text whole. Of a long one, it returns `count` evenly spaced passages of `size`."""
    kept: list[str] = []
    stride = 1
    for i, passage in enumerate(read_pieces(file, size)):
        if i % stride == 0:
            kept.append(passage)
        if len(kept) == 16 * count:
            kept, stride = kept[::2], 2 * stride
    if stride == 1 and len(kept) <= count:
        return ["".join(kept)]
    return [kept[i * len(kept) // count] for i in range(count)]
