"""The loss to train with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from decoders import FAMILIES, random_decoder
from flax import nnx
from oracle import error
from rewriting import equations

from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4
from jax_nvfp4.models import _loss


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_losses_and_gradients_are_those_of_the_logits(monkeypatch, family):
    """Llama's blocks run as a loop. Gemma's share keys and values, and have inputs of their own."""
    monkeypatch.setattr(_loss, "_CHUNK", 6)
    if family == "llama":
        model, include = random_decoder(num_hidden_layers=2), "v_proj"
        nnx4.quantize_model(model, include="self_attn")
    else:
        model, include = (
            models.load(FAMILIES / "gemma4_e_modelopt", dtype=jnp.float32),
            "layers.0.self_attn.v_proj",
        )
    nnx4.add_lora(model, 2, include=include, rngs=nnx.Rngs(0))
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    ids = np.array([[3, 9, 4, 7, 5, 8], [6, 4, 9, 3, -100, -100]])

    def chunked(model):
        return models.token_losses(model, ids, [6, 4])

    def whole(model):
        known = np.maximum(ids, 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(known)[:, :-1], known[:, 1:])
        return jnp.pad(losses, ((0, 0), (1, 0))) * (ids >= 0)

    def run(loss):
        def both(adapters, frozen):
            losses, pullback = jax.vjp(lambda adapters: loss(nnx.merge(graph, adapters, frozen)), adapters)
            return losses, jnp.stack(jax.tree.leaves(pullback(jnp.ones_like(losses)))[1::2])

        return jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})(adapters, frozen)

    with jax.default_matmul_precision("highest"):
        for got, expected in zip(run(chunked), run(whole), strict=True):
            assert error(got, expected) < 1e-4 < np.abs(expected).max()


def test_no_array_holds_all_the_logits_and_each_block_is_computed_again():
    model, ids = random_decoder(vocab_size=5000), np.zeros((2, 2048), np.int32)
    jaxpr = jax.make_jaxpr(jax.grad(lambda model: models.token_losses(model, ids).sum()))(model)
    sizes = [var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars if 5000 in var.aval.shape]
    assert max(sizes) == 512 * 5000
    assert sum(eqn.params.get("differentiated", False) for eqn in equations(jaxpr)) >= 3


def test_more_blocks_add_no_products_to_the_program():
    def products(count):
        model = nnx.eval_shape(lambda: random_decoder(num_hidden_layers=count))
        loss = jax.grad(lambda model: models.token_losses(model, np.zeros((1, 8), np.int32)).sum())
        return sum(eqn.primitive.name == "dot_general" for eqn in equations(jax.make_jaxpr(loss)(model)))

    assert products(3) == products(5) > 0


def test_bad_ids():
    model = random_decoder(num_hidden_layers=1)
    losses = jax.jit(models.token_losses)(model, np.array([[1, 2, -1, 3], [1, 64, 2, 3]]), np.array([4, 3]))
    assert np.isnan(losses).tolist() == [[False, False, True, True], [False, True, True, False]]
    for ids, lengths in (([1, 2], None), ([[1.0]], None), ([[1, 2]], [1, 2])):
        with pytest.raises(ValueError, match="must"):
            models.token_losses(model, ids, lengths)
