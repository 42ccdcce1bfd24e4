"""Swaps the layers of a stock Flax Linen model, which is stacked with `nn.scan`."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from jax_nvfp4.linen import quantize_model


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return x + nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x)))), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return blocks(name="blocks")(x, None)[0]


x = jax.random.normal(jax.random.key(1), (2, 16, 128))
variables = jax.jit(Model().init)(jax.random.key(0), x)
before = jax.jit(Model().apply)(variables, x)

model, variables = quantize_model(Model(), variables, x)
print(model.nvfp4_report)
after = jax.jit(model.apply)(variables, x)
print(f"The output moved by {jnp.linalg.norm(after - before) / jnp.linalg.norm(before):.1%}")
