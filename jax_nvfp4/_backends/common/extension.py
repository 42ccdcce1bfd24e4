"""Loads the compiled modules, registers their handlers, and says which code a GPU runs.

Importing this starts no backend, and works without the modules, a driver or a GPU.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <the jax-nvfp4 source>"


def _load(name: str, platform: str) -> tuple[Any, ImportError | None]:
    try:
        module = importlib.import_module(f"jax_nvfp4.{name}")
    except ImportError as error:
        return None, error
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    return module, None


# The compiled modules. Each is None if its error kept it from loading.
native, load_error = _load("_native", "CUDA")
cpu, cpu_load_error = _load("_cpu", "cpu")


def architectures() -> tuple[int, ...]:
    """The compute capabilities that the module holds machine code for."""
    return tuple(native.ARCHITECTURES) if native else ()


def has_handler(name: str) -> bool:
    return native is not None and f"nvfp4_{name}" in native.handlers()


def custom_call(
    name: str,
    result_types: Any,
    operands: Sequence[jax.Array],
    optional: Mapping[str, jax.Array | None] | None = None,
    tiling: Mapping[str, int] | None = None,
    **flags: bool,
) -> Any:
    """Calls the handler of this name, on arrays that are local to one device and not empty.

    The `optional` operands that are not None follow the others, and an attribute of each one's name gives its
    position among them. The tiling's fields are attributes too.
    """
    present = {name: operand for name, operand in (optional or {}).items() if operand is not None}
    integers = {name: position for position, name in enumerate(present)} | dict(tiling or {})
    attributes = {name: np.int32(value) for name, value in integers.items()}
    return jax.ffi.ffi_call(f"nvfp4_{name}", result_types)(
        *operands, *present.values(), **attributes, **flags
    )


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` take this package's CUDA kernels.

    The exported program then runs where the same version of jax-nvfp4 is imported.
    """
    return [
        jax.export.DisabledSafetyCheck.custom_call(target) for target in (native.handlers() if native else ())
    ]


def rebuild_advice(target: int | str) -> str:
    return f"Rebuild it: JAX_NVFP4_CUDA_ARCHS={target} {_REBUILD}"


def cpu_obstacle() -> str | None:
    """Why no kernel can run on the CPU, and the cure."""
    if cpu is not None:
        return None
    if isinstance(cpu_load_error, ModuleNotFoundError):
        return f"jax-nvfp4 was built without kernels. {rebuild_advice('cpu')}"
    return f"The CPU's compiled module did not load ({cpu_load_error}). {rebuild_advice('cpu')}"


def architecture_for(capability: int) -> int | None:
    """The architecture of the machine code, or else of the PTX, that the driver would pick for this GPU."""
    if native is None:
        return None
    fitting = [a for a in architectures() if a // 10 == capability // 10 and a <= capability]
    if fitting:
        return max(fitting)
    return native.PTX_ARCHITECTURE if capability >= native.PTX_ARCHITECTURE else None


def obstacle(capability: int) -> str | None:
    """Why no kernel at all can run on such a GPU, and the cure."""
    if capability < 75:
        return "The kernels need compute capability 7.5 or higher: use a newer GPU."
    if isinstance(load_error, ModuleNotFoundError):
        return f"jax-nvfp4 was built without CUDA. {rebuild_advice(capability)}"
    if native is None:
        return f"The compiled module did not load ({load_error}). {rebuild_advice(capability)}"
    architecture = architecture_for(capability)
    if architecture is None:
        return f"jax-nvfp4 has code only for capabilities {architectures()}. {rebuild_advice(capability)}"

    # Machine code runs on any driver of its major version, but PTX needs a driver as new as its compiler.
    driver, compiler = native.driver_version(), native.CUDA_VERSION
    oldest = compiler // 1000 * 1000
    if 0 < driver < oldest:  # With no driver at all, this is compilation ahead of time for another machine.
        return (
            f"The NVIDIA driver supports {_cuda(driver)}, and jax-nvfp4 was built with {_cuda(compiler)}. "
            f"Update the driver to one that supports {_cuda(oldest)}."
        )
    if 0 < driver < compiler and architecture // 10 != capability // 10:
        return (
            f"jax-nvfp4 has only PTX for it, from {_cuda(compiler)}, and the NVIDIA driver supports "
            f"{_cuda(driver)}. {rebuild_advice(capability)}"
        )
    return None


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"
