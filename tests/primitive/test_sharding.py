"""Weights stay where they lie: values and collectives, on eight CPU devices and on described GPUs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import described_gpus
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen as nn
from flax import nnx
from meshes import KINDS, collectives, mesh_of, names_of, place
from oracle import BF16, dense, error, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4.nnx import quantize_model

X, W, BIAS = normal(8, 256), random_weight(256, 512), normal(512)
# The specs of x and w, then the collectives of the product and of x's gradient.
LAYOUTS = {
    "columns": (("data", None), (None, "model"), [], ["all-reduce"]),
    "rows": (("data", "model"), ("model", None), ["all-reduce"], []),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def compiled(mesh, function, *arguments):
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*arguments).compile()
        return program, program(*arguments)


def gradient_of_x(x, w, cotangent):
    return jax.vjp(lambda x: nvfp4.matmul(x, w), x)[1](cotangent)[0]


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensor_parallel_products_and_gradients(kind, layout):
    mesh, (x_spec, w_spec, forward, backward) = mesh_of(kind), LAYOUTS[layout]
    x, w, bias = place(X, mesh, *x_spec), place(W, mesh, *w_spec), place(BIAS, mesh, w_spec[1])
    program, y = compiled(mesh, nvfp4.matmul, x, w, bias)
    assert names_of(program) == forward
    assert error(y, X @ dense(W) + BIAS) < 1e-6

    program, dx = compiled(mesh, gradient_of_x, x, w, place(normal(8, 512), mesh, "data", w_spec[1]))
    assert names_of(program) == backward
    assert error(dx, normal(8, 512) @ dense(W).T) < 1e-6


@each_kind
@pytest.mark.parametrize("w_spec", [("data", None), (None, "data")])
def test_fsdp_gathers_only_packed_bytes(kind, w_spec):
    mesh = mesh_of(kind)
    x, w = place(X, mesh, "data"), place(W, mesh, *w_spec)
    forward, y = compiled(mesh, nvfp4.matmul, x, w)
    backward, dx = compiled(mesh, gradient_of_x, x, w, y)
    for program in (forward, backward):
        assert collectives(program)
        assert all(name == "all-gather" and types <= {"u8", "u32"} for name, types in collectives(program))
    assert error(dx, X @ dense(W) @ dense(W).T) < 1e-6


@each_kind
@pytest.mark.parametrize("spec", [(None, "model"), ("model", "data")])
def test_the_codec_moves_no_more_than_the_largest_magnitude(kind, spec):
    mesh, a = mesh_of(kind), normal(256, 64)
    program, w = compiled(mesh, nvfp4.quantize, place(a, mesh, *spec))
    assert set(names_of(program)) == {"all-reduce"}
    with jax.default_device("cpu"):
        assert jax.tree.all(jax.tree.map(same_bits, w, nvfp4.quantize(a)))
    program, back = compiled(mesh, nvfp4.dequantize, w)
    assert not collectives(program)
    assert error(back, dense(w)) < 1e-6


@each_kind
def test_a_split_of_k_under_vmap_over_the_bias_or_the_weight(kind):
    mesh, biases, stack = mesh_of(kind), normal(3, 512), random_weight(2, 256, 512)
    x = place(X, mesh, None, "model")
    _, y = compiled(mesh, jax.vmap(nvfp4.matmul, (None, None, 0)), x, place(W, mesh, "model"), biases)
    assert error(y, X @ dense(W) + biases[:, None]) < 1e-6
    program, y = compiled(mesh, jax.vmap(nvfp4.matmul, (None, 0)), x, place(stack, mesh, "data", "model"))
    assert error(y, X @ dense(stack)) < 1e-6
    if kind != "explicit" or jax.__version_info__ >= (0, 11, 2):  # Older ones gather a mapped Explicit axis.
        assert names_of(program) == ["all-reduce"]


@each_kind
def test_a_4_bit_x_is_scaled_by_its_whole_row(kind):
    mesh = mesh_of(kind)
    x, w = place(X, mesh, "data", "model"), place(nvfp4.prepack(W), mesh, "model")
    _, y = compiled(mesh, lambda x, w: nvfp4.matmul(x, w, quantize_x=True), x, w)
    assert error(y, oracle.quantized_rows(X) @ dense(W)) < 1e-6


@each_kind
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "expected"),
    [((), (None, None, "model"), []), ((None, "model"), (None, "model"), ["all-reduce"])],
)
def test_experts_shard_like_dense_weights(kind, x_spec, w_spec, expected):
    mesh, w, sizes = mesh_of(kind), random_weight(3, 256, 64), np.int32([2, 0, 5])
    program, y = compiled(mesh, nvfp4.ragged_dot, place(X, mesh, *x_spec), place(w, mesh, *w_spec), sizes)
    assert names_of(program) == expected
    assert error(y, oracle.ragged_dot(X, dense(w), sizes)) < 1e-6


def test_a_reshape_that_leaves_an_axis_split_by_part_of_a_mesh_axis():
    def gated(x, w, down):
        y = (x @ w).reshape(8, 2, 256)
        return (y[:, 0] * y[:, 1]) @ down

    mesh, down = mesh_of("auto"), random_weight(256, 64)
    y = jax.jit(gated)(X, place(W, mesh, None, "model"), place(down, mesh, None, "model"))
    assert error(y, gated(X, dense(W), dense(down))) < 1e-6


@pytest.mark.parametrize("axes", [("data", "model"), ("model", "data")])
def test_an_axis_split_by_two_mesh_axes_stays_where_it_is(axes):
    mesh = mesh_of("auto")
    program, y = compiled(mesh, nvfp4.matmul, X, place(W, mesh, None, axes))
    assert not collectives(program)
    assert error(y, X @ dense(W)) < 1e-6


def test_shard_map_with_gradients():
    mesh, spec = mesh_of("auto"), jax.P(None, "model")
    product = jax.shard_map(
        nvfp4.matmul,
        in_specs=(jax.P("data"), nvfp4.partition_spec(W, spec)),
        out_specs=jax.P("data", "model"),
    )
    x, w = place(X, mesh, "data"), place(W, mesh, *spec)
    assert not collectives(compiled(mesh, product, x, w)[0])
    _, dx = compiled(mesh, jax.grad(lambda x, w: jnp.square(product(x, w)).sum() / 2), x, w)
    assert error(dx, X @ dense(W) @ dense(W).T) < 1e-6


@each_kind
def test_a_split_that_cuts_a_block(kind):
    mesh, a, x = mesh_of(kind), normal(96, 32), normal(8, 96)
    _, y = compiled(
        mesh, lambda x, a: x @ nvfp4.quantize(a), place(x, mesh, None, "model"), place(a, mesh, "model")
    )
    w = nvfp4.quantize(a)
    assert error(y, x @ dense(w)) < 1e-6
    with pytest.raises(ValueError, match="would cut a block"):
        place(w, mesh, "model")


def test_the_nnx_swap_keeps_sharding_and_metadata():
    mesh = mesh_of("auto")
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(lambda key, shape, dtype: jnp.asarray(normal(*shape)), ("model", None))
        layer = nnx.Linear(256, 64, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        quantize_model(layer)
        assert nnx.get_partition_spec(nnx.state(layer)).kernel.codes.get_value() == jax.P(None, "model")
    assert layer.kernel.weight.codes.addressable_shards[0].data.shape == (64, 32)
    program, y = compiled(mesh, lambda layer, x: layer(x), layer, place(X, mesh, None, "model"))
    assert names_of(program) == ["all-reduce"]
    assert error(y, X @ dense(nvfp4.quantize(normal(256, 64)))) < 1e-6


def test_the_linen_swap_keeps_axis_names():
    module = nn.Dense(64, kernel_init=nn.with_partitioning(nn.initializers.ones, ("model", None)))
    _, variables = linen4.quantize_model(module, module.init(jax.random.key(0), X), X)
    assert nn.get_partition_spec(variables)["nvfp4"]["kernel"]["codes"] == jax.P(None, "model")


@described_gpus.needs_compiler
@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_compiler_keeps_the_kernels_local(kind, layout):
    mesh, (x_spec, w_spec, forward, _) = mesh_of(kind, described_gpus.devices(90, 8)), LAYOUTS[layout]
    x, w = place(X.astype(BF16), mesh, *x_spec, abstract=True), place(W, mesh, *w_spec, abstract=True)
    program = described_gpus.compile_for_gpu(nvfp4.matmul, x, w)
    assert names_of(program) == forward
    assert described_gpus.kernels_in(program) in (["mma"], ["wgmma"])


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command, env = (
        [sys.executable, Path(__file__).with_name("one_of_two.py"), address],
        os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=env) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(float(output.split()[-1]) < 1e-6 for output in outputs)
