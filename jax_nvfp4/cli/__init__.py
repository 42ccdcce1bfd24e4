"""The `jax-nvfp4` command. Results go to standard output; progress and remarks go to standard error."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from jax_nvfp4.cli._arguments import parser

_MODELS_EXTRA = ("flax", "huggingface_hub", "jinja2", "tokenizers", "tqdm")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    options = parser().parse_args(arguments)
    try:
        # Imported late, so that `--help` and `info` need no Flax.
        return importlib.import_module(f"jax_nvfp4.cli._{options.command}").run(options)
    except ModuleNotFoundError as error:
        if error.name not in _MODELS_EXTRA:
            raise
        return _fail(
            f'{error.name} is not installed; install jax-nvfp4 with its extra: pip install ".[models]"'
        )
    except BrokenPipeError:
        # Python flushes standard output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, FloatingPointError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _fail(message: str) -> int:
    print(f"jax-nvfp4: error: {message}", file=sys.stderr)
    return 1
