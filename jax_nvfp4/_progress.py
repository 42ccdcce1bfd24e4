"""The progress bar of long steps."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


def progress_bar(description: str, total: int | None, unit: str, *, enabled: bool = True) -> Any:
    """A bar on standard error that appears after a second, and is redrawn rarely where that is a log."""
    from tqdm import tqdm

    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1,
        mininterval=0.1 if sys.stderr.isatty() else 5,
        disable=not enabled,
    )


@contextlib.contextmanager
def progress_callback(description: str, *, enabled: bool = True) -> Iterator[Callable[[int, int, str], None]]:
    """The same bar, as the function that `quantize_model` calls after each layer."""
    with progress_bar(description, None, "layer", enabled=enabled) as bar:

        def advance(done: int, total: int, path: str) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
