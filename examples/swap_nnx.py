"""Packs a Flax NNX model's stock layers and raw parameters in NVFP4, with no edit to the model."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_nvfp4.nnx import quantize_model


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (4 * width, width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(x)
        return x + nnx.gelu(self.up(x)) @ self.down[...]


model = Block(128, nnx.Rngs(0))
forward = nnx.jit(lambda model, x: model(x))
x = jax.random.normal(jax.random.key(1), (2, 16, 128))
before = forward(model, x)

print(quantize_model(model, x, exclude="attention.out"))
print(f"The output moved by {jnp.linalg.norm(forward(model, x) - before) / jnp.linalg.norm(before):.1%}")
