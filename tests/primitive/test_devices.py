"""A program is planned for its own devices, on a machine that holds several models of GPU."""

import dataclasses
import types

import jax
import pytest
from jax.interpreters import mlir

from jax_nvfp4._primitive import define, devices

pytestmark = pytest.mark.filterwarnings("ignore:On .* NVFP4 operations run on")


@dataclasses.dataclass(frozen=True)
class Device:
    device_kind: str
    compute_capability: str
    core_count: int
    shared_memory_per_block_optin: int = 65536


T4, H200, H100_PCIE = Device("T4", "7.5", 40), Device("H200", "9.0", 132), Device("H100 PCIe", "9.0", 114)


def planned_for(axis_context):
    module = types.SimpleNamespace(
        axis_context=axis_context,
        backend=types.SimpleNamespace(devices=lambda: [T4, H200, H200, H100_PCIE]),
        lowering_parameters=types.SimpleNamespace(for_export=False),
    )
    return devices.gpu_for(module).name


def mesh_from(first, size):
    return jax.sharding.AbstractMesh(
        (size,),
        ("model",),
        abstract_device=jax.sharding.AbstractDevice(first.device_kind, first.core_count, "gpu"),
    )


@pytest.mark.parametrize(
    ("first", "size", "expected"),
    [(T4, 1, T4), (H200, 2, H200), (H100_PCIE, 1, H100_PCIE), (H200, 3, H100_PCIE)],
)
def test_under_shard_map(first, size, expected):
    assert (
        planned_for(mlir.SPMDAxisContext(mesh_from(first, size), frozenset({"model"})))
        == expected.device_kind
    )


@pytest.mark.parametrize("assignment", [(H200,), (H100_PCIE,), (H200, H100_PCIE)])
def test_under_jit(assignment):
    assert planned_for(mlir.ShardingContext(len(assignment), assignment)) == assignment[-1].device_kind


def test_an_unknown_kind_of_context_is_not_taken_for_one_device():
    with pytest.raises(AttributeError, match="num_devices"):
        define._is_partitioned(types.SimpleNamespace(device_count=8))
