"""Runs in PyTorch's environment: saves a random model for each folder's config, and its `logits.npy`.

They are computed in float64. In float32, transformers' own rounding reaches 8e-4 over 300 tokens of Qwen3.5.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

torch.set_grad_enabled(False)
models = {}
for folder in map(Path, sys.argv[1:]):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(weight + 0.3 * noise if weight.ndim == 1 else noise * 1.5 * weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    models[folder] = model.eval()

# Norms, attention and DeltaNet convert to float32 whatever the model's dtype is.
torch.float32 = torch.float = torch.float64
torch.Tensor.float = torch.Tensor.double
torch.set_default_dtype(torch.float64)
for folder, model in models.items():
    ids = torch.from_numpy(np.load(folder / "ids.npy")).long()
    np.save(folder / "logits.npy", model.double()(ids).logits.numpy())
