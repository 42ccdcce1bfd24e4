"""The models whose stored trees lie in tests/data/released. A change to one makes its tree useless."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from zoo import D, Scanned, normal

from jax_nvfp4 import nnx as nnx4

X = normal(2, 3, D, seed=5)


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(D, D, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, D, decode=False, keep_rngs=False, rngs=rngs)
        self.einsum = nnx.Einsum("btd,dbm->btm", (D, 2, D), (2, D), rngs=rngs)
        self.blocks = Scanned(rngs)
        self.experts = nnx4.DenseExperts(2, D, D, rngs=rngs)
        self.raw = nnx.Param(jnp.zeros((D, D)))

    def __call__(self, x):
        x = self.blocks(self.einsum(self.attention(x + self.embed(jnp.arange(3))[None]))) @ self.raw[...]
        return self.embed.attend(self.experts(x.reshape(6, D), jnp.array([2, 4])))


def swap_and_adapt(model, **options):
    nnx4.quantize_model(model, include="*", **options)
    nnx4.configure(model, prepack=True, include="attention.out")
    nnx4.add_lora(model, 2, alpha=4, rngs=nnx.Rngs(0))
    return model


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.DenseGeneral((2, 16))(x)).reshape(x.shape), None


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(D, D)
        x = nn.MultiHeadAttention(2)(x + embed(jnp.arange(3))[None])
        x = nn.Einsum((16, 2, D), "btd,hnd->btnh")(x)
        x = nn.Einsum((16, D, 2), "btnh,hdn->btd")(x)
        x = nn.Einsum((D, 2, D), "btd,dbm->btm")(x)
        x = nn.DenseGeneral(D, batch_dims=0)(x)
        for axis in 0, 1:
            scan = nn.scan(
                nn.remat(Block), variable_axes={"params": axis}, split_rngs={"params": True}, length=2
            )
            x = scan(name=f"stacked_on_{axis}")(x, None)[0]
        experts = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        x = experts(D, name="experts")(x) * jax.lax.top_k(nn.Dense(4, name="router")(x), 1)[0]
        init = nn.with_partitioning(nn.linear.default_kernel_init, (None, "model"))
        return embed.attend(nn.Dense(D, kernel_init=init)(x))


class WithRaw(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(D)(x) @ self.param("raw", nn.initializers.normal(), (D, D))
