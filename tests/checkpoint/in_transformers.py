"""transformers and PEFT open the folders that we write, we open theirs, and the logits agree.

These need PyTorch, so only `make test-transformers` runs them. `TORCH_PYTHON` is an interpreter with
transformers 5, compressed-tensors and peft, and `TRANSFORMERS_4` a folder that holds transformers 4.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import decoders
import folders
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from decoders import FAMILIES
from flax import nnx
from oracle import error

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4

FORMAT = "compressed-tensors"
IDS = np.random.default_rng(0).integers(3, 64, (2, 16))
# transformers rounds each weight to bfloat16. Quantizing these models moves their logits by more than 0.1.
TOLERANCE = 0.02
MOE = folders.CHECKPOINTS / "qwen3_moe_modelopt"
# transformers finds Gemma 4's experts only when they are stacked and dense.
SOURCES = [MOE, *sorted(path for path in FAMILIES.glob("*_*") if path.name != "gemma4_moe_modelopt")]


def run_transformers(all_folders, path=None, script="transformers_logits.py", ids=IDS):
    for folder in all_folders:
        np.save(folder / "ids.npy", ids)
    command = [os.environ["TORCH_PYTHON"], Path(__file__).with_name(script), *all_folders]
    subprocess.run(command, check=True, env=os.environ | ({"PYTHONPATH": path} if path else {}))


def theirs(folder, path=None):
    run_transformers([folder], path)
    return np.load(folder / "logits.npy")


def ours(folder, ids=IDS):
    return np.asarray(decoders.logits(models.load(folder, dtype=jnp.float32), ids))


def test_a_dense_model_that_was_quantized(tmp_path):
    models.quantize_checkpoint(folders.DENSE, tmp_path, format=FORMAT, exclude="layers.0.mlp")
    logits = theirs(tmp_path)
    assert error(logits, ours(tmp_path)) < TOLERANCE < 0.1 < error(logits, ours(folders.DENSE))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder that has each of `SOURCES` saved again, with inputs left unquantized, and their logits."""
    parent = tmp_path_factory.mktemp("saved")
    for source in SOURCES:
        copy = shutil.copytree(source, tmp_path_factory.mktemp("copy") / source.name)
        tensors = folders.read_raw(copy)
        folders.write_raw(copy, {n: v for n, v in tensors.items() if not re.search(r"\.input_\w*scale$", n)})
        models.save(models.load(copy), parent / source.name, format=FORMAT)
    run_transformers(list(parent.iterdir()))
    return parent


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_a_decoder_that_was_saved(saved, source):
    their_logits, our_logits = np.load(saved / source.name / "logits.npy"), ours(source)
    errors = np.linalg.norm(their_logits - our_logits, axis=-1) / np.linalg.norm(our_logits, axis=-1)
    # With its rounded weights, transformers may send a token to another expert, which later tokens see too.
    assert np.quantile(errors, 0.75) < TOLERANCE


def test_a_mixture_of_experts_in_transformers_4(tmp_path):
    models.save(models.load(MOE), tmp_path, format=FORMAT, quantize_x=False)
    config = folders.read_json(tmp_path / "config.json")
    old_keys = {
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "num_experts": config["num_local_experts"],
    }
    folders.edit_json(tmp_path / "config.json", **old_keys)
    assert error(theirs(tmp_path, os.environ["TRANSFORMERS_4"]), ours(MOE)) < TOLERANCE


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
# Changes to the text model of each family's checkpoint.
OTHER_SETTINGS = {
    "qwen3_5_modelopt": {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_ct": {
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
    },
    "gemma4_moe_modelopt": {"attention_bias": True, "hidden_size_per_layer_input": 16, "top_k_experts": 3},
    "gemma4_e_modelopt": {"attention_k_eq_v": True, "sliding_window": 100, "tie_word_embeddings": False},
    "gemma3_ct": {"final_logit_softcapping": 5.0, "attention_bias": True, "sliding_window": 7},
    "qwen2_modelopt": {
        "use_sliding_window": True,
        "sliding_window": 33,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": YARN,
    },
    "mistral_ct": {"sliding_window": None, "tie_word_embeddings": True},
    "phi3_longrope_ct": {"sliding_window": 50, "num_key_value_heads": 4},
}
LONG_IDS = np.random.default_rng(0).integers(3, 256, (2, 300))


