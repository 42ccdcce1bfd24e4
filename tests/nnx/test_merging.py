"""`merge_lora` keeps the update, the bytes that it does not touch, and the sharding."""

import dataclasses

import folders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import random_decoder
from flax import nnx
from meshes import mesh_of, place
from zoo import D, Scanned, assert_same_bits, build, distance, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4

N, K = 256, 136
BASE = np.asarray(normal(K, N))
LOW_RANK = np.asarray(normal(K, 4, seed=1)) @ np.asarray(normal(4, N, seed=2)) / 2


def values(layer):
    return np.asarray(nvfp4.dequantize(nnx4.get_weight(layer), jnp.float32)).T


def adapted(update_of, base=BASE, method="mse"):
    """A layer whose adapter adds `update_of(values)`, and those two matrices."""
    layer = nnx4.Linear(K, N, use_bias=False, method=method, kernel_init=lambda *_: base, rngs=nnx.Rngs(0))
    old = values(layer)
    update = np.float32(update_of(old))
    nnx4.add_lora(layer, K, alpha=2 * K, rngs=nnx.Rngs(0))
    layer.kernel.lora_a[...], layer.kernel.lora_b[...] = jnp.eye(K), jnp.asarray(update / 2)
    return layer, old, update


def share_kept(new, old, update):
    return np.vdot(np.float64(new - old), update) / np.vdot(np.float64(update), update)


def unbiased_error(layer, target):
    """The expected relative error of independent stochastic rounding under the layer's scales."""
    weight = layer.kernel.weight
    ones = dataclasses.replace(weight, codes=jnp.full_like(weight.codes, 0x22))
    step = np.asarray(nvfp4.dequantize(ones, jnp.float32), np.float64).T
    grid, wanted = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), np.abs(target) / step
    reached = np.minimum(wanted, 6)
    above = np.clip(np.searchsorted(grid, reached), 1, 7)
    variance = (grid[above] - reached) * (reached - grid[above - 1]) + (wanted - reached) ** 2
    return np.sqrt((variance * step**2).sum()) / np.linalg.norm(target)


@pytest.mark.parametrize("method", ["mse", "absmax"])
@pytest.mark.parametrize("size", [0.003, 0.03, 0.1, 1, 1000])
def test_an_update_of_any_size_survives_with_less_noise_than_unbiased_rounding(size, method):
    layer, old, update = adapted(lambda _: size * LOW_RANK, method=method)
    bound = unbiased_error(layer, old + update)
    report = nnx4.merge_lora(layer)
    error = distance(values(layer), old + update)
    assert share_kept(values(layer), old, update) == pytest.approx(1, abs=0.07)
    assert error < min(bound, 0.11)
    assert report.swapped[0].error == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("method", ["mse", "absmax"])
@pytest.mark.parametrize("growth", [0.01, 0.5])
def test_an_update_that_pushes_the_largest_codes_outward_survives(growth, method):
    layer, old, update = adapted(lambda old: growth * old, method=method)
    nnx4.merge_lora(layer)
    assert share_kept(values(layer), old, update) == pytest.approx(1, abs=0.07)


def test_a_base_of_zeros_takes_a_small_update():
    layer, _, update = adapted(lambda _: 1e-6 * LOW_RANK, base=0 * BASE)
    nnx4.merge_lora(layer)
    assert distance(values(layer), update) < 0.1


def test_rows_with_no_update_keep_their_bytes_and_a_merge_is_repeatable():
    layer, *_ = adapted(lambda _: 0.01 * LOW_RANK * (np.arange(N) < 100))
    before, other = layer.kernel.weight, nnx.clone(layer)
    nnx4.merge_lora(layer)
    nnx4.merge_lora(other)
    assert_same_bits(layer, other)
    assert_same_bits(layer.kernel.weight[100:], before[100:])


