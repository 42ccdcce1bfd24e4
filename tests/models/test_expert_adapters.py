"""Adapters on experts: in a decoder, merged, and in PEFT's files."""

import shutil

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import logits
from flax import nnx
from meshes import mesh_of, place
from oracle import error
from safetensors.numpy import load_file, save_file
from zoo import assert_close, build, filled, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4
from jax_nvfp4.checkpoint import CheckpointError

MOE, PEFT = folders.CHECKPOINTS / "qwen3_moe_modelopt", folders.CHECKPOINTS.parent / "peft"
ADAPTER, WEIGHTS, CONFIG = PEFT / "qwen3_moe", "adapter_model.safetensors", "adapter_config.json"
IDS = np.arange(3, 11)


def load(adapter=None, base=MOE, **options):
    return models.load(base, adapter=adapter, dtype=jnp.float32, **options)


def updates(model):
    """What the last block's adapters add to the experts' gate, up and down, side by side."""
    matrices = []
    for _, layer in sorted(nnx.iter_modules(model.layers[1].mlp.experts), key=lambda item: item[0]):
        if isinstance(layer, nnx4.DenseExperts):
            update = np.zeros(layer.kernel.shape)
            parts = [(p.start, p.lora) for p in getattr(layer, "adapters", {}).values()]
            for start, lora in [(0, layer.kernel.lora)] if layer.kernel.lora else parts:
                update[..., start : start + lora.b.shape[-1]] = lora.scale * np.matmul(lora.a, lora.b)
            matrices.append(update.swapaxes(1, 2).reshape(len(update), -1))
    return np.hstack(matrices)


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (None, ""),
        ("layers", ""),
        ("experts", "gate_up_proj down_proj"),
        (["q_proj", "up_proj"], "up_proj"),
        ("*_proj", "gate_up_proj down_proj"),
    ],
)
def test_experts_are_adapted_when_they_are_named(include, expected):
    def adapt(model):
        nnx4.add_lora(model, 2, include=include, rngs=nnx.Rngs(0))
        return nnx.state(model.layers[1].mlp, nnx.LoRAParam)

    paths = [path for path, _ in nnx.to_flat_state(nnx.eval_shape(adapt, load()))]
    assert {path[-2] if "adapters" in path else path[1] for path in paths} == set(expected.split())


def test_experts_are_trained_on_a_mesh_and_merged():
    layer, x, sizes = (
        build(lambda rngs: nnx4.DenseExperts(4, 32, 32, rngs=rngs)),
        normal(16, 32),
        np.int32([5, 0, 2, 8]),
    )
    nnx4.quantize_model(layer)
    base = nvfp4.dequantize(nnx4.get_weight(layer)).mT
    nnx4.add_lora(layer, 2, alpha=4, include="*", rngs=nnx.Rngs(0))
    graph, adapter, frozen = nnx.split(layer, nnx.LoRAParam, ...)
    adapter = filled(adapter)

    def dense(adapter):
        return base + 2 * jnp.matmul(*jax.tree.leaves(adapter), precision="highest")

    def loss(adapter, frozen, x):
        return jnp.sin(jax.checkpoint(lambda x: nnx.merge(graph, adapter, frozen)(x, sizes))(x)).sum()

    expected = jax.jit(jax.grad(lambda a: jnp.sin(jax.lax.ragged_dot(x, dense(a), sizes)).sum()))(adapter)
    with jax.set_mesh(mesh := mesh_of("explicit")):
        split = jax.tree.map(
            lambda leaf: place(leaf, mesh, None, "model" if leaf.shape[1] > 1 else None), frozen
        )
        got = jax.jit(jax.grad(loss))(place(adapter, mesh), split, place(x, mesh))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_close(a, b)

    nnx.update(layer, adapter)
    other = nnx.clone(layer)
    nnx4.merge_lora(other, method=None)
    assert_close(other.kernel[...], dense(adapter))
    nnx4.merge_lora(layer)
    change, update = nvfp4.dequantize(nnx4.get_weight(layer)).mT - base, dense(adapter) - base
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.1)


def test_pefts_adapter_gives_pefts_logits_and_is_saved_again(tmp_path):
    model = load(ADAPTER)
    assert error(logits(model, IDS), np.load(PEFT / "qwen3_moe_logits.npy")) < 1e-4
    for name, loaded in {"joined": model, "apart": load(ADAPTER, fuse=False)}.items():
        models.save_adapter(loaded, tmp_path / name)
        saved, original = load_file(tmp_path / name / WEIGHTS), load_file(ADAPTER / WEIGHTS)
        stacks = [key for key in original if ".experts." in key]
        assert stacks and all(np.array_equal(saved[key], original[key]) for key in stacks)
    again = load(tmp_path / "joined")
    assert (again.layers[1].mlp.gate.weight[...] == model.layers[1].mlp.gate.weight[...]).all()


