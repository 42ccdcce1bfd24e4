"""Sliding windows and DeltaNet's state, and the memory of long sequences."""

import decoders
import jax
import numpy as np
import pytest
from decoders import assert_greedy, greedy, logits, random_decoder

from jax_nvfp4 import models
from jax_nvfp4.models._delta_rule import gated_delta_rule
from jax_nvfp4.models._programs import Request, programs_of


def tokens(*lengths):
    return [np.random.default_rng(length).integers(64, size=length) for length in lengths]


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        (decoders.SLIDING, (150, 66, 2)),
        (decoders.SLIDING | {"sliding_window": 100, "num_hidden_layers": 1}, (530, 97)),
        (decoders.DELTA_NET, (150, 66, 2)),
        (decoders.LONGROPE, (40, 28, 25)),
    ],
    ids=["window", "window in long chunks", "DeltaNet", "LongRoPE"],
)
def test_generation_equals_reading_each_sequence_whole(changes, lengths):
    model, prompts = random_decoder(**changes), tokens(*lengths)
    assert_greedy(model, prompts, greedy(model, prompts, 12))


@pytest.mark.parametrize("changes", [decoders.SLIDING, decoders.DELTA_NET], ids=["window", "DeltaNet"])
def test_the_cache_does_not_grow_with_the_sequence(changes):
    config = models.Config.from_dict(decoders.LLAMA | changes)
    short, long = (jax.eval_shape(lambda n=n: config.empty_cache(0, 1, n, "float32")) for n in (320, 10**5))
    assert short == long


def test_a_window_reaches_back_exactly_its_length():
    model, [ids] = random_decoder(**decoders.SLIDING, num_hidden_layers=1), tokens(600)
    other = np.where(np.arange(600) == 509, 63 - ids, ids)
    differs = (np.asarray(logits(model, ids)) != np.asarray(logits(model, other))).any(-1)
    np.testing.assert_array_equal(np.flatnonzero(differs), range(509, 509 + 7))


@pytest.mark.parametrize("changes", [{}, decoders.DELTA_NET], ids=["attention", "DeltaNet"])
def test_the_memory_of_training_is_linear_in_the_length(changes):
    model = random_decoder(**changes, num_hidden_layers=1)
    gradient = jax.jit(jax.grad(lambda model, ids: model(ids).sum()))
    short, long = (
        gradient.lower(model, np.zeros(length, np.int32)).compile().memory_analysis().temp_size_in_bytes
        for length in (400, 4000)
    )
    assert long < 15 * short


def test_the_scratch_memory_of_reading_a_prompt_is_at_most_linear():
    programs, weights = programs_of(random_decoder(num_hidden_layers=1))
    short, long = (
        programs.prefill.lower(weights, Request.of(tokens(length), 8), None).compile().memory_analysis()
        for length in (4000, 40_000)
    )
    assert 0 < long.temp_size_in_bytes < 15 * short.temp_size_in_bytes


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_chunked_delta_rule_is_the_recurrence(spoiled):
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(3, 1, 150, 2, 8))
    k[:, 20:100] = k[:, 20:21]  # Equal keys that never decay are the hardest case for the solve.
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    log_decay, beta = -rng.exponential([0, 20], (1, 150, 2)), rng.uniform(0.5, 1, (1, 150, 2))
    v[0, 70, 0] = np.nan if spoiled else 1
    start = state = rng.normal(size=(1, 2, 8, 8))
    expected = []
    for t in range(150):
        state = state * np.exp(log_decay[:, t])[..., None, None]
        update = beta[:, t, :, None] * (v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + np.einsum("bhk,bhv->bhkv", k[:, t], update)
        expected.append(np.einsum("bhkv,bhk->bhv", state, q[:, t]))

    with jax.default_matmul_precision("highest"):
        outputs, last = gated_delta_rule(*(x.astype(np.float32) for x in (q, k, v, log_decay, beta, start)))
    np.testing.assert_allclose(outputs, np.stack(expected, 1), atol=2e-5)
    np.testing.assert_allclose(last, state, atol=2e-5)
