"""What version 0.1.0 stored opens whole, and gives the results that it gave then."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from released_models import Adapted, Stock, WithRaw, X, swap_and_adapt
from safetensors.numpy import load_file
from zoo import D, assert_close, call

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import models

FOLDER = Path(__file__).resolve().parents[1] / "data" / "released"
EXPECTED = load_file(FOLDER / "expected.safetensors")


def restore(name, target):
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    target = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), target)
    return ocp.StandardCheckpointer().restore(FOLDER / name, target)


def test_arrays():
    def make():
        kernel, stack = nvfp4.quantize(jnp.ones((D, 48))), jnp.ones((2, 8, 40), jnp.bfloat16)
        return {"kernel": kernel, "stack": nvfp4.quantize(stack, axis=-1), "prepacked": nvfp4.prepack(kernel)}

    arrays = restore("arrays", jax.eval_shape(make))
    for name, w in arrays.items():
        np.testing.assert_array_equal(nvfp4.dequantize(w, jnp.float32), EXPECTED[f"arrays/{name}"])
    prepacked = arrays["prepacked"]
    np.testing.assert_array_equal(prepacked.swizzled_scales, nvfp4.prepack(prepacked).swizzled_scales)
    assert_close(nvfp4.matmul(X, prepacked, quantize_x=True), EXPECTED["arrays/product"])


def test_a_calibrated_nnx_model_with_adapters():
    model = swap_and_adapt(nnx.eval_shape(lambda: Adapted(nnx.Rngs(0))))
    nnx.update(model, restore("nnx", nnx.state(model)))
    assert_close(call(model, X), EXPECTED["nnx"])
    assert model.attention.query.kernel.input_scale == EXPECTED["nnx/input_scale"]


def apply(module, variables):
    with jax.default_matmul_precision("highest"):
        return jax.jit(module.apply)(variables, X)


def test_a_swapped_linen_model():
    swapped, target = linen4.quantize_model(Stock(), jax.eval_shape(Stock().init, jax.random.key(0), X), X)
    assert_close(apply(swapped, restore("linen", target)), EXPECTED["linen"])


def test_a_linen_model_whose_raw_param_was_left_dense():
    shapes = jax.eval_shape(WithRaw().init, jax.random.key(0), X)
    swapped, target = linen4.quantize_model(WithRaw(), shapes, X, exclude="raw")
    variables = restore("linen_with_raw", target)
    assert_close(apply(swapped, variables), EXPECTED["linen_with_raw"])

    # Today's default swap runs that tree too, and a second swap brings it up to date.
    default, target = linen4.quantize_model(WithRaw(), shapes, X)
    assert_close(apply(default, variables), EXPECTED["linen_with_raw"])
    _, migrated = linen4.quantize_model(swapped, variables, X)
    assert jax.tree.structure(migrated) == jax.tree.structure(target)


def test_a_checkpoint():
    model = models.load(FOLDER / "checkpoint", dtype=jnp.float32, progress=False)
    assert_close(call(model, EXPECTED["checkpoint/ids"]), EXPECTED["checkpoint/logits"])