@pytest.mark.parametrize("fuse", [True, False])
def test_parts_of_other_ranks_and_scales_come_back(tmp_path, fuse):
    model = load(fuse=fuse)
    nnx4.add_lora(model, 2, alpha=3, include="gate_proj", rngs=nnx.Rngs(0))
    nnx4.add_lora(model, 1, include="up_proj", rngs=nnx.Rngs(1))
    nnx.update(model, filled(nnx.state(model, nnx.LoRAParam)))
    models.save_adapter(model, tmp_path)
    assert error(updates(load(tmp_path, fuse=fuse)), updates(model)) < 1e-6


def rewritten(folder, change, **settings):
    shutil.copytree(ADAPTER, folder)
    folders.edit_json(folder / CONFIG, **settings)
    tensors = {name: value for name, value in load_file(folder / WEIGHTS).items() if ".experts." in name}
    save_file({name: value.copy() for name, value in change(tensors).items()}, folder / WEIGHTS)
    return folder


def test_the_names_of_transformers_4_and_the_axes_of_an_older_peft(tmp_path):
    model = load(ADAPTER)
    count, width = model.config.mixture.num_experts, model.config.mixture.intermediate_size

    def stacks(tensors):
        for name in (name.removesuffix(".lora_A.weight") for name in tensors if "lora_A" in name):
            a, b = tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"]
            yield name, a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count)

    def one_by_one(tensors):
        apart = {}
        for name, a, b in stacks(tensors):
            parts = (
                {"gate_proj": b[:width], "up_proj": b[width:]} if "base_layer" in name else {"down_proj": b}
            )
            for e, part in ((e, part) for e in range(count) for part in parts):
                layer = f"{name.removesuffix('.base_layer')}.{e}.{part}"
                apart |= {f"{layer}.lora_A.weight": a[e], f"{layer}.lora_B.weight": parts[part][..., e]}
        return apart

    def swapped(tensors):
        return {
            f"{name}.lora_{factor}.weight": value
            for name, a, b in stacks(tensors)
            for factor, value in (("A", b.T.reshape(-1, len(b))), ("B", a.T.reshape(a.shape[2], -1)))
        }

    old = {"target_modules": r".*experts\..*", "target_parameters": None}
    old |= {"rank_pattern": {"(gate|up)_proj": 4}, "alpha_pattern": {"(gate|up)_proj": 6}}
    assert error(updates(load(rewritten(tmp_path / "4", one_by_one, **old))), updates(model)) < 1e-6
    old = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"], "peft_version": "0.18.1"}
    assert error(updates(load(rewritten(tmp_path / "old", swapped, **old))), updates(model)) < 1e-6

    for name, parameters in {
        "fewer": ["down_proj"],
        "more": [*old["target_parameters"], "gate.weight"],
    }.items():
        with pytest.raises(CheckpointError, match=r"that adapter_config.json selects|no tensor for"):
            load(rewritten(tmp_path / name, dict, target_modules=[], target_parameters=parameters))


def test_quantize_merges_into_a_dense_stack(tmp_path):
    tensors, config = nvfp4.load_checkpoint(MOE, dtype=jnp.float32), folders.read_json(MOE / "config.json")
    dense = {
        name: nvfp4.dequantize(t) if isinstance(t, nvfp4.NVFP4Array) else t for name, t in tensors.items()
    }
    for module in {name.partition(".experts.")[0] + ".experts" for name in dense if ".experts." in name}:
        gate, up, down = (
            np.stack([dense[f"{module}.{e}.{part}_proj.weight"] for e in range(config["num_local_experts"])])
            for part in ("gate", "up", "down")
        )
        dense = {name: value for name, value in dense.items() if not name.startswith(module)}
        dense |= {f"{module}.gate_up_proj": np.hstack([gate, up]), f"{module}.down_proj": down}
    nvfp4.save_checkpoint(tmp_path / "dense", dense, config)
    adapter = rewritten(
        tmp_path / "adapter",
        lambda tensors: {name: value for name, value in tensors.items() if "base_layer" not in name},
        target_modules=[],
        target_parameters=["down_proj"],
    )
    for out, merged in (("plain", None), ("merged", adapter)):
        models.quantize_checkpoint(
            tmp_path / "dense", tmp_path / out, adapter=merged, exclude=["self_attn", "layers.0"]
        )
    name, lora = (
        "model.layers.1.mlp.experts.1.down_proj.weight",
        load(ADAPTER).layers[1].mlp.experts.down_proj.adapters["down_proj"].lora,
    )
    old, new = (
        nvfp4.dequantize(nvfp4.load_checkpoint(tmp_path / f)[name], jnp.float32) for f in ("plain", "merged")
    )
    update = lora.scale * (lora.a[1] @ lora.b[1]).T
    assert np.vdot(new - old, update) / np.vdot(update, update) == pytest.approx(1, abs=0.15)
