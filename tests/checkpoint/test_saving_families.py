"""Saving and quantizing each model family, with what its decoder does not hold."""

import re
import shutil

import folders
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import FAMILIES
from oracle import same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("error:.*serving engines")

NAMES = sorted(path.name for path in FAMILIES.iterdir() if path.is_dir())
FORMATS = ["modelopt", "compressed-tensors"]


def kinds(folder):
    return {name: type(value) for name, value in nvfp4.load_checkpoint(folder).items() if value.ndim > 1}


def dense_copy(name, folder):
    tensors = {
        name: nvfp4.dequantize(value) if isinstance(value, nvfp4.NVFP4Array) else value
        for name, value in nvfp4.load_checkpoint(FAMILIES / name).items()
    }
    nvfp4.save_checkpoint(folder, tensors, folders.read_json(FAMILIES / name / "config.json"))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_decoder_has_every_tensor_and_the_same_weights_in_either_format(tmp_path, name):
    source = FAMILIES / name
    model = models.load(source, dtype=jnp.float32)
    for format in FORMATS:
        models.save(model, tmp_path / format, format=format, dtype=jnp.bfloat16)
        assert kinds(tmp_path / format) == kinds(source)
        folders.assert_same_leaves(models.load(tmp_path / format, dtype=jnp.float32), model)

    ours, theirs = folders.read_raw(tmp_path / FORMATS[name.endswith("_ct")]), folders.read_raw(source)
    assert ours.keys() == theirs.keys()
    for key in (key for key in theirs if "input" not in key and "global" not in key):
        assert same_bits(ours[key], theirs[key]), key


@pytest.mark.parametrize("name", ["qwen3_5_moe_ct", "gemma4_ct", "gemma4_e_modelopt", "phi3_modelopt"])
def test_quantizing_packs_the_layers_that_the_exporters_do(tmp_path, name):
    models.quantize_checkpoint(dense_copy(name, tmp_path / "dense"), tmp_path / "out", method="absmax")
    ours, theirs = kinds(tmp_path / "out"), kinds(FAMILIES / name)
    outside_the_blocks = {key for key in ours if "per_layer_model_projection" in key}
    assert ours.keys() == theirs.keys()
    assert {key for key in ours if ours[key] != theirs[key]} == outside_the_blocks


def test_a_calibrated_wrapper_has_every_scale_and_keeps_its_towers(tmp_path):
    whole, out = dense_copy("qwen3_5_moe_ct", tmp_path / "whole"), tmp_path / "out"
    config = folders.read_json(whole / "config.json")
    config["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    first_block = {n: v for n, v in folders.read_raw(whole).items() if not re.search(r"layers\.[12]", n)}
    dense = folders.create(tmp_path / "dense", first_block, **config)
    exclude = ["shared_expert", "out_proj"]
    models.quantize_checkpoint(dense, out, calibration=[np.arange(8)[None]], quantize_x=True, exclude=exclude)
    ours, theirs = folders.read_raw(out), folders.read_raw(dense)
    assert folders.read_json(out / "config.json")["quantization_config"]["quant_algo"] == "NVFP4"
    packed = {name for name, value in ours.items() if value.dtype == np.uint8}
    assert len(packed) == 2 + 3 * 6 and all(
        same_bits(ours[key], theirs[key]) for key in theirs.keys() - packed
    )


def test_keys_and_values_that_a_block_never_computes_are_packed_with_its_queries(tmp_path):
    dense, block = (
        dense_copy("gemma4_e_modelopt", tmp_path / "dense"),
        "model.language_model.layers.3.self_attn",
    )
    config = folders.read_json(dense / "config.json")
    unused = {f"{block}.{part}_proj.weight": (16, 64) for part in "kv"}
    source, out = (
        folders.create(tmp_path / "in", folders.read_raw(dense) | unused, **config),
        tmp_path / "out",
    )
    exclude = ["layers.[012]", "mlp", "o_proj", "per_layer_*"]
    models.quantize_checkpoint(
        source, out, calibration=[np.arange(8)[None]], quantize_x=True, exclude=exclude
    )
    models.save(models.load(out), out, overwrite=True)
    tensors = folders.read_raw(out)
    for scale in ("weight_scale_2", "input_scale"):
        assert len({tensors[f"{block}.{part}_proj.{scale}"].item() for part in "qkv"}) == 1


@pytest.fixture
def wrapper(tmp_path):
    """Qwen3.5 with an audio tower, and multi-token prediction whose experts are stacked."""
    extra = {
        "model.audio_tower.layers.0.q_proj.weight": (32, 32),
        "mtp.fc.weight": (64, 128),
        "mtp.layers.0.mlp.experts.gate_up_proj": (6, 64, 64),
        "mtp.layers.0.mlp.experts.down_proj": (6, 64, 32),
    }
    source = FAMILIES / "qwen3_5_moe_ct"
    config = folders.read_json(source / "config.json")
    return folders.create(tmp_path / "in", folders.read_raw(source) | extra, **config)


def test_towers_outlive_saving_in_place_and_are_excluded(wrapper):
    model, before = models.load(wrapper), folders.read_raw(wrapper)
    for format in reversed(FORMATS):
        models.save(model, wrapper, format=format, overwrite=True)
    after = folders.read_raw(wrapper)
    assert all(same_bits(after[name], before[name]) for name in before if "language_model" not in name)
    excluded = folders.read_json(wrapper / "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert {"mtp.*", "mtp.layers.0.mlp.experts", "model.audio_tower.*", "model.visual.*"} < {*excluded}


@pytest.mark.parametrize("change", ["removed", "rewritten"])
def test_towers_are_never_dropped_or_taken_from_another_model(wrapper, tmp_path, change):
    model, tensors = models.load(wrapper), folders.read_raw(wrapper)
    moved = shutil.copytree(wrapper, tmp_path / "moved")
    if change == "removed":
        shutil.rmtree(wrapper)
    else:
        folders.write_raw(wrapper, tensors | {"mtp.fc.weight": -tensors["mtp.fc.weight"]})
    with pytest.raises(CheckpointError, match="loaded_from"):
        models.save(model, tmp_path / "out")
    models.save(model, tmp_path / "out", loaded_from=moved)
    assert same_bits(folders.read_raw(tmp_path / "out")["mtp.fc.weight"], tensors["mtp.fc.weight"])
