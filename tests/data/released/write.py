"""Wrote this folder. It needs the package of commit 3f70f31, and tests/, on PYTHONPATH."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from released_models import Adapted, Stock, WithRaw, X, swap_and_adapt
from safetensors.numpy import save_file
from zoo import D, build, filled, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import models

HERE = Path(__file__).resolve().parent
trees, expected = {}, {}

trees["arrays"] = {
    "kernel": nvfp4.quantize(normal(D, 48)),
    "stack": nvfp4.quantize(normal(2, 8, 40).astype(jnp.bfloat16), axis=-1, method="absmax", per_row=True),
    "prepacked": nvfp4.prepack(nvfp4.quantize(normal(D, 48, seed=1))),
}
expected |= {f"arrays/{name}": nvfp4.dequantize(w, jnp.float32) for name, w in trees["arrays"].items()}
expected["arrays/product"] = nvfp4.matmul(X, trees["arrays"]["prepacked"], quantize_x=True)

model = swap_and_adapt(build(Adapted), calibration=[normal(2, 3, D, seed=seed) for seed in range(12)])
nnx.update(model, filled(nnx.state(model, nnx.LoRAParam)))
trees["nnx"], expected["nnx"] = nnx.state(model), model(X)
expected["nnx/input_scale"] = model.attention.query.kernel.input_scale

for name, module in {"linen": Stock(), "linen_with_raw": WithRaw()}.items():
    swapped, trees[name] = linen4.quantize_model(
        module, filled(jax.eval_shape(module.init, jax.random.key(0), X)), X
    )
    expected[name] = swapped.apply(trees[name], X)
    print(swapped.nvfp4_report)

with ocp.StandardCheckpointer() as checkpointer:
    for name, tree in trees.items():
        checkpointer.save(HERE / name, tree)

ids = np.arange(64).reshape(4, 16) * 7 % 128
with tempfile.TemporaryDirectory() as folder:
    models.quantize_checkpoint(
        HERE.parent / "checkpoints" / "llama_source_bf16", f"{folder}/out", calibration=[ids] * 8
    )
    decoder = models.load(f"{folder}/out")
models.save(decoder, HERE / "checkpoint")
expected["checkpoint/ids"] = ids[:1, :8]
expected["checkpoint/logits"] = models.load(HERE / "checkpoint", dtype=jnp.float32)(ids[:1, :8])

save_file(
    {name: np.array(value, order="C") for name, value in expected.items()}, HERE / "expected.safetensors"
)
