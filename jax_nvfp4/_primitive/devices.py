"""Which GPU a program runs on, and which implementations it gets there."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu
from jax_nvfp4._backends.table import BACKENDS, CODECS, GRADIENTS


def without_kernels(name: str) -> Gpu:
    """A device that gets plain JAX whatever was built."""
    return Gpu(name, 0, 1, 0, 0, frozenset(), f"there are no kernels for {name}")


def describe(device: Any) -> Gpu | None:
    """What a `jax.Device` can run, or None if it is a CPU. Warns once of missing kernels.

    It asks JAX and not CUDA, so it also answers for the described devices of ahead-of-time compilation.
    """
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:  # ROCm's are like "gfx942".
        return None if device.platform == "cpu" else without_kernels(device.device_kind)
    capability = 10 * int(major) + int(minor.rstrip("af"))
    return _describe(device.device_kind, capability, device.core_count, device.shared_memory_per_block_optin)


def default_gpu() -> Gpu | None:
    """The GPU that uncommitted arrays are computed on, if that is one."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return describe(device)


def device_for(platform: str | None, module: mlir.ModuleContext) -> Gpu | None:
    """What a program is being lowered for. The platform is "cuda", "cpu", or None for any other."""
    if platform == "cuda":
        return gpu_for(module)
    if platform is None:
        return without_kernels("this platform")
    # It then runs where this package is not installed, and needs no safety check turned off.
    return (
        without_kernels("a program exported for the CPU") if module.lowering_parameters.for_export else None
    )


def gpu_for(module: mlir.ModuleContext) -> Gpu:
    """The GPU that a CUDA program is being lowered for.

    XLA runs a program only on GPUs of one compute capability, so one plan fits them all, and they all give
    the same bits. Where their sizes differ, the smallest sets the program's pace, and so the plan.
    """
    if module.lowering_parameters.for_export or module.backend is None:
        return _any_gpu()
    gpus = [gpu for gpu in map(describe, _devices_of(module)) if gpu is not None and gpu.capability]
    return min(gpus, key=lambda gpu: gpu.sm_count) if gpus else _any_gpu()


def _devices_of(module: Any) -> Sequence[Any]:
    """The program's devices or, where JAX does not tell which they are, those that they may be."""
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside shard_map.
        assigned, mesh = None, context.mesh
    else:
        assigned, mesh = context.device_assignment, context.abstract_mesh
    if assigned or isinstance(mesh, jax.sharding.Mesh):
        return assigned or list(mesh.devices.flat)

    # An abstract mesh names only its first device's model. All its others have that one's capability.
    present = module.backend.devices()
    model = mesh.abstract_device.device_kind if mesh is not None and mesh.abstract_device else None
    first = next((device for device in present if device.device_kind == model), present[0])
    alike = [device for device in present if device.device_kind == first.device_kind]
    if mesh is None or len(alike) >= mesh.size:
        return alike
    return [device for device in present if device.compute_capability == first.compute_capability]


def _implementations(capability: int, architecture: int) -> tuple[frozenset[str], list[str]]:
    """Those with kernels for such a GPU, and those that would suit it but were not built."""
    suitable = [
        one for one in (GRADIENTS | BACKENDS | CODECS).values() if one.handler and one.suits(capability)
    ]
    built = frozenset(one.name for one in suitable if one.is_built_for(architecture))
    return built, [one.name for one in suitable if one.name not in built]


@functools.cache
def _describe(name: str, capability: int, sm_count: int, shared_memory: int) -> Gpu:
    trouble = extension.obstacle(capability)
    architecture = 0 if trouble else extension.architecture_for(capability) or 0
    built, missing = _implementations(capability, architecture)
    if missing and not trouble:
        advice = extension.rebuild_advice(capability)
        trouble = f"jax-nvfp4 was built without {' and '.join(missing)} for it. {advice}"
    if trouble:
        path = "slower kernels" if built else "plain JAX, which is several times slower"
        warnings.warn(
            f"On {name} (SM{capability}), NVFP4 operations run on {path}. {trouble}",
            RuntimeWarning,
            stacklevel=2,
        )
    return Gpu(name, capability, sm_count, shared_memory, architecture, built, trouble)


def _any_gpu() -> Gpu:
    """The GPU of a program that may run anywhere, such as an exported one."""
    if extension.native is None:
        return _describe("an unknown GPU", 75, 1, 0)
    return Gpu("an unknown GPU", 75, 1, 0, 75, _implementations(75, 75)[0])
