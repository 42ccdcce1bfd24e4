"""A write to a swapped layer is used or refused, and never ignored."""

import folders
import jax
import numpy as np
import pytest
from flax import nnx
from zoo import MLP, D, assert_close, assert_same_bits, build, call, normal, twin

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4

X, NEW = normal(3, D), normal(D, D, seed=1)


@pytest.mark.parametrize(
    "write",
    [
        lambda param: setattr(param, "value", NEW),
        lambda param: setattr(param, "raw_value", NEW),
        lambda param: param.set_value(NEW),
        lambda param: param.__setitem__(..., NEW),
    ],
)
def test_writing_values_is_refused(write):
    model = build(MLP)
    nnx4.quantize_model(model)
    before = nnx.clone(model)
    with pytest.raises(TypeError, match="set_weight"):
        write(model.up.kernel)
    assert_same_bits(model, before)


def test_a_prepacked_copy_never_goes_stale():
    layer = nnx4.Linear(D, D, rngs=nnx.Rngs(0))
    nnx4.configure(layer, prepack=True)
    scales = layer.kernel.block_scales[...] - 8
    with pytest.raises(TypeError, match="prepacked copy"):
        layer.kernel.block_scales[...] = scales
    with pytest.raises(TypeError, match="prepacked copy"):
        layer.kernel.block_scales = nnx4.Packed(scales)
    with pytest.raises(TypeError, match="prepacked copy"):
        layer.kernel.block_scales = layer.kernel.block_scales.replace(scales)
    before = nnx.clone(layer)
    with pytest.raises(TypeError, match="prepacked copy"):
        nnx.update(layer, nnx.state(nnx4.Linear(D, D, rngs=nnx.Rngs(1))))
    assert_same_bits(layer.kernel.weight, before.kernel.weight)
    nnx.update(layer, nnx.state(layer))
    nnx.update(layer, nnx.to_pure_dict(nnx.state(layer)))
    nnx.jit(lambda layer: layer(X))(layer)
    nnx4.set_weight(layer, nvfp4.quantize(NEW))
    assert_same_bits(layer.kernel.weight, nvfp4.prepack(nvfp4.quantize(NEW).T))
    nnx4.configure(layer, prepack=False)
    layer.kernel.block_scales[...] = scales
    assert_same_bits(layer.kernel.weight.block_scales, scales)


def test_a_new_param_is_used_and_can_be_packed():
    model, dense = build(MLP), twin(build(MLP))
    nnx4.quantize_model(model)
    model.up.kernel, dense.up.kernel = nnx.Param(NEW), nnx.Param(NEW)
    assert_close(call(model, X), call(dense, X))
    assert [line.path for line in nnx4.quantize_model(model).swapped] == ["up"]


@pytest.mark.parametrize("swapped", [False, True])
def test_set_weight_keeps_a_tie(swapped):
    model, weight = build(MLP), nvfp4.quantize(NEW)
    model.down.kernel = model.up.kernel
    if swapped:
        nnx4.quantize_model(model)
    nnx4.set_weight(model.up, weight)
    assert model.down.kernel is model.up.kernel
    assert_close(call(model.down, X), nvfp4.matmul(X, weight, model.down.bias[...]))


def test_set_weight_refuses_a_tie_that_it_cannot_keep():
    model = build(lambda rngs: nnx.Dict(embed=nnx.Embed(D, D, rngs=rngs), head=nnx.Linear(D, D, rngs=rngs)))
    model.head.kernel = model.embed.embedding
    with pytest.raises(ValueError, match="tied to Embed"):
        nnx4.set_weight(model.head, nvfp4.quantize(NEW))
    assert model.head.kernel is model.embed.embedding


def test_a_packed_raw_parameter_is_filled_from_a_checkpoint(tmp_path):
    class Raw(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(normal(D, D), tag="raw")

        def __call__(self, x):
            return x @ self.w[...]

    model = Raw()
    nnx4.quantize_model(model, X)
    models.fill(model, folders.create(tmp_path / "in", {"w": np.asarray(NEW)}))
    assert_close(model(X), X @ NEW)
    assert model.w.tag == "raw"


def test_unknown_options_are_refused():
    model = build(MLP)
    nnx4.quantize_model(model)
    for options in {"quantize_x": "no"}, {"prepack": "no"}:
        with pytest.raises(ValueError, match="must be one of"):
            nnx4.configure(model, **options)
    with pytest.raises(ValueError, match="must be one of"):
        model.up.kernel.quantize_x = "no"


def test_a_layer_asks_for_its_own_precision():
    layer = build(lambda rngs: nnx.Linear(D, D, precision="highest", rngs=rngs))
    nnx4.quantize_model(layer)
    # The CPU's kernel has only one precision.
    traced = jax.jit(lambda layer, x: layer(x)).trace(layer, X)
    assert "HIGHEST" in traced.lower(lowering_platforms=("tpu",)).as_text()
