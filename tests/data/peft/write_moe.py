"""Runs in PyTorch's environment: writes the adapter of experts in this folder, and PEFT's logits with it."""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

here = Path(__file__).parent
torch.manual_seed(0)
base = here.parent / "checkpoints" / "qwen3_moe_modelopt"
stored, config = load_file(base / "model.safetensors"), json.loads((base / "config.json").read_bytes())
values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
dense = {name: tensor.float() for name, tensor in stored.items() if name.endswith(".weight")}
for name in dense:
    if stored[name].dtype == torch.uint8:
        codes = torch.stack([stored[name] & 15, stored[name] >> 4], -1).flatten(1).long()
        scales = stored[f"{name}_scale"].float().repeat_interleave(16, 1) * stored[f"{name}_scale_2"]
        dense[name] = values[codes] * scales
del config["quantization_config"]
with tempfile.TemporaryDirectory() as folder:
    save_file(dense, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, target_modules="all-linear")
model = peft.get_peft_model(model, settings)
with torch.no_grad():
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    np.save(here / "qwen3_moe_logits.npy", model(torch.arange(3, 11)[None]).logits[0].numpy())
model.peft_config["default"].base_model_name_or_path = base.name
model.save_pretrained(here / "qwen3_moe", save_embedding_layers=False)
(here / "qwen3_moe" / "README.md").unlink()
