"""Writing ModelOpt-format folders."""

import functools
import json
import shutil

import folders
import jax
import numpy as np
import pytest
from oracle import same_bits
from safetensors import safe_open

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.nnx import configure, quantize_model

PACK = functools.partial(nvfp4.quantize, axis=-1)


def declared(folder):
    return folders.read_json(folder / "hf_quant_config.json")["quantization"]


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert jax.tree.all(jax.tree.map(same_bits, ours[name], theirs[name])), name


def test_absmax_writes_the_bytes_of_modelopt(tmp_path):
    out = tmp_path / "out"
    models.quantize_checkpoint(folders.DENSE, out, method="absmax", max_shard_bytes=100_000)
    assert_same_tensors(
        folders.read_raw(out), folders.read_raw(folders.copy("llama_modelopt_w4a16", tmp_path))
    )
    shard_of = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shard_of.values())) > 2
    for name, shard in shard_of.items():
        assert name in safe_open(out / shard, "numpy").keys()  # noqa: SIM118


@pytest.mark.parametrize("name", ["llama_modelopt_awq", "llama3_ct_shards", "qwen3_moe_ct"])
def test_tensors_round_trip(tmp_path, name):
    source = folders.CHECKPOINTS / name
    tensors = nvfp4.load_checkpoint(source)
    nvfp4.save_checkpoint(tmp_path / "out", tensors, json.loads((source / "config.json").read_text()))
    assert_same_tensors(nvfp4.load_checkpoint(tmp_path / "out"), tensors)


@pytest.mark.parametrize("name", ["llama_modelopt_nvfp4", "qwen3_moe_modelopt"])
def test_a_decoder_is_saved_with_its_fused_layers_and_experts_apart(tmp_path, name):
    def weights(folder):
        return {key: value for key, value in folders.read_raw(folder).items() if "input_scale" not in key}

    models.save(models.load(folders.CHECKPOINTS / name), tmp_path / "out")
    assert_same_tensors(weights(tmp_path / "out"), weights(folders.CHECKPOINTS / name))


def test_a_dense_mixture_of_experts_is_quantized_expert_by_expert(tmp_path):
    source = folders.CHECKPOINTS / "qwen3_moe_modelopt"
    published = nvfp4.load_checkpoint(source)
    dense = {
        name: nvfp4.dequantize(value) if isinstance(value, nvfp4.NVFP4Array) else value
        for name, value in published.items()
        if "input_scale" not in name
    }
    nvfp4.save_checkpoint(tmp_path / "dense", dense, json.loads((source / "config.json").read_text()))
    models.quantize_checkpoint(tmp_path / "dense", tmp_path / "out", method="absmax")
    ours = nvfp4.load_checkpoint(tmp_path / "out")
    assert {name: type(ours[name]) for name in dense} == {name: type(published[name]) for name in dense}
    assert models.load(tmp_path / "out").layers[1].mlp.experts.down_proj.kernel.weight.shape[0] == 4


@pytest.mark.parametrize(
    ("options", "cause"), [({"axis": -2}, r"pass its \.T"), ({"axis": -1, "per_row": True}, "per_row")]
)
def test_a_weight_that_the_format_cannot_hold(tmp_path, options, cause):
    w = nvfp4.quantize(np.arange(1024, dtype=np.float32).reshape(32, 32), **options)
    with pytest.raises(CheckpointError, match=cause):
        nvfp4.save_checkpoint(tmp_path / "out", {"layer.weight": w}, {})


