"""The JSON file of results: `{part: {"environment": {...}, "seconds": s, "rows": [...]}}`."""

import datetime
import importlib.metadata
import json
import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jax_nvfp4._primitive import devices

_PACKAGES = ("jax", "flax", "torch", "humming-kernels")


def _output(command: str) -> str:
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()


def environment() -> dict[str, Any]:
    """The card, the versions and the commit. JAX_NVFP4_COMMIT names the commit in a copy with no history."""
    gpu = devices.describe(jax.devices()[0])
    if gpu and gpu.trouble:
        raise SystemExit(f"Nothing worth timing would run. {gpu.trouble} (In a checkout, install with -e.)")
    installed = (found for name in _PACKAGES for found in importlib.metadata.distributions(name=name))
    return {
        "card": jax.devices()[0].device_kind,
        "driver": _output("nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader"),
        "versions": {found.name: found.version for found in installed},
        "commit": os.environ.get("JAX_NVFP4_COMMIT") or _output("git describe --always --dirty"),
        "date": datetime.date.today().isoformat(),
    }


def record(path: Path, part: str, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Prints `rows`, and saves them as they come in place of that part of the file. Other parts stay."""
    results = json.loads(path.read_text()) if path.exists() else {}
    entry = results[part] = {"environment": environment(), "seconds": 0, "rows": []}
    start = time.monotonic()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".tmp")
    for row in rows:
        print(part, *(f"{key}={value}" for key, value in row.items()), flush=True)
        entry["rows"].append(row)
        entry["seconds"] = round(time.monotonic() - start, 1)
        unfinished.write_text(json.dumps(results).replace("}, {", "},\n{") + "\n")  # A row a line.
        unfinished.replace(path)
    return entry["rows"]
