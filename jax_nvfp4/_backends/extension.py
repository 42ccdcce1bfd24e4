"""Loads the compiled module, registers its handlers, and says whether a GPU can run its kernels.

Importing this starts no backend, and works without the module, a driver or a GPU.
"""

import dataclasses
import functools
import importlib
import warnings
from typing import Any

import jax

_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <the jax-nvfp4 source>"


def _load() -> tuple[Any, ImportError | None]:
    try:
        module = importlib.import_module("jax_nvfp4._native")
    except ImportError as error:
        return None, error
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform="CUDA")
    return module, None


# `native` is the module that _native.pyi describes, or None if `load_error` kept it from loading.
native, load_error = _load()


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A CUDA device, and what this installation can run on it."""

    name: str
    capability: int  # 90 for SM90
    sm_count: int
    shared_memory: int  # The most that one block can opt in to, in bytes.
    kernels: frozenset[str]  # Among "gemv", "mma", "wgmma" and "dequantize", which stands for the codec.
    problem: str | None  # The cause and the cure, when kernels that would suit this GPU are missing.


def architectures() -> tuple[int, ...]:
    """The compute capabilities that the module holds machine code for."""
    return tuple(native.ARCHITECTURES) if native else ()


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _rebuild_for(capability: int) -> str:
    return f"Rebuild it: JAX_NVFP4_CUDA_ARCHS={capability} {_REBUILD}"


def _code_for(capability: int) -> int | None:
    """The architecture of the machine code, or else of the PTX, that the driver would pick for this GPU."""
    fitting = [a for a in architectures() if a // 10 == capability // 10 and a <= capability]
    if fitting:
        return max(fitting)
    return native.PTX_ARCHITECTURE if capability >= native.PTX_ARCHITECTURE else None


def _obstacle(capability: int) -> str | None:
    """Why no kernel at all can run on such a GPU, and the cure."""
    if capability < 75:
        return "The kernels need compute capability 7.5 or higher: use a newer GPU."
    if isinstance(load_error, ModuleNotFoundError):
        return f"jax-nvfp4 was built without CUDA. {_rebuild_for(capability)}"
    if native is None:
        return f"The compiled module did not load ({load_error}). {_rebuild_for(capability)}"
    code = _code_for(capability)
    if code is None:
        return f"jax-nvfp4 has code only for capabilities {architectures()}. {_rebuild_for(capability)}"
    # Machine code runs on any driver of its major version, but PTX needs a driver as new as its compiler.
    needed = native.CUDA_VERSION // 1000 * 1000 if code // 10 == capability // 10 else native.CUDA_VERSION
    driver = native.driver_version()
    if 0 < driver < needed:  # With no driver at all, this is compilation ahead of time for another machine.
        return (
            f"The NVIDIA driver supports {_cuda(driver)}, and jax-nvfp4 was built with "
            f"{_cuda(native.CUDA_VERSION)}. Update the driver to one that supports {_cuda(needed)}."
        )
    return None


def usable_kernels(capability: int) -> tuple[frozenset[str], str | None]:
    """The `kernels` and `problem` of a `Gpu` with this compute capability."""
    if obstacle := _obstacle(capability):
        return frozenset(), obstacle
    suitable = {"mma": capability >= 80, "wgmma": capability == 90}
    built = {"mma": (_code_for(capability) or 0) >= 80, "wgmma": 90 in architectures()}
    kernels = frozenset(
        {"gemv", "dequantize", *(name for name in suitable if suitable[name] and built[name])}
    )
    missing = [name for name in suitable if suitable[name] and not built[name]]
    if missing:
        return (
            kernels,
            f"jax-nvfp4 was built without {' and '.join(missing)} for it. {_rebuild_for(capability)}",
        )
    return kernels, None


@functools.cache
def _describe(name: str, capability: int, sm_count: int, shared_memory: int) -> Gpu:
    kernels, problem = usable_kernels(capability)
    if problem:
        path = "slower kernels" if kernels else "plain JAX, which is several times slower"
        warnings.warn(
            f"On {name} (SM{capability}), NVFP4 operations run on {path}. {problem}",
            RuntimeWarning,
            stacklevel=2,
        )
    return Gpu(name, capability, sm_count, shared_memory, kernels, problem)


def any_gpu() -> Gpu:
    """The GPU of a program that may run anywhere, such as an exported one."""
    if native is None:
        return _describe("an unknown GPU", 75, 1, 0)
    return Gpu("an unknown GPU", 75, 1, 0, frozenset({"gemv", "dequantize"}), None)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` take this package's CUDA kernels.

    The exported program then runs where the same version of jax-nvfp4 is imported.
    """
    return [
        jax.export.DisabledSafetyCheck.custom_call(target) for target in (native.handlers() if native else ())
    ]


def describe(device: Any) -> Gpu | None:
    """What a `jax.Device` can run, or None if it is no CUDA device. Warns of a `problem` once a kind of GPU.

    It asks JAX and not CUDA, so it also answers for the described devices of ahead-of-time compilation.
    """
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:  # ROCm's are like "gfx942".
        return None
    capability = 10 * int(major) + int(minor.rstrip("af"))
    return _describe(device.device_kind, capability, device.core_count, device.shared_memory_per_block_optin)
