"""Orbax, `jax.export` and the persistent compilation cache."""

import os
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from meshes import mesh_of, place
from oracle import dense, error, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4

X, W = normal(8, 256), random_weight(256, 512)


def round_trip(tree, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", target)


@pytest.mark.parametrize("prepare", [lambda w: w, nvfp4.prepack], ids=["plain", "prepacked"])
def test_orbax_restores_an_array_onto_another_mesh(tmp_path, prepare):
    w, other = prepare(W), mesh_of("explicit", shape=(4, 2))
    saved = {"w": place(w, mesh_of("auto"), None, "model")}
    restored = round_trip(saved, {"w": place(w, other, "data", abstract=True)}, tmp_path)["w"]
    assert jax.tree.all(jax.tree.map(same_bits, restored, w))
    assert restored.codes.addressable_shards[0].data.shape == (512, 32)


def exported(function, *arguments):
    program = jax.export.export(jax.jit(function), disabled_checks=nvfp4.export_checks())(*arguments)
    return jax.export.deserialize(program.serialize())


def test_export_with_a_symbolic_batch():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 256"), np.float32)
    program = exported(nvfp4.matmul, batch, W)
    assert error(program.call(X[:3], W), X[:3] @ dense(W)) < 5e-4


def test_export_under_an_explicit_mesh():
    mesh = mesh_of("explicit")
    x, w = place(X, mesh, "data", "model"), place(W, mesh, "model")
    with jax.set_mesh(mesh):
        program = jax.export.export(jax.jit(nvfp4.matmul), platforms=["cpu"])(x, w)
        assert error(jax.export.deserialize(program.serialize()).call(x, w), X @ dense(W)) < 1e-6


CACHED = """
import jax, numpy as np, jax_nvfp4 as nvfp4
a = np.ones((64, 64), np.float32)
def product(x, a): return x @ nvfp4.quantize(a, method="absmax")
jax.jit(product)(a, a)
with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Explicit,))):
    jax.jit(product)(a, jax.device_put(a, jax.P(None, "model")))
"""


def test_a_second_process_finds_its_programs_in_the_cache(tmp_path):
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        subprocess.run([sys.executable, "-c", CACHED], env=env, check=True)
        assert len(list(tmp_path.glob("jit_product-*-cache"))) == 2
