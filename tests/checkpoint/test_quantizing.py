"""`quantize_checkpoint` writes a folder that serving engines load, or names what stops it."""

import fnmatch
import json
import tracemalloc

import folders
import numpy as np
import oracle
import pytest
from oracle import error, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.cli import main

pytestmark = pytest.mark.filterwarnings("error:.*serving engines")

BLOCK = "model.layers.0"
SQUARE = (32, 32)


def weights(prefix, *layers, shape=SQUARE):
    return {f"{prefix}.{layer}.weight": shape for layer in layers}


def experts(prefix, *layers):
    return weights(prefix, *(f"experts.{e}.{layer}" for e in range(2) for layer in layers))


ATTENTION = weights(f"{BLOCK}.self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
EXPERTS = experts(f"{BLOCK}.mlp", "gate_proj", "up_proj", "down_proj")
STACKS = {f"{BLOCK}.mlp.experts.gate_up_proj": (2, 96, 32), f"{BLOCK}.mlp.experts.down_proj": (2, 32, 48)}
TEXT = "model.language_model.layers.0"
# The config, the tensors to pack, those to leave dense, and layers that share a second-level scale.
ARCHITECTURES = {
    "mixtral": (
        {},
        ATTENTION | experts(f"{BLOCK}.block_sparse_moe", "w1", "w2", "w3"),
        weights(BLOCK, "block_sparse_moe.gate") | weights("model.projections", "0"),
        weights(f"{BLOCK}.block_sparse_moe.experts.1", "w1", "w3"),
    ),
    "deepseek_v3": (
        {"num_hidden_layers": 1, "num_nextn_predict_layers": 1},
        weights(f"{BLOCK}.self_attn", "q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj") | EXPERTS,
        weights(BLOCK, "mlp.gate") | weights("model.layers.1", "eh_proj", "mlp.experts.0.up_proj"),
        weights(f"{BLOCK}.self_attn", "q_a_proj", "kv_a_proj_with_mqa"),
    ),
    "qwen3_5": (
        {"text_config": {}},
        weights(f"{TEXT}.linear_attn", "in_proj_qkv", "in_proj_z", "out_proj"),
        weights(f"{TEXT}.linear_attn", "in_proj_a", "in_proj_b")
        | weights(f"{TEXT}.linear_attn", "conv1d", shape=(32, 1, 4))
        | weights("model.visual.blocks.0", "attn.proj", "mlp.gate_proj")
        | weights("mtp", "fc", "layers.0.mlp.up_proj"),
        weights(f"{TEXT}.linear_attn", "in_proj_qkv", "in_proj_z"),
    ),
    "llava": (
        {},
        weights(f"language_model.{BLOCK}.mlp", "gate_proj", "up_proj"),
        weights("vision_tower.vision_model.encoder.layers.0.self_attn", "q_proj", "out_proj")
        | weights("audio_tower.layers.0", "fc1")
        | weights("multi_modal_projector", "linear_1")
        | weights("language_model", "lm_head"),
        weights(f"language_model.{BLOCK}.mlp", "gate_proj", "up_proj"),
    ),
}


def declared(folder):
    return folders.read_json(folder / "hf_quant_config.json")["quantization"]


def assert_described_truly(folder):
    """Each matrix is excluded if and only if it is dense, in both configs."""
    patterns = declared(folder)["exclude_modules"]
    assert folders.read_json(folder / "config.json")["quantization_config"]["ignore"] == patterns
    for name, value in nvfp4.load_checkpoint(folder).items():
        if value.ndim > 1 and not name.endswith("bias"):
            is_excluded = any(fnmatch.fnmatch(name.removesuffix(".weight"), pattern) for pattern in patterns)
            assert is_excluded != isinstance(value, nvfp4.NVFP4Array), name


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures(tmp_path, model_type):
    config, packed, dense, joined = ARCHITECTURES[model_type]
    source = folders.create(tmp_path / "in", packed | dense, model_type=model_type, **config)
    models.quantize_checkpoint(source, tmp_path / "out")
    before, after = folders.read_raw(source), folders.read_raw(tmp_path / "out")
    assert {name for name, value in after.items() if value.dtype == np.uint8} == packed.keys()
    assert all(same_bits(after[name], before[name]) for name in dense)
    assert len({after[f"{name}_scale_2"].item() for name in joined}) == 1
    assert_described_truly(tmp_path / "out")


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["ENK", "EKN"])
def test_stacked_experts_are_packed_one_by_one(tmp_path, order):
    gate_up, down = folders.read_raw(folders.create(tmp_path / "values", STACKS)).values()
    stacked = dict(zip(STACKS, (gate_up.transpose(order), down.transpose(order)), strict=True))
    apart = {
        f"{BLOCK}.mlp.experts.{e}.{layer}_proj.weight": value[e]
        for e in range(2)
        for layer, value in (("gate", gate_up[:, :48]), ("up", gate_up[:, 48:]), ("down", down))
    }
    for name, tensors in (("stacked", stacked), ("apart", apart)):
        source = folders.create(tmp_path / name, tensors, model_type="qwen3_moe")
        models.quantize_checkpoint(source, tmp_path / f"{name}_out")
    ours, theirs = folders.read_raw(tmp_path / "stacked_out"), folders.read_raw(tmp_path / "apart_out")
    assert ours.keys() == theirs.keys() and all(same_bits(ours[name], theirs[name]) for name in ours)
    assert declared(tmp_path / "stacked_out") == declared(tmp_path / "apart_out")


