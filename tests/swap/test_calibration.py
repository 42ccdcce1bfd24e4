"""Calibration of any NNX model."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo import MLP, TOLERANCE, D, Scanned, Unrolled, build, call, distance, normal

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


class Repeating(MLP):
    def __call__(self, x):
        return self.down(self.up(self.down(self.up(x)) * 3) * 5)


class Named(MLP):
    def __call__(self, batch):
        return super().__call__(batch["x"] if batch["name"].startswith("text") else -batch["x"])


class Branching(MLP):
    def __call__(self, x):
        return self.down(jax.lax.cond(jnp.abs(x).max() > jnp.abs(BATCHES[0]).max(), self.up, jnp.tanh, x))


class Looping(MLP):
    def __call__(self, x):
        body = lambda carry: (carry[0] + 1, 3 * self.up(carry[1]))  # noqa: E731
        return self.down(jax.lax.while_loop(lambda carry: carry[0] < 2, body, (0, x))[1])


class Uneven(Scanned):
    def __call__(self, x):
        for i in (0, 0, 0, 1):
            x = 3 * jax.tree.map(lambda leaf, i=i: leaf[i], self.layers).up(x)
        return x


class Sliced(MLP):
    def __call__(self, x):
        return super().__call__(x[: len(x) - jnp.isnan(x).sum()])


def largest_inputs(model, batches):
    """What each `Linear` of the dense model gets at most, by the first entry of its bias."""
    seen = {}

    def record(layer, x):
        key = float(layer.bias[0])
        seen[key] = max(seen.get(key, 0), np.abs(x).max())
        return stock(layer, x)

    stock = nnx.Linear.__call__
    with pytest.MonkeyPatch.context() as patch, jax.disable_jit():
        patch.setattr(nnx.Linear, "__call__", record)
        for batch in batches:
            model(batch)
    return seen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("memory", [1, 2**30])
@pytest.mark.parametrize("make", [MLP, Untraceable, Sliced, Named, Repeating, Branching, Looping, Uneven])
def test_every_batch_and_every_call_counts_for_every_layer(make, memory):
    model, batches = build(make), [BATCHES[0] / 10, BATCHES[1] * 10, BATCHES[2] / 10]
    if make is Named:
        batches = [{"x": x, "name": f"text {i}"} for i, x in enumerate(batches)]
    expected = largest_inputs(model, batches)
    report = quantize_model(model, calibration=iter(batches), calibration_memory=memory)
    assert ("cannot be traced" in report.note) == (make in (Untraceable, Sliced))
    assert {line.method for line in report.swapped if "never" not in line.note} == {"gptq"}
    recorded = {
        float(bias): 2688 * scale
        for _, layer in nnx.iter_modules(model)
        if is_quantized(layer) and layer.kernel.input_scale is not None
        for bias, scale in zip(np.ravel(layer.bias[..., 0]), np.ravel(layer.kernel.input_scale), strict=True)
    }
    assert recorded == pytest.approx(expected, rel=TOLERANCE)


def test_a_small_memory_still_beats_mse():
    expected, plain, calibrated = call(build(Unrolled), BATCHES[0]), build(Unrolled), build(Unrolled)
    quantize_model(plain)
    # No batch has enough rows alone.
    report = quantize_model(calibrated, calibration=BATCHES[1].reshape(-1, 16, D), calibration_memory=1)
    assert "16 groups" in report.note and "4 passes" in report.note
    assert distance(call(calibrated, BATCHES[0]), expected) < 0.8 * distance(
        call(plain, BATCHES[0]), expected
    )


def test_an_error_of_the_model_is_not_taken_for_one_of_tracing():
    calls = []

    class Broken(MLP):
        def __call__(self, x):
            calls.append(x)
            raise TypeError("a mistake")

    with pytest.raises(TypeError, match="a mistake"):
        quantize_model(build(Broken), calibration=BATCHES)
    assert len(calls) == 1


def test_an_endless_iterator_is_refused():
    with pytest.raises(ValueError, match="has not ended"):
        quantize_model(build(MLP), calibration=itertools.repeat(BATCHES[0]))


@pytest.mark.parametrize(("batches", "cause"), [([], "no batch"), ([BATCHES[0].at[3, 3].set(np.nan)], "NaN")])
def test_bad_batches_change_nothing(batches, cause):
    model = build(MLP)
    with pytest.raises(ValueError, match=cause):
        quantize_model(model, calibration=batches)
    assert not is_quantized(model.up) and not is_quantized(model.down)