def test_stop_tokens_and_sampling_defaults_outlive_their_folder(tmp_path):
    source = folders.copy("llama_modelopt_nvfp4", tmp_path)
    settings = {"eos_token_id": [2, 77], "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(settings))
    model = models.load(source)
    shutil.rmtree(source)
    models.save(model, tmp_path / "out")
    assert models.load(tmp_path / "out").config.stop_tokens == (2, 77)
    assert folders.read_json(tmp_path / "out" / "generation_config.json") == settings


def test_another_tokenizer_replaces_the_models_and_adds_its_stop_tokens(tmp_path):
    source, other = folders.add_tokenizer(folders.copy("llama_modelopt_nvfp4", tmp_path)), tmp_path / "other"
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    other.mkdir()
    (other / "generation_config.json").write_text('{"eos_token_id": 9}')
    (other / "tokenizer.json").write_text("other")
    models.save(models.load(source), tmp_path / "out", tokenizer_from=other)
    assert models.load(tmp_path / "out").config.stop_tokens == (2, 77, 9)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "other"
    assert not (tmp_path / "out" / "chat_template.jinja").exists()


@pytest.mark.parametrize("out", ["llama_modelopt_nvfp4", "elsewhere"])
def test_a_saved_model_keeps_its_tokenizer(tmp_path, out):
    source = folders.add_tokenizer(folders.copy("llama_modelopt_nvfp4", tmp_path))
    prompt = models.Tokenizer(source).encode_chat([{"role": "user", "content": "Hi"}])
    models.save(models.load(source), tmp_path / out, overwrite=True)
    assert models.Tokenizer(tmp_path / out).encode_chat([{"role": "user", "content": "Hi"}]) == prompt


def test_the_scales_of_a_kv_cache_are_saved_and_declared(tmp_path):
    source = folders.CHECKPOINTS / "qwen3_modelopt_tied"
    models.save(models.load(source), tmp_path / "out")
    assert_same_tensors(folders.read_raw(tmp_path / "out"), folders.read_raw(source))
    assert declared(tmp_path / "out")["kv_cache_quant_algo"] == "FP8"


def test_a_layer_that_is_saved_dense_has_no_input_scale(tmp_path):
    source = folders.CHECKPOINTS / "llama_modelopt_mixed_fp8"
    config = folders.read_json(source / "config.json")
    nvfp4.save_checkpoint(tmp_path / "out", nvfp4.load_checkpoint(source), config)
    scaled = {name.split(".")[3] for name in folders.read_raw(tmp_path / "out") if "input_scale" in name}
    assert scaled == {"mlp"}


def test_fp8_layers_that_are_held_dense_are_saved_as_they_came_unless_they_changed(tmp_path):
    source, attention = folders.CHECKPOINTS / "llama_modelopt_mixed_fp8", "model.layers.1.self_attn"
    model = models.load(source, keep_fp8=False)
    models.save(model, tmp_path / "out")
    assert_same_tensors(folders.read_raw(tmp_path / "out"), folders.read_raw(source))
    assert declared(tmp_path / "out")["quantized_layers"] == declared(source)["quantized_layers"]

    kernel = model.layers[1].self_attn.qkv_proj.kernel
    kernel[...] = kernel[...].at[0, -1].add(1)
    models.save(model, tmp_path / "changed")
    folders.assert_same_leaves(models.load(tmp_path / "changed", keep_fp8=False), model)
    in_fp8 = [layer for layer in declared(tmp_path / "changed")["quantized_layers"] if attention in layer]
    assert in_fp8 == [f"{attention}.o_proj"]


@pytest.mark.parametrize("scales", ["one", "rows", "tiles"])
def test_fp8_layers_without_input_scales_keep_their_values_in_either_format(tmp_path, scales):
    source, layer = folders.copy("llama_ct_mixed_fp8", tmp_path), "model.layers.0.self_attn.o_proj"
    tensors, config = folders.read_raw(source), folders.read_json(source / "config.json")
    rows = tensors[f"{layer}.weight_scale"]
    scale = {"one": rows[0], "rows": rows, "tiles": rows[:8].reshape(2, 4)}[scales]
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["block_structure"] = [64, 32]
    source = folders.create(tmp_path / "in", tensors | {f"{layer}.weight_scale": scale}, **config)
    model, dense = models.load(source), models.load(source, keep_fp8=False)
    for format in ("modelopt", "compressed-tensors"):
        models.save(model, tmp_path / format, format=format)
        folders.assert_same_leaves(models.load(tmp_path / format, keep_fp8=False), dense)
    assert same_bits(folders.read_raw(tmp_path / "compressed-tensors")[f"{layer}.weight_scale"], scale)
    entry = declared(tmp_path / "modelopt")["quantized_layers"].get(layer)
    assert entry == (None if scales == "tiles" else {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"})


def test_values_are_never_saved_as_infinities(tmp_path):
    model = models.load(folders.DENSE)
    model.embed_tokens.embedding[...] *= 1e9
    with pytest.raises(ValueError, match=r"embed_tokens.*too large for float16"):
        models.save(model, tmp_path / "out", dtype="float16")


def test_a_calibrated_model_is_saved_weight_only_unless_asked(tmp_path):
    def saved(name, **options):
        models.save(model, tmp_path / name, **options)
        has_scales = any("input_scale" in name for name in folders.read_raw(tmp_path / name))
        return declared(tmp_path / name)["quant_algo"], has_scales

    model = models.load(folders.DENSE)
    quantize_model(model, include="layers.0.mlp.down_proj", calibration=[np.arange(8)[None]])
    assert saved("default") == ("W4A16_NVFP4", False)
    assert saved("asked", quantize_x=True) == ("NVFP4", True)
    configure(model, quantize_x="static")
    assert saved("configured") == ("NVFP4", True)

    model = models.load(folders.MODELOPT)
    assert saved("as_loaded") == ("NVFP4", True)
    assert saved("declined", quantize_x=False) == ("W4A16_NVFP4", False)


@pytest.mark.parametrize(
    ("up", "cause"), [(lambda w: w, "not quantized alike"), (PACK, "different second-level")]
)
def test_layers_that_engines_cannot_join_are_named(tmp_path, up, cause):
    w = np.ones((16, 16), np.float32)
    with pytest.warns(UserWarning, match=f"a.gate_proj and a.up_proj .*{cause}"):
        nvfp4.save_checkpoint(
            tmp_path / "out", {"a.gate_proj.weight": PACK(w), "a.up_proj.weight": up(2 * w)}, {}
        )
