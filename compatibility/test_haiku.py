"""Haiku's attention, MLP and LSTM, under its own `layer_stack` and `dynamic_unroll`."""

import haiku as hk
import jax
import jax.numpy as jnp


def test_haiku(check):
    def block(x):
        x += hk.MultiHeadAttention(4, 16, w_init=hk.initializers.VarianceScaling())(x, x, x)
        return x + hk.nets.MLP([96, 64])(x)

    @hk.without_apply_rng
    @hk.transform
    def model(tokens):
        table, lstm = hk.Embed(256, 64), hk.LSTM(64)
        x = hk.layer_stack(2)(hk.remat(block))(table(tokens))
        return hk.dynamic_unroll(lstm, x, lstm.initial_state(None))[0] @ table.embeddings.T

    tokens = 31 * jnp.arange(8)
    check(model.apply, jax.jit(model.init)(jax.random.key(0), tokens), tokens, not_multiplied=[".b"])
