"""Generation with the KV cache, against the plain forward pass."""

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import greedy, logits, random_decoder

from jax_nvfp4 import models

PROMPTS = [[5, 90, 17, 3, 44, 120, 9], [77, 2]]


@pytest.fixture(scope="module")
def llama():
    return models.load(folders.MODELOPT, dtype=jnp.float32)


@pytest.mark.parametrize("name", ["llama_modelopt_nvfp4", "qwen3_moe_ct"])
def test_each_token_is_the_likeliest_of_the_specification(name):
    tokens = models.generate(
        models.load(folders.CHECKPOINTS / name, dtype=jnp.float32), PROMPTS, 19, stop_tokens=()
    )
    assert tokens.shape == (2, 19)
    whole = np.array([[*prompt, *new, *[0] * 7][:26] for prompt, new in zip(PROMPTS, tokens, strict=True)])
    with jax.default_device("cpu"):
        reference = models.load(folders.CHECKPOINTS / name, dtype=jnp.float32)
        scores = np.asarray(jax.jit(lambda model: model(whole))(reference))
    for prompt, new, rows in zip(PROMPTS, tokens, scores, strict=True):
        rows = rows[len(prompt) - 1 :][:19]
        assert (rows.max(-1) - rows[np.arange(19), new] < 0.01 * rows.std()).all()


def test_a_sequence_ends_at_its_stop_token(llama):
    tokens = models.generate(llama, PROMPTS, 19, stop_tokens=())
    stopped = models.generate(llama, PROMPTS, 19, stop_tokens=[tokens[0, 0], tokens[1, 3]])
    assert stopped.shape[1] <= 4 and (stopped[0] == tokens[0, 0]).all()
    np.testing.assert_array_equal(stopped[1], tokens[1, : stopped.shape[1]])


def test_sampling_follows_its_seed(llama):
    first, again, other = (
        models.generate(llama, PROMPTS[0], 8, temperature=1.0, top_k=50, seed=s, stop_tokens=())
        for s in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist()


def test_all_64_bits_of_the_seed_count(llama):
    low, high = (
        models.generate(llama, PROMPTS[0], 8, temperature=1.0, top_k=50, seed=s) for s in (1, 2**32 + 1)
    )
    assert low.tolist() != high.tolist()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 6),
        ({"top_k": 3}, 3),
        ({"top_p": 0.6}, 2),
        ({"top_p": 0.01}, 1),
        ({"top_k": 3, "top_p": 0.8}, 2),
        ({"min_p": 0.15}, 4),
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_truncated_distribution(options, kept):
    chances, order = np.array([0.45, 0.25, 0.12, 0.08, 0.06, 0.04]), np.array([4, 1, 5, 0, 3, 2])
    model = random_decoder(vocab_size=6, num_hidden_layers=1)
    # With a norm that keeps one feature, the head's row for it sets the distribution at temperature 2.
    model.norm.scale[...] = jnp.eye(32)[0]
    model.lm_head.kernel[...] = jnp.ones((32, 6))
    row = 2 * np.log(chances[order]) / logits(model, np.array([1]))[0, 0]
    model.lm_head.kernel[...] = jnp.tile(row, (32, 1))

    drawn = models.generate(model, [[1]] * 1000, 1, temperature=2.0, **options)
    expected = np.where(order < kept, chances[order], 0) / chances[:kept].sum()
    observed = np.bincount(drawn[:, 0], minlength=6) / 1000
    np.testing.assert_array_equal(observed > 0, expected > 0)
    np.testing.assert_allclose(observed, expected, atol=0.05)


def test_the_repetition_penalty_counts_the_prompt_and_the_new_tokens():
    model, prompts = random_decoder(), [[3, 9, 27, 17], [5]]
    tokens = greedy(model, prompts, 30, repetition_penalty=1.5)
    assert (tokens != greedy(model, prompts, 30)).any()
    for prompt, new in zip(prompts, tokens, strict=True):
        whole = np.array([*prompt, *new, 0, 0, 0])[:34]
        scores = np.array(logits(model, whole))
        for end, token in enumerate(new, len(prompt)):
            row, seen = scores[end - 1], np.unique(whole[:end])
            row[seen] = np.minimum(row[seen] / 1.5, row[seen] * 1.5)
            assert token == row.argmax()


def test_twenty_varied_requests_compile_at_most_twelve_programs(caplog):
    model, rng = random_decoder(num_hidden_layers=1, hidden_size=16), np.random.default_rng(0)
    with jax.log_compiles():
        for i, length in enumerate(np.linspace(40, 750, 20, dtype=int)):
            options = {
                "temperature": i % 3 * 0.4,
                "top_k": [None, 5 + i][i % 2],
                "top_p": 1 - i / 50,
                "seed": i,
            }
            models.generate(model, rng.integers(64, size=length), int(rng.integers(8, 256)), **options)
    assert 2 < sum(message.startswith("Compiling") for message in caplog.messages) <= 12


def test_prompts_of_several_chunks():
    model, rng = random_decoder(max_position_embeddings=4096), np.random.default_rng(0)
    prompts = [rng.integers(64, size=length) for length in (2100, 1030, 3)]
    with jax.default_matmul_precision("highest"):
        tokens = models.generate(model, prompts, 6)
    for prompt, new in zip(prompts, tokens, strict=True):
        whole = np.pad(np.concatenate([prompt, new]), (0, 2100 - len(prompt)))
        np.testing.assert_array_equal(new, logits(model, whole)[len(prompt) - 1 :][:6].argmax(-1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": []}, "one or more"),
        ({"prompts": [256]}, "must lie in"),
        ({"max_new_tokens": 10**9}, "context"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"stop_tokens": "</s>"}, "stop_tokens"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens"),
        ({"stop_tokens": 2}, "stop_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"top_k": 0.9}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"temperature": np.nan}, "temperature"),
    ],
    ids=str,
)
def test_bad_requests_are_refused_before_the_first_step(llama, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        models.stream(llama, **{"prompts": [1], "max_new_tokens": 4} | arguments)
