"""Attention's three cases, in each of their forms, against float64."""

import dataclasses
import functools

import described_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import TOKENS, Token, mix, tilings
from offsets import run_at_offsets
from oracle import f64

from jax_nvfp4._primitive.devices import default_gpu, without_kernels
from jax_nvfp4.models._attention import kernel, operations
from jax_nvfp4.models._attention.layer import _append
from jax_nvfp4.models._attention.plain import KeysValues, Preparation
from jax_nvfp4.models._rope import Rotation
from jax_nvfp4.models._step import Step


def name_of(token):
    return f"{token.kv_heads}x{token.group}x{token.head_dim}"


@pytest.fixture
def gpu():
    if default_gpu().architecture < 80:
        pytest.skip("needs kernels for SM80 or later")
    return default_gpu()


@pytest.mark.gpu
@pytest.mark.parametrize("token", TOKENS, ids=name_of)
def test_the_kernel_with_each_way_to_merge(token, gpu):
    operands = token.operands()
    run = jax.jit(lambda operands: [token.run_kernel(operands, tiling) for tiling in tilings(gpu)])
    expected, (first, again) = token.expected(operands), (jax.device_get(run(operands)) for _ in range(2))
    for results, repeated in zip(first, again, strict=True):
        token.assert_close(results, expected)
        assert results[0].tobytes() == repeated[0].tobytes()


@pytest.mark.gpu
def test_the_kernel_takes_operands_at_any_offset(gpu):
    token = Token(1, 2, 128, 40, tuple(range(64)), normalized=True, gated=True)
    operands = token.operands()
    for tiling in tilings(gpu)[1:3]:
        run = functools.partial(token.run_kernel, tiling=tiling)
        for results in run_at_offsets(run, (operands,), lambda count: [(1,) * count]).values():
            token.assert_close(results, token.expected(operands))


@pytest.mark.parametrize("token", TOKENS[1::3], ids=name_of)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_one_token_in_the_form_that_this_device_gets(token, dtype):
    token = dataclasses.replace(token, dtype=dtype, spare=100.0)
    operands = token.operands()
    with jax.default_matmul_precision("highest"):
        token.assert_close(operations.attend_token(token.operation, operands), token.expected(operands))


@pytest.mark.parametrize("token", TOKENS[1::3], ids=name_of)
def test_one_token_on_a_device_without_kernels(token):
    token = dataclasses.replace(token, spare=100.0)
    operands = token.operands()
    compute = jax.jit(functools.partial(token.operation.compute, without_kernels("TPU v5")))
    token.assert_close(compute(operands), token.expected(operands))


@pytest.mark.parametrize("gpu", described_gpus.GPUS.values(), ids=lambda gpu: gpu.name)
def test_every_plan_is_one_that_the_handler_takes(gpu):
    for batch, capacity, kv_heads in np.ndindex(5, 9, 3):
        splits, clustered, _ = kernel.plan(gpu, 3**batch, 4**capacity + 1, 2**kv_heads, 4, 128)
        assert 1 <= splits <= 1024 and (not clustered or (gpu.capability >= 90 and splits in (2, 4, 8)))


@described_gpus.needs_compiler
@pytest.mark.parametrize(("capability", "has_kernel"), [(90, True), (75, False)])
@pytest.mark.filterwarnings("ignore:On T4")
def test_the_form_follows_the_device_that_the_program_is_lowered_for(capability, has_kernel):
    where = jax.sharding.SingleDeviceSharding(described_gpus.devices(capability)[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), TOKENS[3].operands()
    )
    text = operations.attend_token.lower(TOKENS[3].operation, shapes).as_text()
    assert ("@nvfp4_attention" in text) == has_kernel


def sequences(length, head_dim):
    """Queries, keys and values. All scores are large, which rounded log-sums would not bear."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, length, 2, *shape, head_dim)) for shape in ((3,), (), ()))
    q[..., 0] = k[..., 0] = 30
    return [x.astype(jnp.bfloat16) for x in (q, k, v)]


def whole(q, k, v, window):
    q, k, v = map(f64, (q, k, v))
    mixed = np.empty(q.shape)
    for row, t in np.ndindex(q.shape[:2]):
        seen = slice(max(0, t + 1 - (window or t + 1)), t + 1)
        mixed[row, t] = mix(q[row, t], k[row, seen], v[row, seen], 0.125).reshape(q.shape[2:])
    return mixed


def prepared(k, v):
    unrotated = Rotation(jnp.ones((1, 1, 1, 2)), jnp.zeros((1, 1, 1, 2)))
    return Preparation(0, 0, False, False).keys_values(k, v, None, unrotated)


WINDOWS_AND_HEAD_SIZES = [
    (None, 64),
    (100, 64),
    *(pytest.param(*case, marks=pytest.mark.gpu) for case in ((None, 256), (100, 256), (None, 96))),
]


@pytest.mark.parametrize(("window", "head_dim"), WINDOWS_AND_HEAD_SIZES)
def test_whole_sequences_and_their_gradients(window, head_dim):
    q, k, v = sequences(301, head_dim)
    q[..., 0] = k[..., 0] = 1
    cotangent = np.random.default_rng(1).normal(size=q.shape).astype(q.dtype)

    @jax.jit
    def both_passes(q, k, v, cotangent):
        mixed, pull_back = jax.vjp(
            lambda *x: operations.attend_sequence(x[0], prepared(*x[1:]), 0.125, window), q, k, v
        )
        return mixed, *pull_back(cotangent)

    with jax.default_device("cpu"):
        precise = both_passes(*(x.astype(np.float32) for x in (q, k, v, cotangent)))
    np.testing.assert_allclose(precise[0], whole(q, k, v, window), atol=1e-4)
    for result, expected in zip(both_passes(q, k, v, cotangent), precise, strict=True):
        np.testing.assert_allclose(f64(result), expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize(("window", "head_dim"), WINDOWS_AND_HEAD_SIZES)
def test_chunks_equal_whole_sequences_and_a_nan_reaches_only_later_positions(window, head_dim):
    (q, k, v), lengths, size = sequences(384, head_dim), np.int32([384, 150]), 128
    v[0, 330, 1, 5] = np.nan

    @jax.jit
    def read(q, k, v, cache, start):
        step = Step(size, start, jnp.clip(lengths - start, 0, size), lengths, True)
        (new, visible, first, reach), cache = _append(cache, prepared(k, v), step, window)
        return operations.attend_chunk(q, new, visible, first, 0.125, reach), cache

    cache, parts = KeysValues(*np.zeros((2, 2, window or 400, 2, head_dim), k.dtype)), []
    for start in range(0, 384, size):
        mixed, cache = read(
            *(x[:, start : start + size] for x in (q, k, v)), cache, np.minimum(lengths, start)
        )
        parts.append(f64(mixed))
    mixed, expected = np.concatenate(parts, 1), whole(q, k, v, window)
    expected[0, 330:, 1] = np.nan
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(mixed[row, :length], expected[row, :length], atol=0.02)