@pytest.mark.parametrize("name", ["llama_modelopt_nvfp4", "llama_modelopt_awq"])
def test_merging_nothing_changes_no_byte(name):
    model = models.load(folders.CHECKPOINTS / name, progress=False)
    before = nnx.clone(model)
    nnx4.add_lora(model, 2, include="layers.0.mlp.down_proj", rngs=nnx.Rngs(0))
    report = nnx4.merge_lora(model)
    assert_same_bits(model, before)
    assert max(line.error for line in report.swapped) < 1e-7


@pytest.mark.parametrize("calibration", [None, [normal(K, K)]], ids=["plain", "calibrated"])
def test_a_dense_merge_survives_a_later_swap(calibration):
    layer, old, update = adapted(lambda _: 0.01 * LOW_RANK, method="absmax")
    nnx4.merge_lora(layer, method=None)
    assert distance(layer.kernel[...], old + update) < 1e-6
    nnx4.quantize_model(layer, calibration=calibration)
    assert share_kept(values(layer), old, update) == pytest.approx(1, abs=0.1)


def test_a_dense_merge_survives_from_linear():
    layer, old, update = adapted(lambda _: 0.01 * LOW_RANK)
    nnx4.merge_lora(layer, method=None)
    copy = nnx4.Linear.from_linear(layer)
    assert share_kept(values(copy), old, update) == pytest.approx(1, abs=0.1)
    nnx4.quantize_model(layer)
    assert_same_bits(copy, layer)


@pytest.mark.parametrize(("size", "method"), [(0.01, "stochastic"), (1, "mse")])
def test_fake_quantization_rounds_a_dense_merge_as_a_swap_does(size, method):
    def loss(layer):
        kernel = nnx4.fake_quantize_model(layer).kernel[...]
        return jnp.vdot(kernel, BASE), kernel

    layer, *_ = adapted(lambda _: size * LOW_RANK)
    nnx4.merge_lora(layer, method=None)
    gradient, traced = nnx.jit(nnx.grad(loss, has_aux=True))(layer)
    _, eager = loss(layer)
    assert nnx4.quantize_model(layer).swapped[0].method == method
    np.testing.assert_array_equal(eager, values(layer))
    np.testing.assert_array_equal(traced, values(layer))
    np.testing.assert_array_equal(gradient["kernel"][...], BASE)


def test_fake_quantization_takes_a_merged_stack_whole():
    model = build(Scanned)
    nnx4.quantize_model(model)
    nnx4.add_lora(model, 2, rngs=nnx.Rngs(0))
    factor = model.layers.up.kernel.lora_b
    factor[...] = 0.003 * normal(*factor.shape)
    nnx4.merge_lora(model, method=None)
    with pytest.raises(ValueError, match="whole stack"):
        nnx.vmap(lambda layer: nnx4.fake_quantize_model(layer).kernel[...])(model.layers.up)
    kernel = nnx4.fake_quantize_model(model).layers.up.kernel[...]
    nnx4.quantize_model(model)
    np.testing.assert_array_equal(kernel, nvfp4.dequantize(nnx4.get_weight(model.layers.up)).mT)


def test_set_weight_leaves_no_trace_of_a_dense_merge():
    layer, *_ = adapted(lambda _: 0.01 * LOW_RANK)
    other = nnx.clone(layer)
    nnx4.merge_lora(layer, method=None)
    nnx4.merge_lora(other)
    nnx4.set_weight(layer, nnx4.get_weight(other))
    assert jax.tree.structure(layer) == jax.tree.structure(other)


