"""LoRA on a frozen NVFP4 base, and quantization-aware training."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from zoo import MLP, D, Scanned, Unrolled, assert_close, assert_same_bits, build, call, distance, normal, twin

from jax_nvfp4.nnx import Packed, add_lora, fake_quantize_model, is_quantized, merge_lora, quantize_model

X, TARGET = normal(8, D), normal(8, D, seed=1)


def loss_of(model):
    return jnp.square(model(X) - TARGET).mean()


def train(model, wrt, steps=15):
    optimizer = nnx.Optimizer(model, optax.adamw(0.02, weight_decay=0.1), wrt=wrt)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, gradients)
        return loss

    return [float(step(model, optimizer)) for _ in range(steps)]


@pytest.mark.parametrize(("make", "wrt"), [(Unrolled, nnx.LoRAParam), (Scanned, nnx.Param)])
def test_a_stock_optimizer_trains_adapters_and_never_the_packed_weights(make, wrt):
    model = build(make)
    quantize_model(model)
    before, packed = call(model, X), jax.tree.map(jnp.copy, nnx.state(model, Packed))
    add_lora(model, 4, rngs=nnx.Rngs(0))
    assert_close(call(model, X), before)
    losses = train(model, wrt)
    assert losses[-1] < 0.6 * losses[0]
    assert_same_bits(nnx.state(model, Packed), packed)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(("method", "tolerance"), [(None, 2e-3), ("mse", 0.2)])
def test_merging_keeps_what_was_learned(stock, method, tolerance):
    model = build(lambda rngs: MLP(rngs, nnx.LoRALinear, lora_rank=4) if stock else MLP(rngs))
    quantize_model(model)
    if not stock:
        add_lora(model, 4, alpha=8, rngs=nnx.Rngs(0))
    untrained = call(model, X)
    train(model, nnx.LoRAParam)
    trained = call(model, X)
    merge_lora(model, method=method)
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    assert is_quantized(model.up) == (method is not None)
    assert distance(call(model, X), trained) < tolerance < 0.5 < distance(untrained, trained)


def test_quantization_aware_gradients_are_those_at_the_rounded_weights():
    model = build(MLP)
    ours = nnx.jit(nnx.grad(lambda model: loss_of(fake_quantize_model(model))))(model)
    jax.tree.map(assert_close, ours, nnx.jit(nnx.grad(loss_of))(twin(model)))
