"""Prepares the model and the sampling options of `generate` and `chat`."""

import argparse
import dataclasses
import math
import sys
from typing import Any

import jax
from flax import nnx

from jax_nvfp4 import models
from jax_nvfp4._progress import progress_callback
from jax_nvfp4._swap.report import format_bytes, tree_bytes
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import GENERATION_CONFIG, locate, read_json
from jax_nvfp4.cli._arguments import QUANTIZE_X
from jax_nvfp4.models._fields import Fields
from jax_nvfp4.models._sampling import Sampling
from jax_nvfp4.nnx import PackedParam, configure, quantize_model
from jax_nvfp4.nnx._param import SwappedParam

_TRUNCATIONS = ("top_k", "top_p", "min_p")
# Settings of a generation config that would change the answer, with the values at which they do not.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def read_sampling(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the checked sampling options: those of the command line, and for the rest the checkpoint's."""
    names = (field.name for field in dataclasses.fields(Sampling))
    given = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    defaults = {} if options.no_generation_config else _checkpoint_defaults(options.model)
    sampling = Sampling(**defaults | given)
    if sampling.temperature == 0 and given.keys() & _TRUNCATIONS:
        raise ValueError("--top-k, --top-p and --min-p need a --temperature above 0")
    if taken := [f"{name} {value}" for name, value in defaults.items() if name not in given]:
        remark(f"From {GENERATION_CONFIG}: {', '.join(taken)}")
    return vars(sampling)


def _checkpoint_defaults(model: str) -> dict[str, Any]:
    file = locate(model, [GENERATION_CONFIG]) / GENERATION_CONFIG
    fields = Fields(read_json(file), file)
    try:
        for key, neutral in _NOT_IMPLEMENTED.items():
            fields.choice(key, (neutral,), neutral)
        samples = fields.flag("do_sample")
        keys = ["repetition_penalty", *(("temperature", *_TRUNCATIONS) if samples else ())]
        # 0 turns each of them off, and so does a top_k of -1.
        defaults: dict[str, Any] = {
            key: fields.count(key) if key == "top_k" else fields.number(key)
            for key in keys
            if fields.get(key, 0) not in (0, -1)
        }
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. To ignore that file's sampling, pass --no-generation-config"
        ) from None
    return {"temperature": 1.0, **defaults} if samples and fields.get("temperature") != 0 else defaults


def load_model(options: argparse.Namespace) -> models.Decoder:
    remark(f"Loading {options.model} on {jax.devices()[0].device_kind}")
    return models.load(options.model, adapter=options.adapter, dtype=options.dtype)


def packed_params(model: models.Decoder) -> list[tuple[tuple[object, ...], PackedParam]]:
    return [(path, module) for path, module in nnx.iter_modules(model) if isinstance(module, PackedParam)]


def quantize_x(model: models.Decoder, options: argparse.Namespace) -> None:
    """Applies --quantize-x."""
    if options.quantize_x is None:
        return
    if not packed_params(model):
        raise ValueError(f"--quantize-x is for NVFP4 layers, and {options.model} runs with none")
    configure(model, quantize_x=QUANTIZE_X[options.quantize_x])


def swap(model: models.Decoder, options: argparse.Namespace) -> str:
    """Swaps a dense model, applies --quantize-x, and says what the weights take."""
    sizes = _swap(model, options)
    quantize_x(model, options)
    return sizes


def _swap(model: models.Decoder, options: argparse.Namespace) -> str:
    before = tree_bytes(nnx.state(model))
    if packed_params(model):
        swapped = (module for _, module in nnx.iter_modules(model) if isinstance(module, SwappedParam))
        dense = before + sum(math.prod(one.shape) * model.dtype.itemsize - tree_bytes(one) for one in swapped)
        return f"{format_bytes(dense)} in {model.dtype} -> {format_bytes(before)} as stored, in NVFP4"
    if options.no_swap:
        return f"{format_bytes(before)} in {model.dtype}"
    with progress_callback("Quantizing") as advance:
        report = quantize_model(model, include="layers", method=options.method, progress=advance)
    return (
        f"{format_bytes(before)} in {model.dtype} -> {format_bytes(tree_bytes(nnx.state(model)))} "
        f"({len(report.swapped)} layers in NVFP4; the embedding and the head stay dense)"
    )
