"""From shapes, dtype and device to an implementation, and the reason for it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_nvfp4 import _sm120
from jax_nvfp4._backends import extension
from jax_nvfp4._backends.extension import Gpu

MATMULS = ("xla", "gemv", "mma", "wgmma", "dequantize", "sm120")
RAGGED_DOTS = ("xla", "mma", "wgmma", "dequantize")
CODECS = ("xla", "cuda")

_TENSOR_CORES = ("mma", "wgmma")
_STEP_K = {"mma": 32, "wgmma": 64}
_NEEDED_GPU = {"mma": "SM80 or later", "wgmma": "SM90", "sm120": "SM120"}

# The CUDA-core kernel reads the weight once for every 8 rows. Past this many, expanding it costs less.
_GEMV_ROWS = 16

# XLA's precisions for float32 that two bfloat16 terms, with 16 significant bits, live up to.
_FAST_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32")


@dataclasses.dataclass(frozen=True)
class Product:
    """A product on one device. A size may be symbolic, in an exported program."""

    m: Any
    n: Any
    k: Any
    x_dtype: np.dtype
    out_dtype: np.dtype
    groups: Any = None  # None for a dense product.
    quantized_x: bool = False
    precision: str | None = None  # XLA's, for float32 x.

    @property
    def sizes(self) -> tuple[Any, ...]:
        return (self.m, self.n, self.k) if self.groups is None else (self.m, self.n, self.k, self.groups)

    @property
    def workload(self) -> tuple[int, int, int, int, int]:
        """As the planner takes it. A quantized x reaches the 16-bit kernels as bfloat16."""
        return self.m, self.n, self.k, self.groups or 0, 2 if self.quantized_x else self.x_dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which implementation a call gets, and why."""

    implementation: str
    reason: str
    tiling: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"


def gpu_for(context: Any) -> Gpu:
    """The GPU that a CUDA lowering rule is lowering for."""
    module = context.module_context
    if module.lowering_parameters.for_export or module.backend is None:
        return extension.any_gpu()
    devices = getattr(module.axis_context, "device_assignment", None) or module.backend.devices()
    return extension.describe(devices[0]) or extension.any_gpu()


def default_gpu() -> Gpu | None:
    """The GPU that uncommitted arrays are computed on, if that is one."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return extension.describe(device)


def shape_obstacle(implementation: str, product: Product) -> str | None:
    """Why an implementation cannot take this product on any device."""
    if implementation in (*_TENSOR_CORES, "sm120") and not all(isinstance(s, int) for s in product.sizes):
        return "its shapes are symbolic"
    if implementation in _TENSOR_CORES:
        if product.k % _STEP_K[implementation]:
            return f"K = {product.k} is not a multiple of {_STEP_K[implementation]}"
        check = getattr(extension.native, f"{implementation}_obstacle", None)
        return check(product.workload) or None if check and 0 not in product.sizes else None
    if implementation == "sm120":
        if not product.quantized_x:
            return "it needs a 4-bit x: pass quantize_x=True"
        return _sm120.obstacle(product.n, product.k, product.out_dtype)
    return None


def _device_obstacle(implementation: str, gpu: Gpu | None) -> str | None:
    if implementation == "xla":
        return None
    if gpu is None:
        return "the device is no CUDA GPU"
    runs = _sm120.runs_on(gpu.capability) if implementation == "sm120" else implementation in gpu.kernels
    if runs and gpu.kernels:
        return None
    needed = _NEEDED_GPU.get(implementation, "SM75 or later")
    return gpu.problem or f"it needs a GPU and a build for {needed}, and this is {gpu.name}"


def check_forced(implementation: str | None, obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"implementation={implementation!r} cannot run this call: {obstacle}")


def tilings(kernel: str, product: Product, gpu: Gpu) -> list[tuple[tuple[int, ...], float]]:
    """A tensor-core kernel's tilings and their estimated times, fastest first."""
    candidates = getattr(extension.native, f"{kernel}_candidates")(product.workload, _target(gpu))
    return [(tuple(tiling), time) for tiling, time in candidates]


def _target(gpu: Gpu) -> tuple[int, int, int]:
    # SM90's features are there only for code that was built for it, as wgmma is.
    capability = 89 if gpu.capability == 90 and "wgmma" not in gpu.kernels else gpu.capability
    return capability, gpu.sm_count, gpu.shared_memory


def _describe(kernel: str, tiling: tuple[int, ...]) -> str:
    if kernel == "mma":
        return f"{tiling[0]} rows of x at a time, K split over {tiling[2] * tiling[4]} warps"
    split = f", K split over {tiling[2]} blocks" if tiling[2] > 1 else ""
    return f"tiles of {tiling[0]} x {64 * tiling[1]}{split}"


def plan_product(product: Product, gpu: Gpu | None, implementation: str | None = None) -> Plan:
    """The plan for `matmul` or `ragged_dot`. Raises if a forced implementation cannot run."""

    def obstacle(name: str) -> str | None:
        return shape_obstacle(name, product) or _device_obstacle(name, gpu)

    if implementation is not None:
        check_forced(implementation, obstacle(implementation))
    if any(isinstance(size, int) and size == 0 for size in product.sizes):
        return Plan("xla", "the product is empty")
    if implementation is not None:
        fused = gpu is not None and implementation in _TENSOR_CORES
        return Plan(
            implementation, "forced", tilings(implementation, product, gpu)[0][0] if gpu and fused else ()
        )
    if gpu is None or not gpu.kernels:
        return Plan("xla", obstacle("dequantize") or "")

    note = ""
    if product.quantized_x and gpu.capability // 10 == 12:
        cause = obstacle("sm120") or (
            f"M is below {_sm120.MIN_ROWS}" if product.m < _sm120.MIN_ROWS else None
        )
        if cause is None:
            return Plan("sm120", "the GPU multiplies 4-bit x and weights in hardware")
        note = f" (not sm120: {cause})"
    plan = _plan_16_bit(product, gpu, {name: obstacle(name) for name in _TENSOR_CORES})
    return dataclasses.replace(plan, reason=plan.reason + note)


def _plan_16_bit(product: Product, gpu: Gpu, obstacles: dict[str, str | None]) -> Plan:
    if product.precision not in _FAST_PRECISIONS and not product.quantized_x:
        obstacles = dict.fromkeys(obstacles, f"the matmul precision is {product.precision!r}")
    options = [(*tilings(name, product, gpu)[0], name) for name, cause in obstacles.items() if cause is None]
    if not options:
        few_rows = product.groups is None and isinstance(product.m, int) and product.m <= _GEMV_ROWS
        return Plan("gemv" if few_rows else "dequantize", f"no tensor-core kernel: {obstacles['mma']}")

    tiling, time, kernel = min(options, key=lambda option: option[1])
    if (
        product.groups is None
        and extension.native.dequantize_microseconds(product.workload, _target(gpu)) < time
    ):
        return Plan("dequantize", f"at M = {product.m}, expanding the weight for cuBLAS should beat {kernel}")
    return Plan(kernel, f"should be the fastest at M = {product.m}, with {_describe(kernel, tiling)}", tiling)


def uses_codec_kernels(gpu: Gpu | None, implementation: str | None) -> bool:
    """Whether `quantize` and `dequantize` run on CUDA kernels. Raises if those are forced and cannot run."""
    obstacle = _device_obstacle("dequantize", gpu)
    if implementation == "cuda":
        check_forced(implementation, obstacle)
    return implementation != "xla" and obstacle is None
