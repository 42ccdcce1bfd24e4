"""What can be learned of the SM120 GEMM from the compiled module alone."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

from jax_nvfp4._backends import sm120
from jax_nvfp4._backends.common import extension

pytestmark = pytest.mark.skipif(
    sm120.is_emulated() or not any(arch // 10 == 12 for arch in extension.architectures()),
    reason="the module was not built for SM120",
)

GEMMS = 3  # 16-bit results in two tile sizes, and float32
# nvcc puts a prefix before the name of a static kernel, so this starts inside the mangled name.
GEMM_NAME = re.compile(rb"13device_kernelI\w*?MainloopSm120\w*?ParamsE")


def cuobjdump(*arguments, cwd=None):
    folders = [
        Path(root, "bin") for root in importlib.util.find_spec("nvidia.cu13").submodule_search_locations
    ]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])  # It calls nvdisasm.
    command = ["cuobjdump", *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env={**os.environ, "PATH": path}, text=True)


@pytest.fixture(scope="module")
def module():
    return Path(extension.native.__file__).resolve()


@pytest.fixture(scope="module")
def cubins(module, tmp_path_factory):
    """The module's device images that hold a GEMM."""
    folder = tmp_path_factory.mktemp("cubins")
    cuobjdump("--extract-elf", "all", module, cwd=folder)
    found = [path for path in sorted(folder.iterdir()) if GEMM_NAME.search(path.read_bytes())]
    assert len(found) == GEMMS
    return found


def test_the_gemms_use_the_block_scaled_mma_and_no_emulation(cubins):
    for cubin in cubins:
        sass = cuobjdump("--dump-sass", cubin)
        assert re.findall(r"code for (\w+)", sass) == ["sm_120"]
        assert b"-arch sm_120f " in cubin.read_bytes()  # Only ptxas's recorded options name the family.
        assert "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X" in sass
        assert "IDP.4A" not in sass  # The emulation multiplies with this.


def test_host_and_device_agree_on_the_kernels_types(module, cubins):
    """Were they to differ, the host would launch a function that was never registered with the driver.

    Symbols are stripped, but the GEMM's unique name for its type would still differ from the device's.
    """
    on_device = {name for cubin in cubins for name in GEMM_NAME.findall(cubin.read_bytes())}
    assert len(on_device) == GEMMS
    assert set(GEMM_NAME.findall(module.read_bytes())) == on_device


def test_the_gemms_fit_in_shared_memory_and_registers(cubins):
    usages = [dict(re.findall(r"(\w+):(\d+)", cuobjdump("--dump-resource-usage", c))) for c in cubins]
    # Each block's first KiB belongs to the system, and lies outside the limit.
    assert all(int(usage["SHARED"]) <= 1024 for usage in usages)
    assert len(extension.native.SM120_SHARED_MEMORY) == GEMMS
    assert all(48 * 1024 < size <= 101_376 for size in extension.native.SM120_SHARED_MEMORY)
    assert all(int(usage["STACK"]) <= 64 for usage in usages)
