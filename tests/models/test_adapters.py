"""PEFT folders: reading, writing and merging."""

import shutil

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import FAMILIES, logits
from flax import nnx
from oracle import error
from safetensors.numpy import load_file, save_file

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.cli import main

PEFT = folders.CHECKPOINTS.parent / "peft"
ADAPTER, WEIGHTS, CONFIG = PEFT / "llama", "adapter_model.safetensors", "adapter_config.json"
IDS = np.arange(3, 11)
BLOCK = "base_model.model.model.layers.1."


def load(base, adapter=None, **options):
    return models.load(base, adapter=adapter, dtype=jnp.float32, **options)


def edited(parent, tensors=None, **settings):
    """Copies PEFT's adapter, with changes. `None` removes a tensor."""
    folder = shutil.copytree(ADAPTER, parent / "edited")
    folders.edit_json(folder / CONFIG, **settings)
    changed = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({name: value for name, value in changed.items() if value is not None}, folder / WEIGHTS)
    return folder


def randomize(model):
    random = np.random.default_rng(0)
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda a: np.float32(random.normal(0, 0.05, a.shape)), state))


def test_pefts_adapter_gives_pefts_logits_and_is_saved_again(tmp_path):
    expected, model = np.load(PEFT / "logits.npy"), load(folders.DENSE, ADAPTER)
    assert error(logits(model, IDS), expected) < 1e-4
    models.save_adapter(model, tmp_path)
    saved, original = load_file(tmp_path / WEIGHTS), load_file(ADAPTER / WEIGHTS)
    assert saved.keys() == original.keys() and all((saved[n] == original[n]).all() for n in saved)
    again = load(folders.DENSE, tmp_path, fuse=False)
    assert {line.method for line in nnx4.merge_lora(again).layers} == {"dense"}
    assert error(logits(again, IDS), expected) < 1e-4


def test_a_trained_adapter_comes_back_and_other_files_stay(tmp_path):
    model = load(folders.MODELOPT)
    nnx4.add_lora(model, 2, alpha=5, include=["layers.0.mlp", "layers.1.self_attn.k_proj"], rngs=nnx.Rngs(0))
    randomize(model)
    model.norm.scale[...] *= 2
    (tmp_path / "notes").write_text("mine")
    models.save_adapter(model, tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        models.save_adapter(model, tmp_path)
    models.save_adapter(model, tmp_path, modules_to_save=["norm"], overwrite=True)
    assert sorted(folders.files_in(tmp_path)) == [CONFIG, WEIGHTS, "notes"]
    assert error(logits(load(folders.MODELOPT, tmp_path), IDS), logits(model, IDS)) < 1e-4

    load(folders.DENSE, tmp_path)  # The model that it was quantized from.
    other = folders.copy("llama_source_bf16", tmp_path)
    tensors = folders.read_raw(other)
    tensors["model.layers.1.input_layernorm.weight"][0] += 1
    folders.write_raw(other, tensors)
    with pytest.raises(CheckpointError, match="made for another model"):
        load(other, tmp_path)


@pytest.mark.parametrize("copied", ["lm_head", "model.embed_tokens"])
def test_saving_one_end_of_a_tied_model_leaves_the_other(tmp_path, copied):
    base = folders.copy("llama_source_bf16", tmp_path)
    tensors = folders.read_raw(base)
    del tensors["lm_head.weight"]
    folders.write_raw(base, tensors)
    folders.edit_json(base / "config.json", tie_word_embeddings=True)
    old = np.float32(tensors["model.embed_tokens.weight"])
    modules = ["post_attention_layernorm", copied]
    model = load(
        base, edited(tmp_path, {f"base_model.model.{copied}.weight": 2 * old}, modules_to_save=modules)
    )
    ends = {"lm_head": model.lm_head.kernel[...].T, "model.embed_tokens": model.embed_tokens.embedding[...]}
    for name, value in ends.items():
        np.testing.assert_array_equal(value, 2 * old if name == copied else old)


ONES = np.ones((2, 128), np.float32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"rank_pattern": {}}, "gives it rank 2"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"layers_to_transform": [0]}, "does not select"),
        ({"layers_to_transform": None}, "no tensor for model.layers.0"),
        ({"tensors": {f"{BLOCK}mlp.up_proj.lora_B.weight": None}}, "lacks its other factor"),
        ({"tensors": {f"{BLOCK}mlp.up_proj.lora_A.weight": ONES[:, :64].copy()}}, "made for another"),
        ({"tensors": {f"{BLOCK}mlp.fc1.lora_A.weight": ONES}}, "fc1.* made for another"),
        ({"tensors": {f"{BLOCK}mlp.up_proj.lora_A.weight": ONES * np.nan}}, "NaN"),
        ({"tensors": {f"{BLOCK}mlp.experts.0.up_proj.lora_A.weight": ONES}}, "made for another"),
        ({"tensors": {"base_model.model.model.embed_tokens.lora_embedding_A": ONES}}, "not implemented"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(folders.DENSE, edited(tmp_path, **changes))


def test_a_wrappers_layers_get_their_whole_names(tmp_path):
    model = load(FAMILIES / "gemma4_e_modelopt")
    nnx4.add_lora(model, 2, include="layers.0.self_attn.q_proj", rngs=nnx.Rngs(0))
    models.save_adapter(model, tmp_path)
    targets = folders.read_json(tmp_path / CONFIG)["target_modules"]
    assert targets == ["model.language_model.layers.0.self_attn.q_proj"]


@pytest.mark.parametrize("base", [folders.DENSE, folders.MODELOPT], ids=["dense", "nvfp4"])
def test_quantize_merges_a_small_update(tmp_path, base):
    name, norm = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.post_attention_layernorm.weight"
    factors = load_file(ADAPTER / WEIGHTS)
    others = {key: None for key in factors if "lora_" in key and "q_proj" not in key}
    adapter = edited(tmp_path, others, target_modules=["q_proj"], lora_alpha=0.3)
    update = 0.3 / 2**0.5 * np.matmul(*(factors[f"{BLOCK}self_attn.q_proj.lora_{f}.weight"] for f in "BA"))
    options, unmerged = [], base
    if base == folders.DENSE:
        options, unmerged = ["--exclude", "mlp"], tmp_path / "plain"
        models.quantize_checkpoint(base, unmerged, exclude="mlp")
    assert main(["quantize", str(base), str(tmp_path / "out"), "--adapter", str(adapter), *options]) == 0
    old, new = (nvfp4.load_checkpoint(folder) for folder in (unmerged, tmp_path / "out"))
    change = nvfp4.dequantize(new[name], jnp.float32) - nvfp4.dequantize(old[name], jnp.float32)
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.15)
    assert (new[norm] == factors[f"base_model.model.{norm}"].astype(jnp.bfloat16)).all()
    folders.assert_same_leaves(*(tensors[name.replace("q_", "k_")] for tensors in (new, old)))


@pytest.mark.parametrize(
    "command", [["generate", "--prompt=Hi"], ["chat"], ["perplexity", f"--text={__file__}"]]
)
def test_commands_load_the_adapter(tmp_path, capsys, command):
    base = folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path))
    assert main([*command, str(base), "--adapter", str(edited(tmp_path, use_dora=True))]) == 1
    assert "use_dora" in capsys.readouterr().err
