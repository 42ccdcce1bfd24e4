"""Writing the compressed-tensors format. `in_transformers.py` opens such folders in PyTorch."""

import re

import folders
import numpy as np
import pytest
from oracle import same_bits
from safetensors.numpy import load_file

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.cli import main

FORMAT = "compressed-tensors"
W = np.arange(1024, dtype=np.float32).reshape(32, 32)


def declared(folder):
    return folders.read_json(folder / "config.json")["quantization_config"]


def matches(layer, patterns):
    return any(re.match(p[3:], layer) if p.startswith("re:") else p in (layer, "Linear") for p in patterns)


def schemes(folder):
    """What the config says of each matrix: its format, weights and inputs, or `None` if it is ignored."""

    def essential(arguments):
        return arguments and {key: value for key, value in arguments.items() if value and key != "observer"}

    result, config = {}, declared(folder)
    for name, value in nvfp4.load_checkpoint(folder).items():
        layer = name.removesuffix(".weight")
        if value.ndim != 2 or "embed" in name or matches(layer, config["ignore"]):
            continue
        [group] = (group for group in config["config_groups"].values() if matches(layer, group["targets"]))
        result[layer] = group["format"], essential(group["weights"]), essential(group["input_activations"])
    return config["format"], result


@pytest.mark.parametrize(
    "name", ["llama_ct_nvfp4", "llama_ct_nvfp4a16", "llama_ct_mixed_fp8", "llama3_ct_shards", "qwen3_moe_ct"]
)
def test_a_decoder_is_saved_as_the_exporter_wrote_it(tmp_path, name):
    source = folders.copy(name, tmp_path)
    models.save(models.load(source, fuse=False), tmp_path / "out", format=FORMAT)
    ours, theirs = folders.read_raw(tmp_path / "out"), folders.read_raw(source)
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        # Two neighbouring divisors may stand for one multiplier.
        assert same_bits(1 / ours[key], 1 / value) if "global" in key else same_bits(ours[key], value), key
    assert schemes(tmp_path / "out") == schemes(source)


def test_the_command_writes_the_same_model_in_either_format(tmp_path):
    out = tmp_path / "out"
    assert main(["quantize", str(folders.DENSE), str(out), "--exclude=layers.0.mlp"]) == 0
    expected = nvfp4.load_checkpoint(out)
    assert (
        main(
            [
                "quantize",
                str(folders.DENSE),
                str(out),
                "--exclude=layers.0.mlp",
                "--overwrite",
                "--format",
                FORMAT,
            ]
        )
        == 0
    )
    assert not (out / "hf_quant_config.json").exists()
    tensors = nvfp4.load_checkpoint(out)
    folders.assert_same_leaves(tensors, expected)
    packed = {name.removesuffix(".weight") for name, w in tensors.items() if isinstance(w, nvfp4.NVFP4Array)}
    assert schemes(out)[1].keys() == packed and len(packed) == 11


def test_patterns_hold_under_other_prefixes_and_reach_no_other_layer(tmp_path):
    packed = nvfp4.quantize(W, axis=-1)
    tensors = {
        "language_model.model.layers.1.mlp.down_proj.weight": W,
        "language_model.model.layers.10.mlp.down_proj.weight": packed,
        "language_model.model.layers.2.mlp.experts.0.down_proj.weight": packed,
        "language_model.model.layers.2.mlp.experts.0.down_proj.input_scale": 1.0,
        "vision_tower.layers.10.mlp.down_proj.weight": W,
        "mlp.fc.weight": W,
    }
    nvfp4.save_checkpoint(tmp_path / "out", tensors, {}, format=FORMAT)
    kinds = {
        layer.split(".", 3)[3]: bool(scheme[2]) for layer, scheme in schemes(tmp_path / "out")[1].items()
    }
    assert kinds == {"10.mlp.down_proj": False, "2.mlp.experts.0.down_proj": True}
    for renamed in ("model.language_model.layers.1.mlp.down_proj", "model.vision_tower.layers.0.fc"):
        assert matches(renamed, declared(tmp_path / "out")["ignore"])


def test_the_scales_of_a_kv_cache_move_to_the_attention_module(tmp_path):
    source = folders.CHECKPOINTS / "qwen3_modelopt_tied"
    models.save(models.load(source), tmp_path / "out", format=FORMAT)
    ours, theirs, module = (
        folders.read_raw(tmp_path / "out"),
        folders.read_raw(source),
        "model.layers.0.self_attn",
    )
    assert same_bits(ours[f"{module}.v_scale"], theirs[f"{module}.v_proj.v_scale"].reshape(1))
    assert declared(tmp_path / "out")["kv_cache_scheme"]["num_bits"] == 8


def test_a_weight_whose_scale_is_zero(tmp_path):
    zero = nvfp4.NVFP4Array.from_packed(*nvfp4.quantize(W, axis=-1).to_packed()[:2], 0.0)
    nvfp4.save_checkpoint(tmp_path / "out", {"a.weight": zero}, {}, format=FORMAT)
    assert not nvfp4.dequantize(nvfp4.load_checkpoint(tmp_path / "out")["a.weight"]).any()


def test_what_the_format_cannot_hold_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match=r"pre_quant_scale.*Use the modelopt format"):
        models.save(models.load(folders.CHECKPOINTS / "llama_modelopt_awq"), tmp_path / "out", format=FORMAT)
    stacked = nvfp4.load_checkpoint(folders.STACKED / "gpt_oss_modelopt")
    with pytest.raises(CheckpointError, match=r"experts\.down_proj' is a stack"):
        nvfp4.save_checkpoint(tmp_path / "out", stacked, {}, format=FORMAT)
    with pytest.raises(ValueError, match="format must be one of"):
        models.quantize_checkpoint(folders.DENSE, tmp_path / "out", format="gguf")
    assert not list(tmp_path.iterdir())


def test_experts_get_scales_for_transformers_and_lose_them_in_another_format(tmp_path):
    models.save(models.load(folders.CHECKPOINTS / "qwen3_moe_modelopt"), tmp_path, format=FORMAT)
    index = folders.read_json(tmp_path / folders.read_json(tmp_path / "config.json")["transformers_weights"])
    stored, name = folders.read_raw(tmp_path), "model.layers.1.mlp.experts.1.up_proj.weight"
    assert index["weight_map"].keys() == stored.keys()
    assert index["weight_map"][f"{name}_scale"] == max(index["weight_map"].values())  # So it is read last.
    scales = load_file(tmp_path / index["weight_map"][f"{name}_scale"])
    expected = stored[f"{name}_scale"].astype(np.float32) / stored[f"{name}_global_scale"]
    np.testing.assert_allclose(scales[f"{name}_scale"].astype(np.float32), expected, rtol=2**-8)
    assert scales[f"{name}_global_scale"] == 1

    models.save(models.load(tmp_path), tmp_path, overwrite=True)
    assert "transformers_weights" not in folders.read_json(tmp_path / "config.json")
    assert all(path.is_file() for path in tmp_path.iterdir())