@pytest.mark.parametrize("name", ["llama4_modelopt", "gpt_oss_modelopt"])
def test_experts_that_engines_read_stacked_get_the_exporters_layout(tmp_path, name):
    def layout(folder):
        return {n: (v.dtype, v.shape) for n, v in folders.read_raw(folder).items() if "input_scale" not in n}

    published = folders.STACKED / name
    dense = {
        name: nvfp4.dequantize(value) if isinstance(value, nvfp4.NVFP4Array) else value
        for name, value in nvfp4.load_checkpoint(published).items()
    }
    nvfp4.save_checkpoint(tmp_path / "dense", dense, folders.read_json(published / "config.json"))
    models.quantize_checkpoint(tmp_path / "dense", tmp_path / "out", method="absmax")
    assert layout(tmp_path / "out") == layout(published)
    assert_described_truly(tmp_path / "out")
    for name, value in nvfp4.load_checkpoint(tmp_path / "out").items():
        if isinstance(value, nvfp4.NVFP4Array):
            assert error(nvfp4.dequantize(value), oracle.f64(dense[name])) < 0.01, name


@pytest.mark.parametrize("tensors", [EXPERTS, STACKS], ids=["apart", "stacked"])
def test_a_layers_experts_are_all_packed_or_all_dense(tmp_path, tensors):
    source = folders.create(tmp_path / "in", ATTENTION | tensors, model_type="qwen3_moe")
    for part in ("experts.0", "down_proj"):
        with pytest.raises(ValueError, match=r"all packed or all dense.*layers\.0\.mlp\.experts'"):
            models.quantize_checkpoint(source, tmp_path / "out", exclude=part)
    report = models.quantize_checkpoint(source, tmp_path / "out", exclude="experts")
    assert len(report.skipped) == len(tensors) and folders.read_raw(tmp_path / "out").keys() > tensors.keys()
    assert f"{BLOCK}.mlp.experts" in declared(tmp_path / "out")["exclude_modules"]
    assert_described_truly(tmp_path / "out")


