"""Decoder layers of a trained model, whose outliers random weights lack."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import error

from jax_nvfp4 import models
from jax_nvfp4.nnx import quantize_model

# A folder may stand in, where there is no network.
MODEL = os.environ.get("JAX_NVFP4_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.gpu
@pytest.mark.download
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-3), ("bfloat16", 3e-2)])
def test_the_kernels_follow_the_specification(dtype, tolerance):
    model = models.load(MODEL, dtype=dtype)
    model.layers = nnx.List(model.layers[:3])
    quantize_model(model)
    hidden = jax.jit(lambda model, ids: model.hidden_states(ids)[0].astype(jnp.float32))
    for tokens in (1, 12, 200):
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, tokens))
        assert "custom_call @nvfp4_" in hidden.lower(model, ids).as_text()
        assert (
            error(hidden(model, ids), hidden(jax.device_put(model, jax.devices("cpu")[0]), ids)) < tolerance
        )
