"""The CPU's kernels, on each vector path that this machine has, and on XLA's threads."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fused_forms
import jax
import numpy as np
import pytest
from attending import TOKENS, Token
from forcing import each_dtype
from oracle import F32, dense, error, f64, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends.common import extension
from jax_nvfp4._backends.common.interface import Problem
from jax_nvfp4._backends.table import plan
from jax_nvfp4._primitive import devices
from jax_nvfp4.models._attention import operations

pytestmark = pytest.mark.skipif(extension.cpu is None, reason="needs the compiled module")
PATHS = extension.cpu.PATHS if extension.cpu else []
each_path = pytest.mark.parametrize("path", range(len(PATHS)), ids=PATHS)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device("cpu"):
        yield


@jax.jit(static_argnames=("path", "dtype"))
def product(path, x, w, dtype=F32, **optional):
    result = jax.ShapeDtypeStruct((len(x), w.shape[-1]), dtype)
    operands = x, w.codes, w.block_scales, w.scale_bits
    return extension.custom_call("cpu", result, operands, optional, {"path": path})


def weight_of(codes, block_scales, row_scales=None):
    """Takes any bytes, as `from_packed` does not."""
    scales = np.ones(len(codes), F32) if row_scales is None else row_scales
    return nvfp4.NVFP4Array(codes, block_scales, scales.view(np.uint32), axis=-2)


@each_path
@pytest.mark.parametrize(("k", "n"), [(2, 1), (30, 7), (48, 50), (800, 101), (1554, 13)])
def test_a_row_has_the_same_bits_at_every_m(path, k, n):
    x, w, bias = normal(131, k), random_weight(k, n), normal(n)
    whole = np.asarray(product(path, x, w, bias=bias))
    assert error(whole, f64(x) @ dense(w) + bias) < 2e-5
    for m in (1, 2, 3, 4, 7):
        assert same_bits(product(path, x[-m:], w, bias=bias), whole[-m:])


@each_path
@pytest.mark.parametrize("m", [1, 32])
def test_every_code_under_every_scale_byte(path, m):
    codes = np.tile(np.arange(0x10, 0x100, 0x22, np.uint8), (256, 2))
    codes[:, 8:] = codes[:, 7::-1]
    w = weight_of(codes, np.arange(256, dtype=np.uint8).repeat(2).reshape(256, 2))
    valid = weight_of(codes, w.block_scales.clip(0, 0x7E))
    y = np.concatenate([product(path, x, w) for x in np.eye(32, dtype=F32).reshape(-1, m, 32)])
    np.testing.assert_array_equal(y, np.where(np.arange(256) < 0x7F, dense(valid), np.nan))


ONE = np.array([[0x02]], np.uint8), np.array([[0x38]], np.uint8)


@each_path
@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_as_numpy_does(path, dtype):
    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = values.astype(F32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        wide = np.concatenate(
            [wide, ties, np.nextafter(ties, F32.type(0)), np.float32([65519.996, 65520, 3.4e38])]
        )
        for x, result in ((values, F32), (wide, dtype)):
            x = x[~(abs(x.astype(F32)) < np.finfo(F32).tiny)]  # XLA's threads flush these.
            y = product(path, np.stack([x, np.zeros_like(x)], 1), weight_of(*ONE), np.dtype(result))
            np.testing.assert_array_equal(f64(y[:, 0]), f64(x.astype(result)))


def test_all_threads_treat_subnormals_alike():
    w = weight_of(np.full((4096, 512), 0x77, np.uint8), np.full((4096, 64), 0x7E, np.uint8))
    assert len(np.unique(nvfp4.matmul(np.full((16, 1024), 1e-39, F32), w))) == 1


@each_path
@each_dtype
def test_groups_of_every_height_on_several_threads(path, dtype):
    sizes = np.int32([1, 0, 4, -3, 70, 5, 2])
    x, w = (
        normal(90, 272).astype(dtype),
        random_weight(7, 272, 200),
    )
    expected = np.zeros((90, 200))
    expected[:82] = np.einsum("mk,mkn->mn", f64(x[:82]), dense(w)[np.arange(7).repeat(sizes.clip(0))])
    y = np.asarray(product(path, x, w, group_sizes=sizes))
    assert error(y[:82], expected[:82]) < 1e-6 and not y[82:].any()


@each_path
@pytest.mark.parametrize(("k", "n"), [(2, 1), (30, 7), (816, 101), (1554, 33)])
def test_the_transposed_product(path, k, n):
    sizes = np.int32([1, 0, 70, -3, 5])
    dy, w = normal(80, n), random_weight(5, k, n)
    operands = dy, w.codes, w.block_scales, w.scale_bits
    result = jax.ShapeDtypeStruct((80, k), F32)
    dx = extension.custom_call("cpu_transposed", result, operands, {"group_sizes": sizes}, {"path": path})
    expected = np.einsum("mn,mkn->mk", f64(dy[:76]), dense(w)[np.arange(5).repeat(sizes.clip(0))])
    assert error(dx[:76], expected) < 1e-6 and not dx[76:].any()


@each_path
@pytest.mark.parametrize(
    "forms", [*fused_forms.DENSE, *(f"ragged {one}" for one in fused_forms.RAGGED[:4]), "ragged residual"]
)
def test_fused_forms_on_several_threads(monkeypatch, path, forms):
    call_handler, attributes = extension.custom_call, []

    def on_path(*arguments, **others):
        attributes.append({*arguments[3], *others})
        return call_handler(*arguments, **others, path=np.int32(path))

    monkeypatch.setattr(extension, "custom_call", on_path)
    # Each path has its own K, so that none gets a program that was lowered for another.
    call = fused_forms.arguments(forms, 67, 810 + 2 * path, 107, groups=3 if "ragged" in forms else None)
    assert fused_forms.worst_error(fused_forms.run(call), call) < 1e-5
    [given] = attributes
    assert ("norm_epsilon" in given, "residual" in given) == ("norm" in call, "residual" in call)
    assert ("activation" in given, "gather" in given) == ("gated" in call, "gather" in call)


@each_path
@pytest.mark.parametrize("token", [*TOKENS, Token(2, 3, 22, 600, (599, 256), F32, rotary_dim=6, gated=True)])
def test_attention(path, token):
    operands = token.operands()
    token.assert_close(token.run_kernel(operands, None, path=path), token.expected(operands))


def test_attention_gives_a_sequence_the_same_bits_in_any_batch_and_cache():
    token = Token(2, 4, 64, 2000, (1500, 1999, 3), F32)
    operands = token.operands()
    alone = {name: x[:1, :1600] if name in ("keys", "values") else x[:1] for name, x in operands.items()}
    assert same_bits(token.run_kernel(alone, None)[0], token.run_kernel(operands, None)[0][:1])


@pytest.mark.parametrize("cache", ["keys", "values"])
def test_a_nan_in_the_cache_reaches_its_own_head(cache):
    token = Token(2, 2, 16, 600, (550,), F32)
    operands = token.operands()
    operands[cache][0, 300, 1] = np.nan
    mixed = np.asarray(token.run_kernel(operands, None)[0])
    assert np.isfinite(mixed[0, 0]).all() and np.isnan(mixed[0, 1]).all()


def test_a_token_gets_the_kernel_and_leaves_a_cache_that_is_not_donated():
    token = dataclasses.replace(TOKENS[3], spare=100.0)
    operands = jax.device_put(token.operands())
    assert "@nvfp4_cpu_attention" in operations.attend_token.lower(token.operation, operands).as_text()
    _, keys, _ = operations.attend_token(token.operation, operands)
    assert same_bits(operands["keys"], token.operands()["keys"]) and not same_bits(keys, operands["keys"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("joined", lambda x: x[:, :-1], "a row of v must hold its heads"),
        ("sin", lambda x: x[:1], "sin is F32"),
        ("cos", lambda x: x[:, :-1], "RoPE must turn pairs"),
        ("positions", lambda x: x[:1], "positions is S32"),
    ],
)
def test_attention_refuses_buffers_that_do_not_fit(name, change, message):
    operands = TOKENS[-1].operands()
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(TOKENS[-1].run_kernel(operands | {name: change(operands[name])}, None))


def test_a_gradient_gets_the_kernel():
    w = random_weight(64, 8)
    gradient = jax.jit(jax.grad(lambda x: nvfp4.matmul(x, w).sum()))
    assert "@nvfp4_cpu_transposed" in gradient.lower(normal(1, 64)).as_text()


def test_a_path_that_the_cpu_lacks_is_refused():
    with pytest.raises(Exception, match="no such vector path"):
        product(len(PATHS), normal(1, 2), weight_of(*ONE)).block_until_ready()


def test_concurrent_calls():
    x, w = normal(8, 8, 1024), random_weight(1024, 1024)

    def repeat(x):
        with jax.default_device("cpu"):
            return [np.asarray(nvfp4.matmul(x, w)) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for rows, results in zip(x, pool.map(repeat, x), strict=True):
            assert error(results[0], f64(rows) @ dense(w)) < 1e-6
            assert all(same_bits(y, results[0]) for y in results)


BETWEEN_COLLECTIVES = """
import jax, numpy as np, jax_nvfp4 as nvfp4
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
ones = np.full((1024, 512), 0x22, np.uint8), np.full((1024, 64), 0x38, np.uint8)
w = nvfp4.NVFP4Array.from_packed(*ones, 2.0**-14).T
step = lambda _, x: jax.lax.psum(nvfp4.matmul(x, w, implementation="cpu"), "d")
with jax.set_mesh(jax.make_mesh((16,), ("d",))):
    run = jax.shard_map(lambda x: jax.lax.fori_loop(0, 10, step, x), out_specs=jax.P(), check_vma=False)
    assert (np.asarray(jax.jit(run)(jax.numpy.ones((4, 1024)))) == 1).all()
"""


def test_devices_that_block_the_pool_in_collectives_cause_no_deadlock():
    subprocess.run([sys.executable, "-c", BETWEEN_COLLECTIVES], check=True, timeout=300)


def test_only_a_cpu_gets_the_kernel():
    x, w = normal(1, 64), random_weight(64, 8)
    traced = jax.jit(nvfp4.matmul).trace(x, w)
    assert "@nvfp4_cpu" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "@nvfp4_cpu" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "@nvfp4_cpu" not in jax.export.export(jax.jit(nvfp4.matmul))(x, w).mlir_module()
    assert plan(Problem(1, 8, 64, F32, F32), devices.without_kernels("TPU v5")).implementation == "xla"


@pytest.mark.parametrize("failure", [ModuleNotFoundError(), ImportError("bad symbol")])
def test_without_the_module_the_reason_names_the_cure(monkeypatch, failure):
    monkeypatch.setattr(extension, "cpu", None)
    monkeypatch.setattr(extension, "cpu_load_error", failure)
    choice = nvfp4.explain((1, 64), (64, 8))
    assert choice.implementation == "xla" and "JAX_NVFP4_CUDA_ARCHS=cpu" in choice.reason
