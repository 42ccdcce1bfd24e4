"""Writing ModelOpt-format folders."""

import json

import folders
import jax
import numpy as np
import pytest
from oracle import same_bits
from safetensors import safe_open

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

SMALL = {"norm.weight": np.ones(4, np.float32)}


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


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_what_was_there(tmp_path, failure):
    def tensors():
        yield from SMALL.items()
        raise failure

    with pytest.raises(failure):
        nvfp4.save_checkpoint(tmp_path / "out", tensors(), {})
    assert not list(tmp_path.iterdir())

    nvfp4.save_checkpoint(tmp_path / "out", SMALL, {})
    with pytest.raises(failure):
        nvfp4.save_checkpoint(tmp_path / "out", tensors(), {}, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same_tensors(nvfp4.load_checkpoint(tmp_path / "out"), SMALL)


def test_nothing_is_overwritten_unasked(tmp_path):
    nvfp4.save_checkpoint(tmp_path / "out", SMALL, {})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        nvfp4.save_checkpoint(tmp_path / "out", SMALL, {})
    with pytest.raises(FileExistsError, match="never replaced"):
        nvfp4.save_checkpoint(tmp_path, SMALL, {}, overwrite=True)
    with pytest.raises(ValueError, match="would destroy"):
        models.quantize_checkpoint(tmp_path / "out", tmp_path / "out", overwrite=True)


@pytest.mark.parametrize(
    ("options", "cause"), [({"axis": -2}, r"pass its \.T"), ({"axis": -1, "per_row": True}, "per_row")]
)
def test_a_weight_that_the_format_cannot_hold(tmp_path, options, cause):
    w = nvfp4.quantize(np.arange(1024, dtype=np.float32).reshape(32, 32), **options)
    with pytest.raises(CheckpointError, match=cause):
        nvfp4.save_checkpoint(tmp_path / "out", {"layer.weight": w}, {})
