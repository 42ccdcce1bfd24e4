"""Runs in PyTorch's environment: writes `logits.npy` in an adapter's folder, for the base's `ids.npy`.

With a third argument, PEFT first makes that adapter, with random weights and these settings in JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

base, adapter = map(Path, sys.argv[1:3])
is_wrapper = hasattr(transformers.AutoConfig.from_pretrained(base), "vision_config")
auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
model, loading = auto.from_pretrained(base, dtype=torch.float32, output_loading_info=True)
assert not loading["missing_keys"], loading
with torch.no_grad():
    if sys.argv[3:]:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **json.loads(sys.argv[3])))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(adapter)
    else:
        model = peft.PeftModel.from_pretrained(model, adapter)
    np.save(adapter / "logits.npy", model(torch.from_numpy(np.load(base / "ids.npy")).long()).logits.numpy())
