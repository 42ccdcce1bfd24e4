"""An installation that cannot serve the GPU gives one warning with the cure, and falls back."""

import types
import warnings

import pytest
from oracle import BF16, dense, error, normal, random_weight

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends import table
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Problem
from jax_nvfp4._primitive import devices

AMPERE = types.SimpleNamespace(
    compute_capability="8.0", device_kind="A100", core_count=108, shared_memory_per_block_optin=166_912
)


def module(architectures, driver=13000):
    return types.SimpleNamespace(
        ARCHITECTURES=architectures,
        PTX_ARCHITECTURE=architectures[-1],
        CUDA_VERSION=13050,
        handlers=lambda: dict.fromkeys(f"nvfp4_{name}" for name in ("quantize", "dequantize", "gemv", "mma")),
        driver_version=lambda: driver,
    )


@pytest.fixture
def install(monkeypatch):
    def install(native, load_error=None):
        monkeypatch.setattr(extension, "native", native)
        monkeypatch.setattr(extension, "load_error", load_error)
        devices._describe.cache_clear()

    yield install
    devices._describe.cache_clear()


@pytest.mark.parametrize(
    ("native", "load_error", "message"),
    [
        (None, ModuleNotFoundError(), "built without CUDA.*JAX_NVFP4_CUDA_ARCHS=80"),
        (None, ImportError("bad symbol"), "did not load .bad symbol.*JAX_NVFP4_CUDA_ARCHS=80"),
        (module([90]), None, "only for capabilities.*JAX_NVFP4_CUDA_ARCHS=80"),
        (module([80], driver=12040), None, "supports CUDA 12.4.*Update the driver"),
        (module([75]), None, "only PTX for it, from CUDA 13.5.*JAX_NVFP4_CUDA_ARCHS=80"),
    ],
)
def test_one_warning_and_the_specification(install, native, load_error, message):
    install(native, load_error)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        gpus = [devices.describe(AMPERE) for _ in range(3)]
    assert len(caught) == 1
    problem = Problem(1, 64, 64, BF16, BF16)
    assert table.plan(problem, gpus[0]).implementation == "xla"
    with pytest.raises(ValueError, match=message):
        table.plan(problem, gpus[0], "mma")


def test_a_build_for_an_older_gpu_names_the_kernels_that_it_lacks(install):
    install(module([75], driver=13050))
    with pytest.warns(RuntimeWarning, match="slower kernels.*without mma for it"):
        assert devices.describe(AMPERE).implementations == {"cuda", "dequantize", "gemv"}


def test_a_fitting_build_is_silent(install):
    install(module([75, 80]))
    with warnings.catch_warnings(action="error"):
        assert "mma" in devices.describe(AMPERE).implementations


@pytest.mark.gpu
def test_a_gpu_without_the_module_gets_right_results(install):
    install(None, ModuleNotFoundError())
    x, a = normal(3, 208), dense(random_weight(208, 72)).astype("float32")
    with pytest.warns(RuntimeWarning, match="built without CUDA") as caught:
        w = nvfp4.quantize(a)
        assert error(x @ w, x @ dense(w)) < 5e-4
    assert len(caught) == 1
