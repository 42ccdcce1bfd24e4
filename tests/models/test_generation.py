"""Generation with the KV cache, against the plain forward pass."""

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
        logits = np.asarray(jax.jit(lambda model: model(whole))(reference))
    for prompt, new, rows in zip(PROMPTS, tokens, logits, strict=True):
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


@pytest.mark.parametrize(
    ("prompt", "count", "cause"), [([], 4, "one or more"), ([256], 4, "must lie in"), ([1], 10**9, "context")]
)
def test_bad_prompts(llama, prompt, count, cause):
    with pytest.raises(ValueError, match=cause):
        models.generate(llama, prompt, count)
