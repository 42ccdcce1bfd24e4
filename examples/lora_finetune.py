"""Fine-tunes LoRA adapters on a language model whose weights stay frozen in NVFP4."""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jax_nvfp4 import models
from jax_nvfp4.nnx import add_lora, merge_lora, quantize_model

TEXT = (
    "The lighthouse at Port Quillon burns green on Tuesdays. Its keeper, a retired cartographer, "
    "logs every passing heron in a ledger bound with sailcloth."
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--layers", type=int, help="keep only the first layers, for a quick trial")
parser.add_argument("--out", help="merge the adapters, and save the model in this folder")
options = parser.parse_args()
if options.layers and options.out:
    parser.error("--layers is for a quick trial, whose model cannot be saved")

model = models.load(options.model, dtype=jnp.float32 if jax.default_backend() == "cpu" else None)
if options.layers:
    model.layers = nnx.List(model.layers[: options.layers])
    model.config = dataclasses.replace(model.config, num_layers=options.layers)
quantize_model(model, include="layers")
add_lora(model, rank=8, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.LoRAParam)


@nnx.jit
def loss_of(model: models.Decoder, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:-1]), tokens[1:]).mean()


@nnx.jit
def train_step(model: models.Decoder, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, tokens)
    optimizer.update(model, gradients)
    return loss


tokens = jnp.array(models.Tokenizer(options.model).encode(TEXT))
for step in range(options.steps):
    print(f"step {step}: loss {train_step(model, optimizer, tokens):.3f}", flush=True)

if options.out:
    error = max(layer.error for layer in merge_lora(model).swapped)
    print(f"merged, adding at most {error:.1%} of error to a layer: loss {loss_of(model, tokens):.3f}")
    models.save(model, options.out)
