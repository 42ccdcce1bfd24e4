"""Gated DeltaNet's chunks, steps and kernels give what its recurrence gives in float64."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from delta_nets import EPSILON, SPEC, expected, random_operands
from offsets import run_at_offsets
from oracle import BF16, F16, F32, error, f64

from jax_nvfp4.models._delta_net import mix
from jax_nvfp4.models._delta_rule import gated_delta_rule

ONE_HEAD = dataclasses.replace(SPEC, key_heads=1, value_heads=1, conv_width=3)
TOLERANCE = {F32: 1e-5, F16: 1e-3, BF16: 5e-3}
TF32_TOLERANCE = 1.5e-3


def run(spec, operands, precision="highest"):
    with jax.default_matmul_precision(precision):
        return mix(spec, EPSILON, operands)


def check(spec, operands, results, tolerance=1e-5):
    (state, ring, outputs), (right_state, right_ring, right_outputs) = results, expected(spec, operands)
    np.testing.assert_array_equal(f64(ring), right_ring)
    assert error(state, right_state) < tolerance
    of_tokens = np.asarray(outputs)[operands["is_token"]]
    assert error(of_tokens, right_outputs) < max(tolerance, TOLERANCE[outputs.dtype])


@pytest.mark.parametrize(("counts", "length"), [((1, 0, 1, 1), 1), ((70, 0, 2), 70)])
def test_in_plain_jax(counts, length):
    with jax.default_device("cpu"):
        operands = random_operands(SPEC, counts, length)
        check(SPEC, operands, run(SPEC, operands))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "counts", "length", "dtype", "hidden"),
    [
        (SPEC, (1, 0, 1, 1, 1), 1, BF16, 5000),
        (SPEC, (1,), 1, F16, 8),
        (ONE_HEAD, (1, 1), 1, F32, 40),
        (SPEC, (70, 0, 2), 70, F32, 40),
        (dataclasses.replace(SPEC, value_heads=4), (400, 133), 400, F32, 40),
        (ONE_HEAD, (3,), 3, BF16, 40),
    ],
)
def test_the_kernels(spec, counts, length, dtype, hidden):
    operands = random_operands(spec, counts, length, dtype, hidden)
    precision, tolerance = ("highest", 1e-5) if length == 1 else ("default", TF32_TOLERANCE)
    lowered = jax.jit(functools.partial(run, spec, precision=precision)).lower(operands)
    assert f"nvfp4_delta_{'step' if length == 1 else 'scan'}" in lowered.as_text()
    check(spec, operands, lowered.compile()(operands), tolerance)


@pytest.mark.gpu
def test_the_highest_precision_holds_for_a_prompt():
    operands = random_operands(SPEC, (20,), 20)
    check(SPEC, operands, run(SPEC, operands))


@pytest.mark.gpu
def test_a_token_that_is_not_finite_spoils_its_head_from_there_on():
    rng = np.random.default_rng(0)
    clean = [rng.uniform(-0.1, 0, (1, 40, 5, *size)).astype(F32) for size in ([128], [128], [128], [], [])]
    damaged, state = [array.copy() for array in clean], np.ones((1, 5, 128, 128), F32)
    for head, token in enumerate((3, 15, 16, 29)):  # One head each for k, v, the decay and beta.
        damaged[head + 1][0, token, head] = np.nan
    (right, _), (outputs, last) = (gated_delta_rule(*arrays, state) for arrays in (clean, damaged))
    spoiled = np.arange(40)[:, None] >= np.array([3, 15, 16, 29, 40])
    np.testing.assert_array_equal(outputs, np.where(spoiled[..., None], np.nan, right))
    np.testing.assert_array_equal(np.isnan(last).mean((0, 2, 3)), [1, 1, 1, 1, 0])


@pytest.mark.gpu
def test_the_kernels_at_odd_addresses():
    def step(arrays):
        return run(SPEC, operands | arrays)[2]

    def scan(arrays):
        return gated_delta_rule(*arrays, np.ones((1, 2, 128, 128), F32))[0]

    operands, rng = random_operands(SPEC, (1, 1), 1, BF16, 64), np.random.default_rng(0)
    sliced = {
        name: operands[name] for name in ("hidden", "projected", "a_weight", "conv_weight", "norm_gain")
    }
    tokens = [rng.uniform(-0.1, 0, (1, 32, 2, *size)).astype(F32) for size in ([128], [128], [128], [], [])]
    for function, arrays in ((step, sliced), (scan, tokens)):
        aligned, odd = run_at_offsets(
            function, (arrays,), lambda count: [(0,) * count, (1,) * count]
        ).values()
        assert error(odd, f64(aligned)) < 1e-3


def test_a_step_has_a_gradient():
    operands = random_operands(ONE_HEAD, (1,), 1)
    direction = np.random.default_rng(0).normal(size=operands["projected"].shape)

    def right_sum(distance):
        return expected(ONE_HEAD, operands | {"projected": operands["projected"] + distance * direction})[
            2
        ].sum()

    gradient = jax.grad(lambda x: run(ONE_HEAD, operands | {"projected": x})[2].sum())(operands["projected"])
    slope = (right_sum(1e-5) - right_sum(-1e-5)) / 2e-5
    np.testing.assert_allclose((f64(gradient) * direction).sum(), slope, rtol=1e-3)


def test_a_step_keeps_a_batch_split_over_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "batch")
    split, operands = jax.NamedSharding(mesh, jax.P("batch")), random_operands(ONE_HEAD, (1, 1), 1)
    results = run(ONE_HEAD, operands | {"state": jax.device_put(operands["state"], split)})
    check(ONE_HEAD, operands, results)
    assert results[0].sharding.is_equivalent_to(split, 4)
