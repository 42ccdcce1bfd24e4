"""The commands and their options."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_nvfp4._format.specification import METHODS
from jax_nvfp4._format.validation import FLOAT_DTYPES
from jax_nvfp4.checkpoint._write import FORMATS

DEFAULT_WINDOW = 512
QUANTIZE_X: dict[str, Any] = {"fp8": "fp8", "nvfp4": True}  # As `quantize_x` has them.
_MODEL = "a folder, or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct[@revision]"
_ADAPTER = "a LoRA adapter in PEFT's format: a folder or a Hugging Face name"
_DTYPES = [dtype.name for dtype in FLOAT_DTYPES]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _gigabytes(text: str) -> int:
    try:
        return _count(str(round(float(text) * 10**9)))
    except (ValueError, OverflowError, argparse.ArgumentTypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of gigabytes") from None


def _add_quantize_x(add: Callable[..., object]) -> None:
    add(
        "--quantize-x",
        choices=tuple(QUANTIZE_X),
        help="round the NVFP4 layers' inputs; fp8 reads prompts faster on Hopper",
    )


def _add_generation_options(add: Callable[..., object]) -> None:
    add("model", metavar="MODEL", help=_MODEL)
    add("--adapter", metavar="ADAPTER", help=_ADAPTER)
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=_count, default=256, metavar="N", help="default: %(default)s")
    add("--stop", action="append", default=[], metavar="TEXT", help="end the answer before this; repeatable")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=_count, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--min-p", type=float, metavar="P", help="sample from tokens at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, makes earlier tokens less likely")
    add("--seed", type=int, default=0, metavar="N")
    add(
        "--no-generation-config",
        action="store_true",
        help="ignore the sampling settings of the model's generation_config.json, which are the defaults",
    )
    add("--dtype", choices=_DTYPES, help="of activations; default: the model's")
    add("--method", choices=METHODS, default="mse", help="how to swap a dense model; default: %(default)s")
    add("--no-swap", action="store_true", help="run a dense model as it is, for comparison")
    _add_quantize_x(add)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="jax-nvfp4", description="Run, write and evaluate NVFP4 models in JAX."
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    add = command("generate", "answer a prompt, after swapping a dense model's layers for NVFP4").add_argument
    add("--prompt", required=True, metavar="TEXT")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    _add_generation_options(add)

    _add_generation_options(command("chat", "answer each line of standard input in turn").add_argument)

    add = command("quantize", "write a dense model as an NVFP4 folder").add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add("--adapter", metavar="ADAPTER", help=f"{_ADAPTER}. It is merged, and MODEL may be in NVFP4 already")
    add("--format", choices=tuple(FORMATS), default="modelopt", help="default: %(default)s")
    add("--method", choices=METHODS, default="mse", help="default: %(default)s")
    add("--calibration", type=Path, metavar="FILE", help="UTF-8 text like the model's use; turns on GPTQ")
    add("--quantize-x", action="store_true", help="have engines quantize activations; needs --calibration")
    add("--window", type=_count, metavar="TOKENS", help=f"of calibration; default: at most {DEFAULT_WINDOW}")
    add("--max-windows", type=_count, default=32, metavar="N", help="of calibration; default: %(default)s")
    add("--exclude", action="append", metavar="PATTERN", help="layers to leave dense, such as 'layers.0'")
    add("--head", action="store_true", help="quantize an untied lm_head too")
    add(
        "--max-shard-gb",
        type=_gigabytes,
        default="5",
        metavar="GB",
        dest="max_shard_bytes",
        help="default: 5",
    )
    add("--overwrite", action="store_true", help="replace the checkpoint at OUT; other files there stay")

    add = command("perplexity", "measure perplexity, and KL divergence from a reference model").add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    add("--adapter", metavar="ADAPTER", help=f"{_ADAPTER}. The reference runs without it")
    add("--reference", metavar="MODEL", help="usually the unquantized model")
    add("--window", type=_count, metavar="TOKENS", help=f"default: {DEFAULT_WINDOW}, or the context if less")
    add("--max-windows", type=_count, metavar="N", help="read only the first N windows")
    add("--dtype", choices=_DTYPES, help="default: float32 on a CPU, elsewhere the model's")
    _add_quantize_x(add)

    add = command("info", "show versions, devices, and the kernels that they run").add_argument
    add("--check", action="store_true", help="also run each kernel against the specification")
    return top