@pytest.mark.parametrize("route", ["quantize", "load"])
def test_a_dense_merge_survives_being_saved(tmp_path, route):
    def weight(folder):
        return np.asarray(nvfp4.dequantize(nvfp4.load_checkpoint(tmp_path / folder)[name], jnp.float32))

    name, model = (
        "model.layers.0.mlp.up_proj.weight",
        random_decoder(num_hidden_layers=1, intermediate_size=256),
    )
    nnx4.quantize_model(model, include="gate_up_proj")
    models.save(model, tmp_path / "base")
    nnx4.add_lora(model, 4, rngs=nnx.Rngs(0))
    model.layers[0].mlp.gate_up_proj.kernel.lora_b[...] = 0.01 * normal(4, 512)
    nnx4.merge_lora(model, method=None)
    models.save(model, tmp_path / "merged")
    if route == "quantize":
        models.quantize_checkpoint(tmp_path / "merged", tmp_path / "out", exclude="self_attn")
    else:
        model = models.load(tmp_path / "merged")
        nnx4.quantize_model(model, include="gate_up_proj")
        models.save(model, tmp_path / "out")
    old = weight("base")
    update = folders.read_raw(tmp_path / "merged")[name] - old
    assert share_kept(weight("out"), old, update) == pytest.approx(1, abs=0.15)
    assert "nvfp4_base_scales" not in folders.read_json(tmp_path / "out" / "config.json")
    scales = folders.read_raw(tmp_path / "out")
    assert scales[f"{name}_scale_2"] == scales[f"{name}_scale_2".replace("up_", "gate_")]


def test_an_adapter_that_is_not_finite_changes_nothing():
    model = build(Scanned)
    nnx4.quantize_model(model)
    nnx4.add_lora(model, 2, rngs=nnx.Rngs(0))
    model.layers.up.kernel.lora_b[1, 0, 0] = jnp.inf
    before = nnx.clone(model)
    with pytest.raises(ValueError, match="up gives NaN or infinity"):
        nnx4.merge_lora(model)
    assert_same_bits(model, before)


@pytest.mark.parametrize(
    ("kind", "spec"), [("auto", (None, "model", None)), ("explicit", ("data", None, "model"))]
)
def test_sharding_and_metadata_are_kept(kind, spec):
    mesh = mesh_of(kind)
    layer = build(lambda rngs: nnx.LinearGeneral(D, (4, 8), rngs=rngs))
    dense = place(layer.kernel[...], mesh, *spec)
    layer.kernel.set_value(dense)
    layer.kernel.set_metadata(out_sharding=spec, tag="attention")
    metadata = layer.kernel.get_metadata()
    nnx4.quantize_model(layer)
    packed = [leaf.sharding for leaf in jax.tree.leaves(layer.kernel.weight)]
    nnx4.add_lora(layer, 2, rngs=nnx.Rngs(0))
    layer.kernel.lora_b[...] += 0.01
    other = nnx.clone(layer)
    nnx4.merge_lora(layer)
    assert [leaf.sharding for leaf in jax.tree.leaves(layer.kernel.weight)] == packed
    nnx4.merge_lora(other, method=None)
    assert other.kernel[...].sharding.is_equivalent_to(dense.sharding, 3)
    assert other.kernel.get_metadata() == metadata
    assert distance(other.kernel[...], dense) < 0.15


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_fake_quantization_of_a_sharded_merge(kind):
    layer = build(lambda rngs: nnx.LinearGeneral(D, (4, 8), param_dtype=jnp.bfloat16, rngs=rngs))
    layer.kernel.set_value(place(layer.kernel[...], mesh_of(kind), "data", None, "model"))
    nnx4.quantize_model(layer)
    nnx4.add_lora(layer, 2, rngs=nnx.Rngs(0))
    layer.kernel.lora_b[...] += 0.003
    nnx4.merge_lora(layer, method=None)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        kernel = nnx.jit(lambda layer: nnx4.fake_quantize_model(layer).kernel[...])(layer)
    assert jax.typeof(kernel) == jax.typeof(layer.kernel[...])
    assert nnx4.quantize_model(layer).swapped[0].method == "stochastic"
    expected = np.asarray(nvfp4.dequantize(nnx4.get_weight(layer))).T
    np.testing.assert_array_equal(kernel, expected.reshape(kernel.shape))
