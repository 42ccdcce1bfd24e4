"""Meshes of each kind, and the collectives in a compiled program."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_nvfp4 as nvfp4

KINDS = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def mesh_of(kind, devices=None, shape=(2, 4)):
    devices = jax.devices("cpu") if devices is None else devices
    return Mesh(np.reshape(devices, shape), ("data", "model"), axis_types=KINDS[kind])


def place(value, mesh, *spec, abstract=False):
    sharding = NamedSharding(mesh, jax.P(*spec))
    if isinstance(value, nvfp4.NVFP4Array):
        sharding = nvfp4.partition_spec(value, sharding)
    if abstract:
        return jax.tree.map(lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), value, sharding)
    return jax.device_put(value, sharding)


def collectives(program):
    """Each one's name, and the element types that it moves."""
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    return [
        (name, set(re.findall(r"(\w+)\[", types))) for types, name in re.findall(pattern, program.as_text())
    ]


def names_of(program):
    return [name for name, _ in collectives(program)]
