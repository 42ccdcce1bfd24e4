"""Every tensor of a folder is read, and none that is quantized is taken for a dense one."""

import json

import folders
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from oracle import error, f64, same_bits
from safetensors.numpy import load_file

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

ONE = np.ones(4, np.float32)
SINGLE = "model.safetensors"
BYTES = np.zeros((2, 16, 16), np.uint8)


def with_index(tmp_path, files, weight_map):
    for file, names in files.items():
        folders.write_raw(tmp_path, dict.fromkeys(names, ONE), file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return tmp_path


@pytest.mark.parametrize(
    ("others", "weight_map", "names"),
    [
        ({"mtp.safetensors": "b"}, {"a": SINGLE, "b": "mtp.safetensors"}, "ab"),
        ({"mtp.safetensors": "b"}, {"a": f"./{SINGLE}", "b": "mtp.safetensors"}, "ab"),
        ({"mtp.safetensors": "b"}, {"b": "mtp.safetensors"}, "ab"),
        ({}, {"a": "1.safetensors", "old": "2.safetensors"}, "a"),
        ({"1.safetensors": "a"}, {"a": "1.safetensors"}, "a"),
    ],
    ids=["second file", "dotted", "only the second", "stale", "second copy"],
)
def test_an_index_beside_a_single_file(tmp_path, others, weight_map, names):
    assert list(nvfp4.load_checkpoint(with_index(tmp_path, {SINGLE: "a", **others}, weight_map))) == [*names]


@pytest.mark.parametrize(("others", "cause"), [({}, "is missing"), ({"mtp.safetensors": "ab"}, "is also in")])
def test_a_second_file_that_is_lost_or_ambiguous(tmp_path, others, cause):
    with_index(tmp_path, {SINGLE: "a", **others}, {"a": SINGLE, "b": "mtp.safetensors"})
    with pytest.raises(CheckpointError, match=rf"mtp\.safetensors.*{cause}"):
        nvfp4.load_checkpoint(tmp_path)


@pytest.mark.parametrize("swapped", [False, True], ids=["EKN", "ENK"])
@pytest.mark.parametrize("name", ["llama4_modelopt", "gpt_oss_modelopt"])
def test_stacked_experts_are_read_and_written_in_either_order(tmp_path, name, swapped):
    raw, expected = (
        folders.read_raw(folders.STACKED / name),
        load_file(folders.STACKED / name / "expected.safetensors"),
    )
    raw = {key: value.swapaxes(1, 2) if swapped and value.ndim == 3 else value for key, value in raw.items()}
    config = folders.read_json(folders.STACKED / name / "config.json")
    tensors = nvfp4.load_checkpoint(folders.create(tmp_path / "in", raw, **config), dtype=jnp.float32)
    inputs = f64(expected.pop("probe_input"))
    assert len(expected) == 4
    for key, probe in expected.items():
        w = tensors[key.removeprefix("probe/")]
        w = f64(nvfp4.dequantize(w.T if swapped else w))
        assert error(inputs[:, : w.shape[1]] @ w, probe) < 1e-6

    nvfp4.save_checkpoint(tmp_path / "out", nvfp4.load_checkpoint(tmp_path / "in"), config)
    written = folders.read_raw(tmp_path / "out")
    assert written.keys() == raw.keys() and all(same_bits(written[key], raw[key]) for key in raw)
    assert folders.read_json(tmp_path / "out" / "config.json")["quantization_config"]["quant_algo"] == "NVFP4"


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["ENK", "EKN"])
def test_a_decoder_loads_packed_stacked_experts(tmp_path, order):
    source, module = folders.CHECKPOINTS / "qwen3_moe_modelopt", "model.layers.1.mlp.experts"
    raw = folders.read_raw(source)
    tensors = {name: value for name, value in raw.items() if module not in name}
    for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        rows = [[f"{module}.{e}.{part}_proj.weight" for part in parts] for e in range(4)]
        for suffix, stored in (("", ""), ("_weight_scale", "_scale")):
            value = np.stack([np.concatenate([raw[name + stored] for name in row]) for row in rows])
            tensors[f"{module}.{stack}{suffix}"] = value.transpose(order)
        tensors[f"{module}.{stack}_weight_scale_2"] = np.stack([raw[f"{row[0]}_scale_2"] for row in rows])
    folder = folders.create(tmp_path / "in", tensors, **folders.read_json(source / "config.json"))
    models.save(models.load(folder), tmp_path / "out")
    written = folders.read_raw(tmp_path / "out")
    assert all(same_bits(written[name], raw[name]) for name in raw if "input_scale" not in name)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"experts.down_proj": BYTES}, "needs 'experts.down_proj_weight_scale'"),
        ({"experts.down_proj": (2, 16, 16), "experts.down_proj_weight_scale_2": ONE}, "scales nothing"),
        ({"experts.down_proj": BYTES.view(ml_dtypes.float8_e4m3fn), "experts.down_proj_scale": ONE}, "FP8"),
        ({"experts.w13_weight": BYTES, "experts.w13_weight_scale": BYTES}, "scale_2.*missing"),
        ({"experts.down_proj_blocks": BYTES, "experts.down_proj_scales": BYTES}, "MXFP4"),
        ({"experts.down_proj_scale_inv": ONE}, "block-scaled FP8"),
        ({"layer.qweight": BYTES[0].view(np.int32)}, "GPTQ"),
        ({"layer.weight": BYTES[0].view(np.int32), "layer.scales": ONE}, "no other integers"),
        ({"layer.weight": BYTES[0].view(np.int8)}, "no other integers"),
        ({"layer.weight": BYTES[0], "layer.weight.absmax": ONE}, "bitsandbytes"),
    ],
)
def test_other_quantized_tensors_are_refused_by_name(tmp_path, tensors, cause):
    with pytest.raises(CheckpointError, match=cause):
        nvfp4.load_checkpoint(folders.create(tmp_path / "in", tensors))


def test_masks_and_learned_scales_are_ordinary_tensors(tmp_path):
    tensors = {
        "attn.bias": BYTES,
        "position_ids": BYTES.view(np.int32),
        "proj_scale": ONE,
        "a.per_expert_scale": ONE,
    }
    loaded = nvfp4.load_checkpoint(folders.create(tmp_path / "in", tensors))
    assert all(same_bits(loaded[name], value) for name, value in tensors.items())
