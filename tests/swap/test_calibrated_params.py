"""Calibration of any function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from meshes import mesh_of, place
from rewriting import normal

import jax_nvfp4 as nvfp4

D = 32
# Inputs that lie mostly in a few directions, as real activations do.
MIXING = normal(D, D, seed=9) * jnp.geomspace(30, 0.3, D)[:, None]
BATCHES = [normal(128, D, seed=seed) @ MIXING for seed in range(4)]


def fused(w, x):
    return jnp.concatenate([x @ part for part in jnp.split(w, [8], axis=1)], axis=1)


def repeated(w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + x * c[0] @ w), (0, x))[1] - x


CASES = {
    "an einsum with a bias": (
        (D, 4, 8),
        lambda w, x: jax.jit(jnp.einsum, static_argnums=0)("td,dhk->thk", x, w) + 1e-3,
    ),
    "scan": ((D, 2, D), lambda w, x: lax.map(jax.checkpoint(lambda w: x @ w), w.swapaxes(0, 1))),
    "a batch axis": ((2, D, D), lambda w, x: jnp.einsum("etd,edf->etf", x.reshape(2, 64, D), w)),
    "slices of N": ((D, D), fused),
    "ragged_dot": ((2, D, D), lambda w, x: lax.ragged_dot(x, w, jnp.array([60, 68]))),
    "gathered experts": (
        (2, 2, D, D),
        lambda w, x: lax.map(lambda w: jnp.einsum("td,tdf->tf", x, w[(x[:, 0] > 0) * 1]), w.swapaxes(0, 1)),
    ),
    "cond": ((D, D), lambda w, x: lax.cond(x[0, 0] < 1e9, lambda: x @ w, lambda: x)),
    "while": ((D, D), repeated),
    "a tied table": ((D, D), lambda w, x: (x + 1e-3 * w[jnp.arange(128) % D]) @ w.T),
}


@pytest.mark.parametrize("case", CASES)
def test_calibration_beats_mse_on_unseen_inputs(case):
    shape, fn = CASES[case]
    w, unseen = normal(*shape), BATCHES[0]
    plain, _ = nvfp4.quantize_params(fn, w, unseen)
    calibrated, report = nvfp4.quantize_params(fn, w, unseen, calibration=iter(BATCHES[1:]))
    errors = [
        jnp.linalg.norm((nvfp4.accept_packed(fn)(p, unseen) - fn(w, unseen)).ravel())
        for p in (plain, calibrated)
    ]
    assert errors[1] < 0.8 * errors[0]
    assert [line.method for line in report.swapped] == ["gptq"]
    assert jax.tree.structure(calibrated) == jax.tree.structure(plain)


def top_2(w, x):
    chosen = jnp.stack([(x[:, 0] > 0) * 1, jnp.full(len(x), 2)], 1)
    y = jnp.einsum("td,tkdf->tkf", x, w[chosen])
    return y[:, 0] - y[:, 1]


EXPERTS = {
    "ragged_dot": ((2, D, D), CASES["ragged_dot"][1]),
    "scanned": ((2, 2, D, D), lambda w, x: lax.map(lambda w: CASES["ragged_dot"][1](w, x), w).sum(0)),
    "top-2": ((3, D, D), top_2),
    "top-2 of half the columns": ((3, D, 2 * D), lambda w, x: top_2(w[..., D:], x)),
}


@pytest.mark.parametrize("case", EXPERTS)
def test_every_expert_and_the_layer_after_them_are_calibrated(case):
    shape, experts = EXPERTS[case]

    def fn(params, x):
        return experts(params["experts"], x) @ params["next"]

    params, unseen = {"experts": normal(*shape), "next": normal(D, D, seed=1)}, BATCHES[0]
    plain, _ = nvfp4.quantize_params(fn, params, unseen)
    calibrated, report = nvfp4.quantize_params(fn, params, calibration=BATCHES[1:])
    assert [(line.method, line.note) for line in report.swapped] == [("gptq", "")] * 2
    errors = [
        jnp.linalg.norm(nvfp4.accept_packed(fn)(p, unseen) - fn(params, unseen)) for p in (plain, calibrated)
    ]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("chosen", [[2, 0, 1], [0, 2, 1], [2, 1], [1, 0, 1, 2]], ids=str)
def test_gathered_groups_are_calibrated_like_the_same_rows_sorted_by_expert(chosen, stacked):
    chosen, size = np.array(chosen), 30  # The last rows are in no group.
    order = np.argsort(np.append(chosen.repeat(size), [3] * (128 - size * len(chosen))), stable=True)

    def gathered(w, x):
        return lax.ragged_dot(x, w[chosen], jnp.full(len(chosen), size))

    def sorted_by_expert(w, x):
        return lax.ragged_dot(x[order], w, size * np.bincount(chosen, minlength=3))[np.argsort(order)]

    def calibrated(experts):
        def fn(params, x):
            w = params["experts"]
            return (lax.map(lambda w: experts(w, x), w).sum(0) if stacked else experts(w, x)) @ params["next"]

        params = {"experts": normal(*[2] * stacked, 3, D, D), "next": normal(D, D, seed=1)}
        packed, report = nvfp4.quantize_params(fn, params, calibration=BATCHES)
        assert [line.method for line in report.swapped] == ["gptq"] * 2
        return jax.tree.leaves(packed)

    for ours, expected in zip(calibrated(gathered), calibrated(sorted_by_expert), strict=True):
        assert np.mean(ours == expected) > 0.98


def test_batches_are_tuples_of_arguments_and_the_first_is_the_example():
    def fn(params, x, mode):
        return x @ params[mode] + x[:, :16] @ params["sliced"][:16]

    params = {name: normal(D, D, seed=seed) for seed, name in enumerate(["a", "b", "sliced"])}
    _, report = nvfp4.quantize_params(fn, params, calibration=[(x, "a") for x in BATCHES])
    assert {line.path: line.method for line in report.layers} == {"a": "gptq", "b": None, "sliced": "mse"}
    assert "4 batches" in report.note and "never reached" in report.layers[2].note


def test_arrays_on_explicit_axes_need_no_ambient_mesh():
    mesh, w = mesh_of("explicit"), normal(D, D)
    batches = [place(x, mesh, None, None) for x in BATCHES]
    sharded, _ = nvfp4.quantize_params(lambda w, x: x @ w, place(w, mesh, None, "model"), calibration=batches)
    whole, _ = nvfp4.quantize_params(lambda w, x: x @ w, w, calibration=BATCHES)
    np.testing.assert_array_equal(nvfp4.dequantize_params(sharded), nvfp4.dequantize_params(whole))
