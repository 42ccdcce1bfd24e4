"""Runs in PyTorch's environment: writes the adapter in this folder, and PEFT's logits with it."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers

here = Path(__file__).parent
torch.manual_seed(0)
base = here.parent / "checkpoints" / "llama_source_bf16"
config = peft.LoraConfig(
    task_type="CAUSAL_LM",
    r=2,
    lora_alpha=3,
    use_rslora=True,
    target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
    layers_to_transform=[1],
    rank_pattern={"v_proj": 4},
    alpha_pattern={r"mlp\.up_.*": 1},
    modules_to_save=["post_attention_layernorm"],
)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
with torch.no_grad():
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    np.save(here / "logits.npy", model(torch.arange(3, 11)[None]).logits[0].numpy())
model.peft_config["default"].base_model_name_or_path = base.name
model.save_pretrained(here / "llama", save_embedding_layers=False)
(here / "llama" / "README.md").unlink()