@pytest.fixture(scope="module")
def random_models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("random")
    for name, changes in OTHER_SETTINGS.items():
        config = folders.read_json(FAMILIES / name / "config.json")
        del config["quantization_config"]
        text = config.get("text_config", config) | changes | {"max_position_embeddings": 512}
        (parent / name).mkdir()
        (parent / name / "config.json").write_text(json.dumps(text))
    run_transformers(list(parent.iterdir()), script="transformers_random.py", ids=LONG_IDS)
    return parent


@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_a_model_with_other_settings_over_300_tokens(random_models, name):
    folder = random_models / name
    np.testing.assert_allclose(ours(folder, LONG_IDS), np.load(folder / "logits.npy"), atol=5e-4, rtol=0)


def with_stacked_experts(tensors):
    """transformers reads Gemma 4's experts only as two stacks."""
    for module in {name.partition(".0.down_proj")[0] for name in tensors if ".experts.0.down_proj" in name}:
        count = sum(name.startswith(module) and name.endswith("down_proj.weight") for name in tensors)
        gate, up, down = (
            np.stack([tensors.pop(f"{module}.{e}.{part}_proj.weight") for e in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": np.concatenate([gate, up], 1), f"{module}.down_proj": down}
    return tensors


def with_peft(base, folder, **settings):
    """Returns PEFT's logits on the dequantized base, with the adapter in `folder` or a new one there."""
    tensors = nvfp4.load_checkpoint(base, dtype=jnp.float32)
    dense = {n: nvfp4.dequantize(t) if isinstance(t, nvfp4.NVFP4Array) else t for n, t in tensors.items()}
    dense = with_stacked_experts(dense) if "gemma4" in base.name else dense
    nvfp4.save_checkpoint(folder / "base", dense, folders.read_json(base / "config.json"))
    np.save(folder / "base" / "ids.npy", IDS)
    script = Path(__file__).with_name("peft_logits.py")
    new = [json.dumps(settings)] if settings else []
    subprocess.run(
        [os.environ["TORCH_PYTHON"], script, folder / "base", folder / "adapter", *new], check=True
    )
    return np.load(folder / "adapter" / "logits.npy")


@pytest.mark.parametrize(
    ("base", "mlps"),
    [
        (folders.MODELOPT, "mlp"),
        (FAMILIES / "gemma4_e_modelopt", "mlp"),
        (MOE, ["gate_proj", "up_proj", "layers.0.mlp.down_proj"]),
        (FAMILIES / "gemma4_moe_modelopt", "experts"),
        (FAMILIES / "qwen3_5_moe_ct", ["experts", "shared_expert"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_peft_loads_an_adapter_that_we_trained(tmp_path, base, mlps):
    model = models.load(base, dtype=jnp.float32)
    nnx4.add_lora(model, 4, alpha=8, include=mlps, rngs=nnx.Rngs(0))
    nnx4.add_lora(model, 2, alpha=3, include=["q_proj", "o_proj"], rngs=nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(IDS[:, :-1]), IDS[:, 1:]).mean()

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))

    for _ in range(3):
        step(model, optimizer)
    model.norm.scale[...] *= 1.5
    models.save_adapter(model, tmp_path / "adapter", modules_to_save=["norm", "embed_tokens"])
    assert error(with_peft(base, tmp_path), np.asarray(model(IDS))) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama_modelopt_nvfp4",
            {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 2}},
        ),
        (
            "qwen3_modelopt_tied",
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "o_proj"]},
        ),
        (
            "qwen3_modelopt_tied",
            {"target_modules": r".*\.(0.*up_proj)|lm_head", "alpha_pattern": {"lm_head": 3}},
        ),
        (
            "qwen3_moe_modelopt",
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj"], "lora_alpha": 32},
        ),
    ],
)
def test_we_load_an_adapter_that_peft_made(tmp_path, name, settings):
    base = folders.CHECKPOINTS / name
    logits = with_peft(base, tmp_path, **settings)
    model = models.load(base, adapter=tmp_path / "adapter", dtype=jnp.float32)
    assert error(np.asarray(model(IDS)), logits) < 1e-3 < 0.05 < error(ours(base), logits)
