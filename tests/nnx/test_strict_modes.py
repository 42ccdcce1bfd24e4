"""The swap, calibration and the layers work under JAX's strict modes, with the same results."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from zoo import D, assert_same_bits, build, filled, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import nnx as nnx4

X, IDS, SIZES = normal(64, D).astype(jnp.bfloat16), jnp.arange(64) % D, jnp.array([32, 32])


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        yield


class Mixed(nnx.Module):
    def __init__(self, rngs):
        options = {"param_dtype": jnp.bfloat16, "rngs": rngs}
        self.embed = nnx.Embed(D, D, **options)
        self.linear = nnx.Linear(D, D, **options)
        self.general = nnx.LinearGeneral(D, (2, 16), **options)
        self.einsum = nnx.Einsum("bhn,hnd->bd", (2, 16, D), (D,), **options)
        self.experts = nnx4.DenseExperts(2, D, D, **options)

    def __call__(self, batch):
        ids, sizes = batch
        return self.embed.attend(self.experts(self.einsum(self.general(self.linear(self.embed(ids)))), sizes))


def test_an_nnx_model_from_the_swap_to_the_merge():
    def results(mode):
        model, rngs, smoothing = build(Mixed), nnx.Rngs(0), 1 + np.asarray(normal(D)) / 8
        with mode():
            nnx4.quantize_model(model, include="linear")
            nnx4.quantize_model(model, include="*", calibration=[(IDS, SIZES)], prepack=True)
            nnx4.set_weight(
                model.linear, nnx4.get_weight(model.linear), input_scale=0.01, pre_quant_scale=smoothing
            )
            assert model.linear.kernel.input_scale is not None
            nnx4.configure(model, quantize_x="static")
            nnx4.add_lora(model, 2, alpha=4, rngs=rngs)
            jitted = nnx.jit(Mixed.__call__)(model, (IDS, SIZES))
            eager = model((IDS, SIZES))
            nnx4.merge_lora(model)
        return jitted, eager, jax.tree.leaves(model)

    assert_same_bits(results(strict), results(contextlib.nullcontext))


def test_quantization_aware_training():
    model = build(lambda rngs: nnx.Linear(D, D, param_dtype=jnp.bfloat16, rngs=rngs))
    gradient = nnx.jit(nnx.grad(lambda model, x: nnx4.fake_quantize_model(model)(x).sum()))
    with strict():
        ours = gradient(model, X)
    assert_same_bits(ours, gradient(model, X))


def test_linen():
    module = nn.Dense(D, param_dtype=jnp.bfloat16)
    variables = filled(jax.eval_shape(module.init, jax.random.key(0), X))
    with strict():
        swapped, packed = linen4.quantize_model(module, variables, X)
        results = swapped.apply(packed, X), linen4.Dense(D, param_dtype=jnp.bfloat16).apply(packed, X)
    expected = nvfp4.matmul(X, nvfp4.quantize(variables["params"]["kernel"]), variables["params"]["bias"])
    assert_same_bits(results, (expected, expected))
