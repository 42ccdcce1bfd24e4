"""Checkpoints from the real exporters give their exporters' values."""

import codecs
import json

import folders
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from described_gpus import kernels_in
from flax import nnx
from meshes import mesh_of, place
from oracle import error, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.nnx import is_quantized, quantize_model

DOWN = "model.layers.0.mlp.down_proj"


def logits(model, ids):
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda model, ids: model(ids))(model, ids)


@pytest.mark.parametrize("name", folders.QUANTIZED)
def test_logits_and_probes(name, tmp_path):
    folder, expected = folders.copy(name, tmp_path), folders.expected(name)
    ours = logits(models.load(folder, dtype=jnp.float32), expected["input_ids"])
    np.testing.assert_allclose(ours, expected["logits"], atol=1e-4, rtol=0)

    tensors = nvfp4.load_checkpoint(folder, dtype=jnp.float32)
    for layer in (key.removeprefix("probe/") for key in expected if key.startswith("probe/")):
        w = tensors[f"{layer}.weight"]
        x = expected["probe_input"][:, : w.shape[1]] * oracle.f64(tensors.get(f"{layer}.pre_quant_scale", 1))
        dense = oracle.dense(w) if isinstance(w, nvfp4.NVFP4Array) else oracle.f64(w)
        assert error(x @ dense.T, expected[f"probe/{layer}"]) < 1e-6, layer


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama_modelopt_awq", "llama3_ct_shards", "qwen3_moe_ct"])
def test_logits_on_the_fused_kernels(name):
    model, expected = models.load(folders.CHECKPOINTS / name, dtype=jnp.float32), folders.expected(name)
    program = jax.jit(lambda model, ids: model(ids)).lower(model, expected["input_ids"]).compile()
    assert kernels_in(program)
    assert error(program(model, expected["input_ids"]), expected["logits"]) < 5e-3


@pytest.mark.parametrize(
    ("name", "codes", "input_scale", "power"),
    [
        ("llama_modelopt_nvfp4", "weight", "input_scale", 1),
        ("llama_ct_nvfp4", "weight_packed", "input_global_scale", -1),
    ],
)
def test_bytes_arrive_unchanged_and_scales_multiply(name, codes, input_scale, power):
    raw, tensors = (
        folders.read_raw(folders.CHECKPOINTS / name),
        nvfp4.load_checkpoint(folders.CHECKPOINTS / name),
    )
    w = tensors[f"{DOWN}.weight"]
    assert (w.shape, w.axis, w.dtype) == ((128, 352), -1, jnp.bfloat16)
    assert same_bits(w.codes, raw[f"{DOWN}.{codes}"])
    assert same_bits(w.block_scales, raw[f"{DOWN}.weight_scale"].view(np.uint8))
    np.testing.assert_allclose(
        tensors[f"{DOWN}.input_scale"], raw[f"{DOWN}.{input_scale}"].item() ** power, 1e-6
    )


def test_old_spellings_in_a_config_saved_on_windows(tmp_path):
    folder, expected = folders.copy("llama3_ct_shards", tmp_path), folders.expected("llama3_ct_shards")
    file = folder / "config.json"
    config = folders.read_json(file)
    rope = config["rope_parameters"]
    folders.edit_json(
        file,
        rope_parameters=...,
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
        dtype=...,
        torch_dtype="float32",
        quantization_config=json.loads(json.dumps(config["quantization_config"]), parse_int=float),
    )
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b", ", b",\r\n"))
    np.testing.assert_allclose(
        logits(models.load(folder), expected["input_ids"]), expected["logits"], atol=1e-4
    )


def test_tensors_are_believed_over_the_list_of_exclusions(tmp_path):
    folder = folders.copy("llama3_ct_shards", tmp_path)
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    folders.edit_json(
        folder / "config.json", quantization_config=scheme | {"ignore": ["lm_head", "re:.*mlp.*"]}
    )
    model = models.load(folder)
    assert is_quantized(model.lm_head) and is_quantized(model.layers[0].mlp.down_proj)


@pytest.mark.parametrize("name", ["llama_ct_nvfp4", "qwen3_moe_modelopt"])
def test_loading_onto_a_mesh(name):
    mesh, expected = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "model"), folders.expected(name)
    model = models.load(folders.CHECKPOINTS / name, dtype=jnp.float32, mesh=mesh)
    codes = model.layers[0].self_attn.o_proj.kernel.weight.codes
    assert codes.addressable_shards[0].data.shape == (codes.shape[0], codes.shape[1] // 2)
    np.testing.assert_allclose(logits(model, expected["input_ids"]), expected["logits"], atol=1e-4)


@pytest.mark.parametrize("kind", ["explicit", "mixed"])
def test_a_decoder_on_a_mesh_names_the_cure_for_explicit_axes(kind):
    mesh, expected = mesh_of(kind), folders.expected("llama_ct_nvfp4")
    ids, cure = expected["input_ids"], r"jax\.make_mesh.*AxisType\.Auto"
    with jax.set_mesh(mesh):
        model = models.load(folders.CHECKPOINTS / "llama_ct_nvfp4", dtype=jnp.float32, mesh=mesh)
        for run in (logits, models.generate, models.token_losses):
            with pytest.raises(ValueError, match=cure):
                run(model, ids)
    with pytest.raises(ValueError, match=cure):
        logits(model, place(ids, mesh))
    with jax.set_mesh(mesh_of("auto")):
        np.testing.assert_allclose(logits(model, ids), expected["logits"], atol=1e-4)


def test_tensors_load_straight_into_their_shards():
    by_rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "model"), jax.P("model"))
    tensors = nvfp4.load_checkpoint(
        folders.MODELOPT, sharding=lambda name, shape: by_rows if len(shape) == 2 else None
    )
    assert tensors["lm_head.weight"].addressable_shards[0].data.shape == (128, 128)
    shard, raw = tensors[f"{DOWN}.weight"].codes.addressable_shards[1], folders.read_raw(folders.MODELOPT)
    assert same_bits(shard.data, raw[f"{DOWN}.weight"][64:])


class OwnModel(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([nnx.Dict(wide=nnx.Linear(128, 704, use_bias=False, rngs=rngs))])


def test_filling_an_own_model_through_a_name_mapping():
    model, expected = nnx.eval_shape(lambda: OwnModel(nnx.Rngs(0))), folders.expected("llama_modelopt_nvfp4")
    quantize_model(model)
    names = {"blocks.*.wide": ("model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj")}
    with pytest.raises(CheckpointError, match="would change the result"):
        models.fill(model, folders.MODELOPT, names)
    others = ["layers.1", "self_attn", "down_proj", "*norm", "embed_tokens", "lm_head"]
    models.fill(model, folders.MODELOPT, names, ignore=others)
    joined = np.hstack([expected[f"probe/model.layers.0.mlp.{part}_proj"] for part in ("gate", "up")])
    assert error(model.blocks[0].wide(expected["probe_input"][:, :128]), joined) < 1e-4
