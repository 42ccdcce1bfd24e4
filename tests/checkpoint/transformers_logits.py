"""Runs in PyTorch's environment: writes `logits.npy` in each folder, for the `ids.npy` there."""

import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

for folder in map(Path, sys.argv[1:]):
    is_wrapper = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    # transformers 5 drops these, which is why their block scales come with them multiplied in.
    dropped = re.compile(r"\.experts\.\d+\.\w+\.weight_global_scale$")
    loading["unexpected_keys"] = [key for key in loading["unexpected_keys"] if not dropped.search(key)]
    assert not any(loading.values()), (folder, loading)
    ids = torch.from_numpy(np.load(folder / "ids.npy")).long()
    with torch.no_grad():
        model(ids)  # The first call decompresses the weights, always to bfloat16.
        np.save(folder / "logits.npy", torch.nn.Module.float(model)(ids).logits.numpy())
