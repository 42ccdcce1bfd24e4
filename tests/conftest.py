"""Eight CPU devices beside whatever GPU there is, and the `gpu` marker."""

import os
import shutil

# Several test processes share one GPU. Subprocesses inherit this.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With no driver, JAX's CUDA plugin would fail its checks and never register its compiler.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
