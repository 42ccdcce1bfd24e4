"""The programs that XLA's GPU compiler makes of our operations. No GPU is needed."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from described_gpus import compile_for_gpu, kernels_in, needs_compiler
from flax import linen as nn
from flax import nnx
from offsets import SLICES_IN_PLACE

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4._backends.common import extension
from jax_nvfp4.nnx import quantize_model

pytestmark = needs_compiler
D, DEPTH = 2048, 8
DENSE_BYTES = 2 * D * D


def rows(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def weight(*shape):
    return jax.eval_shape(nvfp4.quantize, rows(*shape))


def chain(x, weights, **options):
    return functools.reduce(lambda x, w: jnp.tanh(nvfp4.matmul(x, w, **options)), weights, x)


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("m", "kernel"), [(1, "mma"), (200, "wgmma")])
def test_a_model_is_one_cuda_graph_of_our_calls_with_no_dense_weight(m, kernel, tmp_path):
    program = compile_for_gpu(chain, rows(m, D), [weight(D, D)] * DEPTH, xla_dump_to=str(tmp_path))
    assert kernels_in(program) == [kernel] * DEPTH
    assert scratch(program) < DENSE_BYTES / 2
    (file,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    outermost = [line for line in file.read_text().splitlines() if line[:1].strip()]
    assert len(outermost) == 1 and "kCommandBuffer" in outermost[0]


@pytest.mark.parametrize(
    ("capability", "m", "kernel"),
    [(75, 1, "gemv"), (75, 200, "dequantize"), (80, 16, "mma"), (89, 4096, "dequantize")],
)
def test_other_gpus_get_kernels_that_they_have(capability, m, kernel):
    if capability // 10 not in (built // 10 for built in extension.architectures()):
        pytest.skip("the module was not built for it")
    assert kernels_in(compile_for_gpu(nvfp4.matmul, rows(m, D), weight(D, D), capability=capability)) == [
        kernel
    ]


@pytest.mark.skipif(120 not in extension.architectures(), reason="the module was not built for SM120")
@pytest.mark.parametrize("prepacked", [False, True])
def test_sm120_swizzles_only_a_weight_that_was_not_prepacked(prepacked):
    w = jax.eval_shape(nvfp4.prepack, weight(D, D)) if prepacked else weight(D, D)
    program = compile_for_gpu(
        functools.partial(nvfp4.matmul, quantize_x=True), rows(512, D), w, capability=120
    )
    assert sorted(kernels_in(program)) == [
        "sm120_gemm",
        "sm120_quantize",
        *["sm120_swizzle"] * (not prepacked),
    ]


@pytest.mark.skipif(not SLICES_IN_PLACE, reason="this XLA copies a slice for a custom call")
def test_scan_over_stacked_weights_copies_none():
    program = compile_for_gpu(
        lambda x, stack: jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0],
        rows(1, D),
        weight(DEPTH, D, D),
    )
    assert scratch(program) < weight(D, D).block_scales.size


@pytest.mark.parametrize(
    ("count", "m", "k", "kernel"),
    [(32, 1, 512, "mma"), (8, 300, 512, "wgmma"), (32, 1, 48, "gemv"), (2000, 1, 64, "gemv")],
)
def test_a_stack_of_weights_is_one_launch(count, m, k, kernel):
    program = compile_for_gpu(
        jax.vmap(nvfp4.matmul), rows(count, m, k), weight(count, k, 128), rows(count, 128)
    )
    assert kernels_in(program) == [kernel]
    assert not re.search(r" (while|fusion|copy)\(", program.as_text())


def test_one_layer_is_dense_at_a_time_forward_and_backward():
    def loss(x, weights):
        return chain(x, weights, implementation="dequantize").astype(jnp.float32).sum()

    for function in (loss, jax.grad(loss)):
        assert (
            scratch(compile_for_gpu(function, rows(16, D), [weight(D, D)] * DEPTH)) < 2 * DENSE_BYTES + 2**25
        )


@pytest.mark.parametrize("implementation", [None, "dequantize", "xla"])
def test_experts_are_never_all_dense_at_once(implementation):
    def loss(x, w, sizes):
        return jnp.square(nvfp4.ragged_dot(x, w, sizes, implementation=implementation)).sum()

    program = compile_for_gpu(jax.grad(loss), rows(64, D), weight(64, D, D), rows(64, dtype=jnp.int32))
    assert scratch(program) < 12 * DENSE_BYTES
    assert ("transposed" in kernels_in(program)) == (implementation is None)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_swapped_layers_reach_the_fused_kernel(dtype):
    x = rows(4, D, dtype=dtype)
    layer = nnx.eval_shape(lambda: nnx.Linear(D, D, param_dtype=dtype, rngs=nnx.Rngs(0)))
    quantize_model(layer)
    assert kernels_in(compile_for_gpu(lambda layer, x: layer(x), layer, x)) == ["mma"]

    module = nn.Dense(D, param_dtype=dtype)
    module, variables = linen4.quantize_model(module, jax.eval_shape(module.init, jax.random.key(0), x), x)
    assert kernels_in(compile_for_gpu(module.apply, variables, x)) == ["mma"]
