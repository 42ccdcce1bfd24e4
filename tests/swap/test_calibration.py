"""Calibration of any NNX model."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo import MLP, D, Scanned, Unrolled, build, call, distance, normal

from jax_nvfp4.nnx import DenseExperts, is_quantized, quantize_model

# Inputs that lie mostly in a few directions, as real activations do.
MIXING = normal(D, D, seed=9) * jnp.geomspace(1, 0.01, D)[:, None]
BATCHES = [normal(256, D, seed=seed) @ MIXING for seed in range(4)]


def errors(make):
    """On a batch that calibration never saw: that of mse, that of calibration, and the latter's report."""
    expected, plain, calibrated = call(build(make), BATCHES[0]), build(make), build(make)
    quantize_model(plain)
    report = quantize_model(calibrated, calibration=iter(BATCHES[1:]))
    return *(distance(call(model, BATCHES[0]), expected) for model in (plain, calibrated)), report


class Routed(nnx.Module):
    def __init__(self, rngs):
        self.experts = DenseExperts(3, D, D, rngs=rngs)
        self.unused = nnx.Linear(D, D, rngs=rngs)

    def __call__(self, x):
        return self.experts(x, jnp.array([156, 0, 100]))


class Untraceable(MLP):
    def __call__(self, x):
        return super().__call__(x if float(x[0, 0]) < 1e9 else -x)


@pytest.mark.parametrize("make", [Unrolled, Scanned])
def test_calibration_beats_mse_on_unseen_inputs(make):
    plain, calibrated, report = errors(make)
    assert calibrated < 0.8 * plain
    assert {line.method for line in report.swapped} == {"gptq"}


def test_what_got_no_data_falls_back_and_is_reported():
    plain, calibrated, report = errors(Routed)
    experts, unused = report.swapped
    assert calibrated < 0.8 * plain
    assert (experts.method, unused.method) == ("gptq", "mse")
    assert "mse for 1 of its 3" in experts.note and "never reached" in unused.note

    few = quantize_model(build(MLP), calibration=[BATCHES[0][:8]])
    assert all(line.method == "mse" and "too little" in line.note for line in few.swapped)


def test_the_input_scale_is_recorded_even_where_the_model_cannot_be_traced():
    model = build(Untraceable)
    assert "cannot be traced" in quantize_model(model, calibration=BATCHES, quantize_x="static").note
    np.testing.assert_allclose(model.up.kernel.input_scale, np.abs(BATCHES).max() / 2688, rtol=1e-6)


def test_batches_past_the_memory_bound_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="only the first 1 batches"):
        quantize_model(build(MLP), calibration=BATCHES, calibration_memory=1)


@pytest.mark.parametrize(("batches", "cause"), [([], "no batch"), ([BATCHES[0].at[3, 3].set(np.nan)], "NaN")])
def test_bad_batches_change_nothing(batches, cause):
    model = build(MLP)
    with pytest.raises(ValueError, match=cause):
        quantize_model(model, calibration=batches)
    assert not is_quantized(model.up) and not is_quantized(model.down)
