"""`jax-nvfp4 info`."""

import argparse
import importlib.metadata
import platform

import jax

from jax_nvfp4 import explain
from jax_nvfp4._backends.common import extension
from jax_nvfp4._primitive import devices

_PACKAGES = ("jax-nvfp4", "jax", "jaxlib", "flax")
_EXAMPLE_SIZE = 4096


def run(options: argparse.Namespace) -> int:
    print(", ".join([*map(_version, _PACKAGES), f"Python {platform.python_version()}"]))
    if extension.native is not None:
        print(f"CUDA kernels: built for {', '.join(f'SM{code}' for code in extension.architectures())}")
    elif isinstance(extension.load_error, ModuleNotFoundError):
        print("CUDA kernels: not built")
    else:
        print(f"CUDA kernels: failed to load: {extension.load_error}")
    print(f"CPU kernels: {extension.cpu_obstacle() or 'this CPU runs ' + ', '.join(extension.cpu.PATHS)}")

    for device in jax.local_devices():
        gpu = devices.describe(device)
        details = f", SM{gpu.capability}, {gpu.sm_count} multiprocessors" if gpu and gpu.capability else ""
        print(f"Device {device.id}: {device.device_kind}{details}")
        if gpu and gpu.trouble:
            print(f"  {gpu.trouble}")

    print(f"A bfloat16 matmul with a {_EXAMPLE_SIZE} x {_EXAMPLE_SIZE} weight:")
    for rows in (1, 16, 256, 4096):
        choice = explain((rows, _EXAMPLE_SIZE), (_EXAMPLE_SIZE, _EXAMPLE_SIZE))
        print(f"  M = {rows:<5} {choice.implementation:<11} {choice.reason}")
    return _check() if options.check else 0


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _check() -> int:
    from jax_nvfp4.cli._check import check_kernels

    outcomes = []
    for check in check_kernels():
        print(f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}", flush=True)
        outcomes.append(check.passed)
    if not outcomes:
        print("No kernel runs on this device, so none was checked.")
    return 0 if all(outcomes) else 1
