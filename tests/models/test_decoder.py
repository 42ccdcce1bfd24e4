"""The decoder's forward pass, and perplexity."""

import decoders
import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import logits, random_decoder, strict_modes

from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

IDS = np.array([[5, 9, 17, 3, 44, 20, 7, 1]], np.int32)


@pytest.fixture(scope="module")
def model():
    return random_decoder()


@pytest.mark.parametrize("unknown", [-100, 64])
def test_an_unknown_id_leaves_earlier_positions_alone(model, unknown):
    result = np.asarray(logits(model, np.where(np.arange(8) == 5, unknown, IDS)))
    np.testing.assert_array_equal(result[:, :5], logits(model, IDS)[:, :5])
    assert np.isnan(result[:, 5:]).all()


def test_an_unknown_id_leaves_the_gradients_of_earlier_positions_alone(model):
    gradient = jax.jit(jax.grad(lambda model, ids: model(ids)[:, :5].sum()))
    padded, plain = (
        jax.tree.leaves(gradient(model, ids)) for ids in (np.where(np.arange(8) < 5, IDS, -100), IDS)
    )
    for ours, theirs in zip(padded, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_an_overflow_reaches_later_positions_only():
    model = random_decoder()
    clean = np.asarray(logits(model, IDS))
    model.embed_tokens.embedding[...] = model.embed_tokens.embedding[...].at[IDS[0, 5]].set(np.inf)
    result = np.asarray(logits(model, IDS))
    np.testing.assert_array_equal(result[:, :5], clean[:, :5])
    assert np.isnan(result[:, 5:]).all()


@pytest.mark.parametrize(
    "changes",
    [decoders.SLIDING, decoders.DELTA_NET, decoders.LONGROPE],
    ids=["window", "DeltaNet", "LongRoPE"],
)
def test_a_masked_sequence_runs_as_if_its_padding_were_removed(changes):
    model, tokens = random_decoder(**changes), np.arange(20, 40)
    mask = np.zeros((3, 40), np.int32)
    mask[0, :20] = mask[1, 20:] = mask[2, ::2] = 1
    ids = np.array([[0], [-100], [9]]).repeat(40, 1)
    ids[mask == 1] = np.tile(tokens, 3)
    result = np.asarray(logits(model, ids, mask))
    np.testing.assert_allclose(result[mask == 1], np.tile(logits(model, tokens), (3, 1)), atol=1e-4)
    assert not result[mask == 0].any()
    with pytest.raises(ValueError, match="attention_mask"):
        model(ids, mask[0])


@pytest.mark.parametrize("name", ["llama3_ct_shards", "qwen3_moe_ct"])
def test_everything_runs_in_the_strict_modes_of_jax(name):
    expected = folders.expected(name)
    with strict_modes():
        model, ids = models.load(folders.CHECKPOINTS / name), jax.device_put(expected["input_ids"])
        tokens = models.generate(model, ids, 3, temperature=0.9, top_k=9, top_p=0.9, stop_tokens=())
        perplexity = models.evaluate(model, ids, model).perplexity
    assert model.dtype == jnp.bfloat16 and tokens.shape == (len(ids), 3)
    log_probabilities = np.asarray(jax.nn.log_softmax(expected["logits"][:, :-1]))
    chosen = np.take_along_axis(log_probabilities, expected["input_ids"][:, 1:, None], -1)
    assert np.log(perplexity) == pytest.approx(-chosen.mean(), 0.02)


def test_a_call_outside_jit_runs_in_the_strict_modes_of_jax(model):
    ids = jax.device_put(IDS)
    with strict_modes(), jax.default_matmul_precision("highest"):
        result = model(ids)
    np.testing.assert_allclose(result, logits(model, IDS), atol=1e-4)


def test_perplexity_is_that_of_the_logits(model):
    log_probabilities = np.asarray(jax.nn.log_softmax(logits(model, IDS)))[0]
    with jax.default_matmul_precision("highest"):
        result = models.evaluate(model, IDS, model)
    expected = np.exp(-log_probabilities[np.arange(7), IDS[0, 1:]].mean())
    assert (result.predictions, result.kl_divergence) == (7, 0)
    assert result.perplexity == result.reference_perplexity == pytest.approx(expected, 1e-4)


def test_a_perplexity_that_is_not_finite_is_an_error(tmp_path):
    sound, damaged = models.load(folders.DENSE), models.load(decoders.damaged_copy(tmp_path))
    with pytest.raises(FloatingPointError, match="model's perplexity"):
        models.evaluate(damaged, IDS)
    with pytest.raises(FloatingPointError, match="reference's perplexity"):
        models.evaluate(sound, IDS, damaged)
    with pytest.raises(ValueError, match="must lie in"):
        models.evaluate(sound, np.array([[4, -100]]))


def test_an_expert_that_calibration_never_reached_costs_no_other_its_input_scale(tmp_path):
    folder = folders.copy("qwen3_moe_modelopt", tmp_path)
    tensors = folders.read_raw(folder)
    names = [f"model.layers.1.mlp.experts.{i}.down_proj.input_scale" for i in range(4)]
    for name, scale in zip(names, [0.5, 0, 2, 1], strict=True):
        tensors[name][...] = scale
    folders.write_raw(folder, tensors)
    kernel = models.load(folder, dtype=jnp.float32).layers[1].mlp.experts.down_proj.kernel
    np.testing.assert_array_equal(kernel.input_scale, [0.5, 2, 2, 1])


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "mamba"},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"hidden_act": "relu2"},
        {"is_causal": False},
        {"per_layer_config": {"1": {"head_dim": 8}}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(setting):
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        models.Config.from_dict(decoders.LLAMA | setting)
