"""A damaged or unsupported checkpoint gets an error that names the file and the tensor."""

import json

import folders
import hypothesis
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from oracle import same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

LAYER = "model.layers.1.mlp.up_proj"


def with_byte(byte):
    def spoil(scales):
        scales.view(np.uint8)[3, 2] = byte
        return scales

    return spoil


@pytest.mark.parametrize(
    ("suffix", "spoil", "cause"),
    [
        ("weight_scale", with_byte(0x7F), "NaN or negative"),
        ("weight_scale", with_byte(0xB8), "NaN or negative"),
        ("weight_scale", lambda scales: scales[:, :4], "group_size"),
        ("weight_scale", lambda scales: scales.astype(ml_dtypes.bfloat16), "float8_e4m3fn"),
        ("weight_scale", lambda _: None, "missing"),
        ("weight_scale_2", lambda scale: np.asarray(scale * np.float32("nan")), "cannot be a scale"),
        ("weight_scale_2", lambda scale: np.asarray(-scale), "cannot be a scale"),
        ("weight_scale_2", lambda _: np.ones(3, np.float32), "one value per matrix"),
        ("weight", lambda _: None, "scales nothing"),
        ("svdquant_lora_a", lambda _: np.ones((4, 128), np.float32), "NVFP4_SVD"),
        ("comfy_quant", lambda _: np.ones(4, np.uint8), "ComfyUI"),
        ("bias", lambda _: np.ones(352, np.float32), "would change the result"),
    ],
)
def test_a_bad_tensor(tmp_path, suffix, spoil, cause):
    folder, name = folders.copy("llama_modelopt_nvfp4", tmp_path), f"{LAYER}.{suffix}"
    tensors = folders.read_raw(folder)
    tensors[name] = spoil(tensors.get(name))
    folders.write_raw(folder, {key: value for key, value in tensors.items() if value is not None})
    with pytest.raises(CheckpointError, match=cause) as caught:
        models.load(folder)
    assert "model.safetensors" in str(caught.value) and name in str(caught.value)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.unlink(), "is missing.*tensor"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "tensor.*truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:50]), "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (lambda file: file.write_bytes(b"\xff" * 100), "not a safetensors file"),
        (lambda file: file.write_text("version 1 of a pointer"), "Git LFS"),
    ],
)
def test_a_bad_shard(tmp_path, spoil, cause):
    file = folders.copy("llama3_ct_shards", tmp_path) / "model-00002-of-00003.safetensors"
    spoil(file)
    with pytest.raises(CheckpointError, match=f"{file.name}.*{cause}"):
        nvfp4.load_checkpoint(file.parent)


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors", "..\\other.safetensors"])
def test_an_index_that_points_outside_the_folder(tmp_path, shard):
    folder = folders.copy("llama3_ct_shards", tmp_path)
    folders.edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
    with pytest.raises(CheckpointError, match=r"lm_head\.weight.*outside the folder"):
        nvfp4.load_checkpoint(folder)


def test_pickles_are_never_read(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"weights")
    with pytest.raises(CheckpointError, match="never read"):
        nvfp4.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"num_hidden_layers": 1000}, "layers.999"),
        ({"hidden_size": 2**16}, "needs"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}}, "NVFP4_SVD"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}},
            "transform",
        ),
    ],
)
def test_a_config_that_lies_or_asks_for_what_is_not_implemented(tmp_path, change, cause):
    folder = folders.copy("llama_ct_nvfp4", tmp_path)
    folders.edit_json(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=cause):
        models.load(folder)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**64)
    | st.floats()
    | st.sampled_from(["U8", "F32", "I64", ""]),
    lambda values: st.lists(values, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    folders.write_raw(
        folder, {k: v for k, v in folders.read_raw(folders.MODELOPT).items() if f"{LAYER}.weight" in k}
    )
    return (
        folder / "model.safetensors",
        *folders.split_file(folder / "model.safetensors"),
        nvfp4.load_checkpoint(folder),
    )


@hypothesis.settings(max_examples=150, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.integers(0, 2), st.sampled_from(["dtype", "shape", "data_offsets"]), JSON_VALUES)
def test_any_damage_to_a_header_is_refused_or_harmless(small, index, field, value):
    file, header, data, whole = small
    header = json.loads(json.dumps(header))
    header[sorted(header)[index]][field] = value
    folders.join_file(file, header, data)
    try:
        loaded = nvfp4.load_checkpoint(file.parent)
    except CheckpointError as refusal:
        assert file.name in str(refusal) and LAYER in str(refusal)
    else:
        assert jax.tree.all(jax.tree.map(same_bits, loaded, whole))
