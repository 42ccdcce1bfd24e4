"""A decoder holds FP8 layers in 8 bits, trains adapters on them, and saves them as they came."""

import shutil

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import FAMILIES, logits, random_decoder
from flax import nnx
from fp8_weights import E4M3
from oracle import error

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4

MIXED = folders.CHECKPOINTS / "llama_modelopt_mixed_fp8"
IDS = np.arange(3, 11)[None]


def assert_same_files(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        assert (value.dtype, value.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert value.tobytes() == theirs[name].tobytes(), name


@pytest.mark.parametrize(
    ("source", "format"),
    [
        (FAMILIES / "qwen3_5_modelopt", "modelopt"),
        (MIXED, "modelopt"),
        (folders.CHECKPOINTS / "llama_ct_mixed_fp8", "compressed-tensors"),
    ],
)
def test_they_take_a_byte_a_weight_and_are_saved_without_their_source(tmp_path, source, format):
    stored = {name: value for name, value in folders.read_raw(source).items() if "visual" not in name}
    folders.write_raw(shutil.copytree(source, tmp_path / "in"), stored)
    model = models.load(tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    held = [
        leaf for path, leaf in jax.tree.leaves_with_path(model) if ".values" in jax.tree_util.keystr(path)
    ]
    in_fp8 = [name for name, value in stored.items() if name.endswith("weight") and value.dtype == E4M3]
    assert sum(leaf.nbytes for leaf in held) == sum(stored[name].nbytes for name in in_fp8) > 0

    models.save(model, tmp_path / "out", format=format)
    saved, layers = folders.read_raw(tmp_path / "out"), tuple(name.removesuffix("weight") for name in in_fp8)
    assert_same_files(
        *({n: v for n, v in files.items() if n.startswith(layers)} for files in (saved, stored))
    )


@pytest.mark.parametrize("suffix", ["weight_scale", "weight_scale_inv"])
def test_blocks_and_experts_in_either_format(tmp_path, suffix):
    changes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 128}
    model = random_decoder(model_type="qwen3_moe", hidden_size=256, num_hidden_layers=1, **changes)
    models.save(model, tmp_path / "in")
    tensors, rng = folders.read_raw(tmp_path / "in"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        n, k = tensors[name].shape
        scale = rng.uniform(0.1, 0.2, (n // 128, 1, k // 128, 1)).astype(np.float32)
        tensors[name] = tensors[name].astype(E4M3)
        tensors[name.removesuffix("weight") + suffix] = scale[:, 0, :, 0] if "inv" in suffix else scale
    folders.write_raw(tmp_path / "in", tensors)

    model, name = models.load(tmp_path / "in"), "model.layers.0.mlp.experts.1.up_proj.weight"
    scale = tensors[name.removesuffix("weight") + suffix].reshape(2, 1, 2, 1)
    dense = (tensors[name].astype(np.float32).reshape(2, 128, 2, 128) * scale).reshape(256, 256)
    np.testing.assert_array_equal(
        model.layers[0].mlp.experts.gate_up_proj.kernel.dense()[1, :, 256:].T, dense
    )
    assert error(logits(model, IDS), logits(models.load(tmp_path / "in", keep_fp8=False), IDS)) < 1e-5
    for format in ("modelopt", "compressed-tensors"):
        models.save(model, tmp_path / format, format=format)
        folders.assert_same_leaves(models.load(tmp_path / format), model)
    if suffix == "weight_scale":
        assert_same_files(folders.read_raw(tmp_path / "modelopt"), tensors)


def test_adapters_train_on_them_and_are_saved_and_merged(tmp_path):
    with jax.default_device("cpu"):
        model = models.load(MIXED, dtype=jnp.float32)
        nnx4.add_lora(model, 2, include="layers.0.self_attn", rngs=nnx.Rngs(0))
        before, wrt = logits(model, IDS), nnx.DiffState(0, nnx.LoRAParam)
        gradients = nnx.jit(nnx.grad(lambda model: model(IDS)[0, -1, 0], argnums=wrt))(model)
        moved = [path for path, gradient in nnx.to_flat_state(gradients) if np.any(gradient[...])]
        assert len(moved) == len(jax.tree.leaves(gradients)) // 2 >= 2  # Each `b`, since they start at 0.
        nnx.update(model, jax.tree.map(jnp.add, nnx.state(model, nnx.LoRAParam), gradients))
        after = logits(model, IDS)
        assert error(after, before) > 0.01

        models.save_adapter(model, tmp_path)
        assert error(logits(models.load(MIXED, adapter=tmp_path, dtype=jnp.float32), IDS), after) < 1e-5
        nnx4.merge_lora(model)
        assert not nnx.state(model, nnx.LoRAParam) and error(logits(model, IDS), after) < 1e-5


def test_they_can_be_filled_again_and_packed_in_nvfp4():
    model, dense = models.load(MIXED), models.load(MIXED, keep_fp8=False)
    models.fill(model, MIXED, model.config.stored_name)
    folders.assert_same_leaves(model, models.load(MIXED))
    for one in (model, dense):
        nnx4.set_weight(one.layers[1].self_attn.o_proj, nvfp4.quantize(np.eye(128, dtype=np.float32)))
        report = nnx4.quantize_model(one, include="o_proj")
        assert nnx4.is_quantized(one.layers[0].self_attn.o_proj) and ("already FP8" in str(report)) == (
            one is model
        )
    folders.assert_same_leaves(*([layer.self_attn.o_proj for layer in one.layers] for one in (model, dense)))


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((), {"share_scales": [("no_such",)]}, "share_scales takes"),
        ((IDS,), {"quantize_x": "static"}, "needs calibration"),
    ],
)
def test_a_failed_swap_leaves_them_in_8_bits(example, options, message):
    model = models.load(MIXED)
    before = nnx.clone(model)
    with pytest.raises(ValueError, match=message):
        nnx4.quantize_model(model, *example, include="o_proj", **options)
    assert jax.tree.structure(model) == jax.tree.structure(before)
    folders.assert_same_leaves(model, before)


def test_from_linear_copies_one_into_nvfp4():
    fp8, dense = (models.load(MIXED, keep_fp8=keep).layers[0].self_attn.o_proj for keep in (True, False))
    folders.assert_same_leaves(nnx4.Linear.from_linear(fp8), nnx4.Linear.from_linear(dense))
    assert not nnx4.is_quantized(fp8)