def test_an_exclusion_covers_joined_layers_and_no_other_block(tmp_path):
    blocks = [weights(f"model.layers.{i}.mlp", "gate_proj", "up_proj", "down_proj") for i in (1, 10)]
    source = folders.create(tmp_path / "in", blocks[0] | blocks[1], model_type="llama")
    report = models.quantize_checkpoint(source, tmp_path / "out", exclude=["layers.1", "up_proj"])
    assert [layer.path for layer in report.swapped] == ["model.layers.10.mlp.down_proj"]
    assert_described_truly(tmp_path / "out")


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (weights(BLOCK, "mlp.novel"), {}, r"mlp\.novel.*not known for other.*exclude 'novel'"),
        (weights(BLOCK, "moe.input_linear", shape=(2, 32, 32)), {}, r"input_linear.*not known"),
        (STACKS, {}, r"experts\.down_proj.*not known.*exclude 'experts'"),
        (dict.fromkeys(STACKS, (2, 32, 32)), {"model_type": "qwen3_moe"}, "does not fit"),
        (weights(BLOCK, "mlp.experts.0.down_proj", shape=(32, 24)), {}, "multiple of 16"),
        (weights(BLOCK, "attn.c_attn", shape=(32, 96)), {}, "Conv1D"),
        (weights("model.blocks.0", "up_proj"), {}, r"one stack.*model\.blocks\.\* and model\.layers"),
        ({}, {"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_done_whole_is_refused_by_name(tmp_path, tensors, config, cause):
    source = folders.create(tmp_path / "in", ATTENTION | tensors, **{"model_type": "other", **config})
    with pytest.raises(CheckpointError, match=cause):
        models.quantize_checkpoint(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_head_that_engines_would_tie_is_not_quantized(tmp_path):
    source = folders.create(tmp_path / "in", ATTENTION | {"lm_head.weight": SQUARE}, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="tied"):
        models.quantize_checkpoint(source, tmp_path / "out", head=True)


def test_the_files_that_a_model_needs_are_copied_and_no_others(tmp_path):
    source = folders.create(tmp_path / "in", ATTENTION, auto_map={"AutoModel": "net.Net", "B": "a/b--far.B"})
    needed = {
        "net.py": "from .blocks.attention import A\nfrom . import (\n    rope,\n)\nimport train",
        "blocks/attention.py": "from ..util import f",
        "util.py": "",
        "rope.py": "",
        "bpe.py": "",
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["bpe.Tokenizer", None]}}),
        **dict.fromkeys(["preprocessor_config.json", "video_preprocessor_config.json"], "{}"),
        **dict.fromkeys(["chat_template.json", "additional_chat_templates/tools.jinja", "qwen.tiktoken"], ""),
        "LICENSE.md": "",
    }
    others = ["train.py", "far.py", ".env", "optimizer.pt", "trainer_state.json", "quantize_config.json"]
    for name, content in (needed | dict.fromkeys(others, "")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    models.quantize_checkpoint(source, tmp_path / "out")
    written = folders.files_in(tmp_path / "out")
    assert written.keys() == {*needed, "config.json", "hf_quant_config.json", "model.safetensors"}
    assert all(written[name].decode() == content for name, content in needed.items())


@pytest.fixture
def calibrate(tmp_path):
    source, text = folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path)), tmp_path / "text.txt"
    text.write_text("A short text. " * 3)
    few_layers = [f"--exclude={pattern}" for pattern in ("layers.1", "self_attn", "down_proj")]
    return lambda out, *options: main(
        ["quantize", str(source), str(tmp_path / out), f"--calibration={text}", *few_layers, *options]
    )


def test_calibration_is_weight_only_unless_asked(tmp_path, calibrate):
    assert calibrate("plain") == calibrate("asked", "--quantize-x") == 0
    assert [declared(tmp_path / out)["quant_algo"] for out in ("plain", "asked")] == ["W4A16_NVFP4", "NVFP4"]
    plain, asked = folders.read_raw(tmp_path / "plain"), folders.read_raw(tmp_path / "asked")
    assert asked.keys() - plain.keys() == {f"{BLOCK}.mlp.{part}_proj.input_scale" for part in ("gate", "up")}
    with pytest.raises(ValueError, match="needs calibration"):
        models.quantize_checkpoint(folders.DENSE, tmp_path / "out", quantize_x=True)


def test_a_window_fits_the_context(tmp_path, calibrate, capsys):
    source = tmp_path / "llama_source_bf16"
    folders.edit_json(source / "config.json", max_position_embeddings=21)
    assert calibrate("out", "--window=22") == 1 and "context of 21" in capsys.readouterr().err
    assert calibrate("out") == 0 and "2 x 21" in capsys.readouterr().err
    with pytest.raises(ValueError, match="22 tokens"):
        models.quantize_checkpoint(source, tmp_path / "other", calibration=[np.zeros((1, 22), np.int32)])


def test_a_long_text_is_sampled_from_end_to_end_and_never_held_whole(tmp_path, calibrate, monkeypatch):
    def record(*arguments, calibration, **options):
        windows.extend(calibration)
        raise ValueError

    windows = []
    (tmp_path / "text.txt").write_text("".join(letter * 10**6 for letter in "abcd"))
    monkeypatch.setattr(models, "quantize_checkpoint", record)
    tokenizer = models.Tokenizer(tmp_path / "llama_source_bf16")
    calibrate("out", "--window=1", "--max-windows=1", f"--calibration={tmp_path / 'absent'}")  # Imports.
    tracemalloc.start()
    calibrate("out", "--window=16", "--max-windows=9")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert [tokenizer.decode(window[0]) for window in windows] == [letter * 16 for letter in "aaabbccdd"]
