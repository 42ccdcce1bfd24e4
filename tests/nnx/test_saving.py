"""Swapped models in Orbax."""

import jax
import orbax.checkpoint as ocp
from flax import nnx
from oracle import normal, same_bits

from jax_nvfp4.nnx import quantize_model

X = normal(8, 256)


def test_orbax_restores_a_model_that_was_never_dense(tmp_path):
    def make():
        return nnx.Sequential(
            nnx.Linear(256, 32, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(32, 32, rngs=nnx.Rngs(1))
        )

    model, abstract = make(), nnx.eval_shape(make)
    quantize_model(model)
    quantize_model(abstract)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(model))
    nnx.update(abstract, ocp.StandardCheckpointer().restore(tmp_path / "saved", nnx.state(abstract)))
    assert jax.tree.all(jax.tree.map(same_bits, nnx.state(abstract), nnx.state(model)))
    assert same_bits(abstract(X), model(X))
