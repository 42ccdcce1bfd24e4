"""transformers opens the compressed-tensors folders that we write, and gives our logits. So does PEFT.

These need PyTorch, so only `make test-transformers` runs them. `TORCH_PYTHON` is an interpreter with
transformers 5, compressed-tensors and peft, and `TRANSFORMERS_4` a folder that holds transformers 4.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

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


def theirs(folder, path=""):
    np.save(folder / "ids.npy", IDS)
    command = [os.environ["TORCH_PYTHON"], Path(__file__).with_name("transformers_logits.py"), folder]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    return np.load(folder / "logits.npy")


def ours(folder):
    return np.asarray(models.load(folder, dtype=jnp.float32)(IDS))


def test_a_dense_model_that_was_quantized(tmp_path):
    models.quantize_checkpoint(folders.DENSE, tmp_path, format=FORMAT, exclude="layers.0.mlp")
    logits = theirs(tmp_path)
    assert error(logits, ours(tmp_path)) < TOLERANCE < 0.1 < error(logits, ours(folders.DENSE))


@pytest.mark.parametrize("name", ["gemma4_e_modelopt", "phi3_modelopt", "qwen3_5_modelopt"])
def test_a_decoder_that_was_saved(tmp_path, name):
    """Two of these are multimodal wrappers, and Qwen3.5 has FP8 layers. Inputs stay unquantized here."""
    source = shutil.copytree(FAMILIES / name, tmp_path / "in")
    folders.write_raw(source, {n: v for n, v in folders.read_raw(source).items() if "input_scale" not in n})
    models.save(models.load(source), tmp_path / "out", format=FORMAT)
    assert error(theirs(tmp_path / "out"), ours(source)) < TOLERANCE


def test_a_mixture_of_experts_in_transformers_4(tmp_path):
    models.save(models.load(MOE), tmp_path, format=FORMAT, quantize_x=False)
    config = folders.read_json(tmp_path / "config.json")
    old_keys = {
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "num_experts": config["num_local_experts"],
    }
    folders.edit_json(tmp_path / "config.json", **old_keys)
    assert error(theirs(tmp_path, os.environ["TRANSFORMERS_4"]), ours(MOE)) < TOLERANCE


def test_a_mixture_of_experts_in_transformers_5(tmp_path):
    """transformers 5.27 leaves out the second-level scale of routed experts, so here it is 1."""
    tensors = {name: value for name, value in nvfp4.load_checkpoint(MOE).items() if "input_scale" not in name}
    for name in tensors:
        if ".experts." in name:
            tensors[name] = nvfp4.quantize(nvfp4.dequantize(tensors[name]), axis=-1, scale=1.0)
    nvfp4.save_checkpoint(tmp_path, tensors, folders.read_json(MOE / "config.json"), format=FORMAT)
    assert error(theirs(tmp_path), ours(tmp_path)) < TOLERANCE


def with_peft(base, folder, **settings):
    """Returns PEFT's logits on the dequantized base, with the adapter in `folder` or a new one there."""
    tensors = nvfp4.load_checkpoint(base, dtype=jnp.float32)
    dense = {n: nvfp4.dequantize(t) if isinstance(t, nvfp4.NVFP4Array) else t for n, t in tensors.items()}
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
        ("qwen3_moe_modelopt", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_we_load_an_adapter_that_peft_made(tmp_path, name, settings):
    base = folders.CHECKPOINTS / name
    logits = with_peft(base, tmp_path, **settings)
    model = models.load(base, adapter=tmp_path / "adapter", dtype=jnp.float32)
    assert error(np.asarray(model(IDS)), logits) < 1e-3 < 0.05 < error(ours(base), logits)
