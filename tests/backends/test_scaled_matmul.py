"""`quantize_x=True` on a described B200. The forced tests check its results, through XLA's fallback."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from described_gpus import GPUS, compile_for_gpu, devices, needs_compiler
from jax.sharding import Mesh, NamedSharding
from oracle import BF16

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends import table
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Problem

M, K, N = 200, 2048, 4096


@pytest.mark.skipif(extension.native is None, reason="needs the compiled module")
def test_only_the_b200_chooses_it_and_only_for_4_bit_x():
    def plan(capability, m=M, k=K, quantized_x=True):
        return table.plan(Problem(m, N, k, BF16, BF16, quantized_x=quantized_x), GPUS[capability])

    assert [
        capability for capability in (80, 90, 100) if plan(capability).implementation == "scaled_matmul"
    ] == [100]
    for quantized_x in False, "fp8":
        assert plan(100, quantized_x=quantized_x).implementation != "scaled_matmul"
    assert "not scaled_matmul: M is below" in plan(100, m=8).reason
    assert "not scaled_matmul: K = 96" in plan(100, k=96).reason


def last_hlo(folder, function, *arguments):
    """The program after XLA's last pass. From jax 0.12 on, the passes end where they need cuDNN itself."""
    try:
        compile_for_gpu(
            function, *arguments, capability=100, xla_dump_to=str(folder), xla_dump_hlo_pass_re=".*"
        )
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN compilation is not enabled" not in str(error):
            raise
    return max(folder.glob("module_*.[0-9][0-9][0-9][0-9].*.txt")).read_text()


@needs_compiler
@pytest.mark.parametrize("split", [None, "n", "k", "k, by hand"])
def test_cudnn_gets_the_stored_codes(split, tmp_path):
    """With one B200 or two. No copy of the weight is made, packed or dense."""
    if extension.architecture_for(100) is None:
        pytest.skip("the module was not built for it")
    x = jax.ShapeDtypeStruct((M, K), jnp.bfloat16)
    w = jax.eval_shape(nvfp4.quantize, jax.ShapeDtypeStruct((K, N), jnp.bfloat16))
    product = functools.partial(nvfp4.matmul, quantize_x=True)
    if split:
        mesh = Mesh(devices(100, 2), "x")
        n, k = ("x", None) if split == "n" else (None, "x")
        specs = jax.P(None, k), jax.tree.map(lambda leaf: jax.P(*(n, k)[: leaf.ndim]), w)
        x, w = jax.tree.map(
            lambda a, spec: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)),
            (x, w),
            specs,
        )
        if split == "k, by hand":
            product = jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=jax.P("x"))
    text = last_hlo(tmp_path, product, x, w)
    assert text.count('custom_call_target="__cudnn$blockScaledDot"') == 1
    rows, columns = N // (1 + (split == "n")), K // (1 + (split not in (None, "n")))
    made_by = re.findall(rf"= \w+\[(?:1,)?{rows},(?:{columns}|{columns // 2})\]\S* (\w+)\(", text)
    assert set(made_by) == {"parameter", "bitcast"}
