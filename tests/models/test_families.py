"""Each family gives transformers' results, from either generation of its config."""

import dataclasses
import json
import shutil

import decoders
import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import FAMILIES, greedy, logits
from flax import nnx

from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

NAMES = [
    *("gemma3_ct", "gemma4_ct", "gemma4_e_modelopt", "gemma4_moe_modelopt", "mistral_ct"),
    *("phi3_longrope_ct", "phi3_modelopt", "qwen2_modelopt", "qwen3_5_modelopt", "qwen3_5_moe_ct"),
]


def assert_same_weights(ours, theirs):
    for first, second in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_logits_and_greedy_tokens(name, device):
    with jax.default_device(device):
        model, expected = models.load(FAMILIES / name, dtype=jnp.float32), decoders.expected(name)
        first, second = expected["input_ids"]
        np.testing.assert_allclose(logits(model, first), expected["logits"], atol=1e-4, rtol=0)
        np.testing.assert_array_equal(greedy(model, [first[:20], second], 12)[0], expected["greedy_ids"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_logits_in_float16_from_chunks_and_then_single_tokens(name):
    model, expected = models.load(FAMILIES / name, dtype=jnp.float16), decoders.expected(name)
    ids = expected["input_ids"][:1].astype(np.int32)

    @jax.jit
    def read(model, cache, part):
        hidden, cache = model.hidden_states(part, cache, np.int32([ids.shape[1]]))
        return model.logits(hidden[0]), cache

    cache, parts = models.Cache.empty(model.config, 1, 96, model.dtype), []
    for part in np.split(ids, [16, *range(32, ids.shape[1])], axis=1):
        scores, cache = read(model, cache, part)
        parts.append(scores)
    errors = np.linalg.norm(np.concatenate(parts) - expected["logits"], axis=-1)
    # Rounding can send a token to another expert.
    assert np.quantile(errors / np.linalg.norm(expected["logits"], axis=-1), 0.9) < 0.02


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_traces_in_the_strict_modes_of_jax(name):
    config = models.Config.from_dict(json.loads((FAMILIES / name / "config.json").read_text()))

    def run(ids):
        model = models.Decoder(config, rngs=nnx.Rngs(0))
        cache = models.Cache.empty(config, len(ids), 64, model.dtype)
        return model(ids, ids), cache, model.hidden_states(ids[:, :1], model.hidden_states(ids, cache)[1])

    with decoders.strict_modes():
        scores, empty, (hidden, filled) = jax.eval_shape(run, jax.ShapeDtypeStruct((2, 30), jnp.int32))
    assert (scores.dtype, hidden.dtype) == (jnp.float32, jnp.bfloat16) and filled == empty


@pytest.mark.parametrize("name", ["gemma4_e_modelopt", "qwen3_5_modelopt"])
def test_on_a_mesh_with_the_projections_apart(name):
    mesh, expected = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "model"), decoders.expected(name)
    model = models.load(FAMILIES / name, dtype=jnp.float32, mesh=mesh)
    np.testing.assert_allclose(logits(model, expected["input_ids"][0]), expected["logits"], atol=1e-4, rtol=0)


def config_of(name, **changes):
    """Reads a family's config with changes to its text model. A change to `...` removes the key."""
    content = json.loads((FAMILIES / name / "config.json").read_text())
    text = content.get("text_config", content)
    text |= changes
    for key in (key for key, value in changes.items() if value is ...):
        del text[key]
    return dataclasses.replace(models.Config.from_dict(content), source="")


LONGROPE = json.loads((FAMILIES / "phi3_longrope_ct" / "config.json").read_text())["rope_parameters"]
OLDER_KEYS = {
    "gemma3_ct": {
        "rope_parameters": ...,
        "rope_theta": 50000.0,
        "rope_local_base_freq": 1000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "layer_types": ...,
        "sliding_window_pattern": 3,
        "tie_word_embeddings": ...,
    },
    "gemma4_ct": {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1},
    "gemma4_e_modelopt": {"per_layer_config": {"01": {"head_dim": 32}, "03": {"head_dim": 32}}},
    "phi3_longrope_ct": {
        "rope_parameters": ...,
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su"} | {key: LONGROPE[key] for key in ("short_factor", "long_factor")},
    },
    "qwen2_modelopt": {"rope_parameters": ..., "rope_theta": 5000.0, "layer_types": ..., "sliding_window": 9},
    "qwen3_5_modelopt": {
        "layer_types": ...,
        "full_attention_interval": 3,
        "rope_parameters": {"rope_theta": 5000},
    },
}


@pytest.mark.parametrize("name", OLDER_KEYS)
def test_other_spellings_of_a_config(name):
    assert config_of(name, **OLDER_KEYS[name]) == config_of(name)


def test_qwen2_slides_from_max_window_layers_on():
    config = config_of(
        "qwen2_modelopt", layer_types=..., use_sliding_window=True, sliding_window=9, max_window_layers=1
    )
    assert [config.attention(i).window for i in range(2)] == [None, 9]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_ct", "attn_logit_softcapping", 50.0),
        ("gemma3_ct", "use_bidirectional_attention", True),
        ("gemma3_ct", "rope_parameters", {"rope_theta": 10.0}),
        ("gemma4_ct", "use_bidirectional_attention", "all"),
        ("gemma4_ct", "per_layer_config", {"2": {"sliding_window": 8}}),
        ("gemma4_ct", "num_kv_shared_layers", 1),
        ("gemma4_ct", "model_type", "gemma3n_text"),
        ("mistral_ct", "partial_rotary_factor", 0.5),
        ("phi3_longrope_ct", "rope_parameters", LONGROPE | {"long_factor": [1.0]}),
        ("qwen2_modelopt", "layer_types", ["full_attention", "linear_attention"]),
        ("qwen3_5_modelopt", "attn_output_gate", False),
        ("qwen3_5_moe_ct", "mlp_only_layers", [0]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value):
    with pytest.raises(CheckpointError, match="long_factor" if name.startswith("phi3") else key):
        config_of(name, **{key: value})


def test_a_wrapper_with_the_older_tensor_names(tmp_path):
    folder = shutil.copytree(FAMILIES / "mistral_ct", tmp_path / "wrapped")
    text = json.loads((folder / "config.json").read_text())
    wrapper = {
        "model_type": "mistral3",
        "quantization_config": text.pop("quantization_config"),
        "eos_token_id": 7,
    }
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    tensors = {f"language_model.{name}": value for name, value in folders.read_raw(folder).items()}
    folders.write_raw(folder, tensors | {"vision_tower.ln_pre.weight": np.ones(4, np.float32)})
    model = models.load(folder)
    assert_same_weights(model, models.load(FAMILIES / "mistral_ct"))
    assert {*model.config.stop_tokens} == {1, 7}


def test_only_tensors_that_text_does_not_need_may_stay_unused(tmp_path):
    folder = shutil.copytree(FAMILIES / "gemma4_e_modelopt", tmp_path / "larger")
    unneeded = [
        "mtp.fc.weight",
        "model.audio_tower.proj.weight",
        "model.language_model.layers.2.self_attn.k_norm.weight",
    ]
    tensors = folders.read_raw(folder) | dict.fromkeys(unneeded, np.ones(16, np.float32))
    folders.write_raw(folder, tensors)
    assert_same_weights(models.load(folder), models.load(FAMILIES / "gemma4_e_modelopt"))
    folders.write_raw(
        folder, tensors | {"model.language_model.layers.1.self_attn.v_norm.weight": tensors[unneeded[0]]}
    )
    with pytest.raises(CheckpointError, match="v_norm"):
        models.load(folder)
