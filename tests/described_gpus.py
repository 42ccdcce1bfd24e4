"""GPUs that are only described: for planning, and for running XLA's GPU compiler where there is no GPU."""

import functools
import importlib.util
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Gpu


def _gpu(name, capability, sm_count, shared_kib):
    names = {"cuda", "gemv", "dequantize"} | {
        name
        for name, has in {
            "mma": capability >= 80,
            "wgmma": capability == 90,
            "wgmma_fp8": capability == 90,
            "transposed": capability == 90,
            "scaled_matmul": capability >= 90,
            "sm120": capability == 120,
        }.items()
        if has
    }
    return Gpu(name, capability, sm_count, shared_kib * 1024, capability, frozenset(names))


GPUS = {
    gpu.capability: gpu
    for gpu in (
        _gpu("T4", 75, 40, 64),
        _gpu("A100", 80, 108, 163),
        _gpu("RTX 3090", 86, 82, 99),
        _gpu("RTX 4090", 89, 128, 99),
        _gpu("H200", 90, 132, 227),
        _gpu("B200", 100, 148, 227),
        _gpu("RTX 5090", 120, 170, 99),
    )
}

_TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {gpu.sm_count}  fpus_per_core: 128  clock_rate_ghz: 1.8
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_memory}
  shared_memory_per_core: {per_core}  l2_cache_size: 50000000
  device_memory_size: 80000000000  memory_bandwidth: 3000000000000
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.22.0"
}}
platform_name: "CUDA"  device_description_str: "{gpu.name}"
runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 22 }}
"""

needs_compiler = pytest.mark.skipif(
    90 not in extension.architectures() or not importlib.util.find_spec("jax_cuda13_plugin"),
    reason="needs JAX's CUDA plugin, and the module built for SM90",
)


@functools.cache
def devices(capability=90, count=1):
    gpu = GPUS[capability]
    major, minor = divmod(capability, 10)
    target = _TARGET.format(gpu=gpu, major=major, minor=minor, per_core=gpu.shared_memory + 1024)
    jax.devices()  # Registers the plugin.
    return np.array(
        topologies.get_topology_desc(
            "described", "cuda", target_config=target, topology=f"1x1x{count}"
        ).devices
    )


def compile_for_gpu(function, *arguments, capability=90, **options):
    """Arguments that are abstract and have a sharding keep it. The rest go to one described GPU."""

    def placed(leaf):
        if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is not None:
            return leaf
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.sharding.SingleDeviceSharding(devices(capability)[0])
        )

    return (
        jax.jit(function)
        .lower(*jax.tree.map(placed, arguments))
        .compile({"xla_gpu_autotune_level": 0, **options})
    )


def kernels_in(program):
    """Our custom calls in a compiled program, without their prefix."""
    return re.findall(r'custom_call_target="nvfp4_(\w+)"', program.as_text())
