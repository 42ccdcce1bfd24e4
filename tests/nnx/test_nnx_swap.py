"""`quantize_model` on whole NNX models: what it takes, what it reports, and what it leaves."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo import (
    MLP,
    D,
    Scanned,
    Unrolled,
    assert_close,
    assert_same_bits,
    build,
    call,
    distance,
    normal,
    rounded,
    twin,
)

from jax_nvfp4 import nnx as nnx4


def abstract(make):
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def test_report():
    model = build(MLP)
    error = distance(rounded(model.up.kernel[...]), model.up.kernel[...])
    report = nnx4.quantize_model(model, exclude="down")
    (up,), (down,) = report.swapped, report.skipped
    assert (up.path, up.shape, up.method, up.bytes_before) == ("up", (D, D), "mse", 4 * D * D)
    assert up.bytes_after == D * D // 2 + D * D // 16 + 4 * D
    assert up.error == pytest.approx(error, rel=1e-4)
    assert (down.note, down.bytes_after) == ("excluded by 'down'", 4 * D * D)
    assert f"{error:.1%}" in str(report)
    assert str(report).endswith("1 swapped, 1 skipped: 8.2 kB -> 4.8 kB")


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"include": "layers.1"}, ["layers.1.down", "layers.1.up"]),
        ({"include": "layers/1?/up"}, ["layers.10.up"]),
        ({"include": ["0.up", re.compile(r"\.2\.d")]}, ["layers.0.up", "layers.2.down"]),
        ({"include": "*.[34].*", "exclude": ["down"]}, ["layers.3.up", "layers.4.up"]),
    ],
)
def test_patterns(patterns, expected):
    model = abstract(lambda rngs: Unrolled(rngs, depth=11))
    assert [line.path for line in nnx4.quantize_model(model, **patterns).swapped] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["up", "dwon"]}, "'dwon' matches no layer. The nearest paths are down"),
        ({"exclude": "u"}, "'u' matches no layer"),
        ({"method": "best"}, "method must be"),
        ({"share_scales": [("up", "gate")]}, "share_scales"),
        ({}, "up hold NaN"),
        ({"include": []}, "Nothing would be packed"),
        ({"exclude": "*"}, r"Nothing would be packed(.|\n)*up: excluded by"),
        ({"quantize_x": "no"}, "quantize_x must be"),
    ],
)
def test_a_failed_swap_changes_nothing(options, message):
    model = build(MLP)
    if not options:
        model.up.kernel.set_value(model.up.kernel[...].at[3, 4].set(jnp.nan))
    before = nnx.clone(model)
    with pytest.raises(ValueError, match=message):
        nnx4.quantize_model(model, **options)
    assert_same_bits(model, before)


def test_swapping_twice_changes_nothing():
    model = build(MLP)
    nnx4.quantize_model(model)
    once = nnx.clone(model)
    report = nnx4.quantize_model(model, include="up", method="absmax")
    assert [line.note for line in report.layers] == ["already NVFP4"] * 2
    assert_same_bits(model, once)


def test_abstract_and_traced_swaps_give_the_same_tree():
    concrete, shapes = build(Scanned), abstract(Scanned)
    nnx4.quantize_model(concrete)
    assert nnx4.quantize_model(shapes).swapped[0].error is None

    def swapped(rngs):
        nnx4.quantize_model(model := Scanned(rngs))
        return model

    for other in shapes, abstract(swapped):
        assert jax.tree.structure(other) == jax.tree.structure(concrete)
        assert [(a.shape, a.dtype) for a in jax.tree.leaves(other)] == [
            (a.shape, a.dtype) for a in jax.tree.leaves(concrete)
        ]


def test_stacked_layers_keep_their_own_scales():
    model = build(Scanned)
    model.layers.up.kernel.set_value(model.layers.up.kernel[...] * jnp.array([1e-4, 1])[:, None, None])
    dense = twin(model, contracting=(1,), batch=(0,))
    nnx4.quantize_model(model)
    assert_close(call(model, normal(3, D)), call(dense, normal(3, D)))


def test_a_scan_that_leaves_out_the_packed_variables_is_named():
    model = abstract(lambda rngs: Scanned(rngs, axes=nnx.StateAxes({nnx.Param: 0, ...: None})))
    nnx4.quantize_model(model)
    with pytest.raises(ValueError, match=r"jax_nvfp4\.nnx\.Packed"):
        jax.eval_shape(call, model, normal(3, D))


class Sharing(nnx.Module):
    def __init__(self, rngs):
        self.first = MLP(rngs)
        self.first.down.kernel = self.first.up.kernel
        self.again = nnx.data({"same": [self.first]})

    def __call__(self, x):
        return self.again["same"][0](self.first(x))


def test_shared_weights_stay_shared():
    model = build(Sharing)
    dense = twin(model)
    with pytest.raises(ValueError, match="excluded by"):
        nnx4.quantize_model(model, exclude="again.same.0.down")
    assert len(nnx4.quantize_model(model).layers) == 1
    assert model.first.up.kernel is model.first.down.kernel
    assert_close(call(model, normal(3, D)), call(dense, normal(3, D)))


class Awkward(nnx.Module):
    def __init__(self, rngs):
        self.plain = nnx.Linear(D, D, rngs=rngs)
        self.odd = nnx.Linear(3, D, rngs=rngs)
        self.complex = nnx.Linear(D, D, param_dtype=jnp.complex64, rngs=rngs)
        self.hooked = nnx.Linear(D, D, dot_general=lambda *args, **kwargs: None, rngs=rngs)
        self.conv = nnx.Conv(D, D, 1, rngs=rngs)
        self.table = nnx.Param(jnp.zeros((D, D)))
        self.borrowed = nnx.Linear(D, D, rngs=rngs)
        self.alias = self.borrowed.kernel
        self.embed = nnx.Embed(D, D, rngs=rngs)
        self.head = nnx.Linear(D, D, rngs=rngs)
        self.head.kernel = self.embed.embedding
        self.summed = nnx.Einsum("bk,kn->b", (D, D), rngs=rngs)
        self.normed = nnx.WeightNorm(nnx.Linear(D, D, rngs=rngs), rngs=rngs)


def test_each_skipped_layer_has_its_reason():
    report = nnx4.quantize_model(abstract(Awkward), include="*")
    assert {line.path: line.note for line in report.skipped} == {
        "alias": "Awkward uses alias directly",
        "complex": "its dtype is complex64",
        "conv": "Conv has no NVFP4 form",
        "embed": "embed and head contract different axes of it",
        "hooked": "it has its own dot_general",
        "normed.layer_instance": "WeightNorm rewrites its kernel",
        "odd": "it has an odd number of inputs (3)",
        "summed": "its equation 'bk,kn->b' sums an axis of one operand alone",
        "table": "Awkward uses table directly",
    }


@pytest.mark.parametrize("swap", [nnx4.quantize_model, nnx4.fake_quantize_model])
def test_a_swap_that_packs_nothing_is_an_error(swap):
    with pytest.raises(ValueError, match="conv: Conv has no NVFP4 form"):
        swap(abstract(Awkward), exclude="plain")
    with pytest.raises(ValueError, match="no matrix of weights"):
        swap(nnx.LayerNorm(D, rngs=nnx.Rngs(0)))


def test_siblings_share_a_second_level_scale():
    model = build(Unrolled)
    largest = max(np.abs(layer.kernel[...]).max() for layer in (model.layers[0].up, model.layers[0].down))
    nnx4.quantize_model(model, share_scales=[("up", "down")])
    scales = [
        [nnx4.get_weight(m).to_packed()[2][0] for m in (block.up, block.down)] for block in model.layers
    ]
    assert scales[0][0] == scales[0][1] == largest / np.float32(6 * 256)
    assert scales[1][0] == scales[1][1] != scales[0][0]


def test_each_dense_kernel_is_freed_as_it_is_packed():
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    model, seen = build(Unrolled), []
    gc.collect()
    start = live_bytes()
    report = nnx4.quantize_model(model, progress=lambda done, total, path: seen.append(live_bytes()))
    saved = report.swapped[0].bytes_before - report.swapped[0].bytes_after
    assert np.allclose(start - np.array(seen), saved * np.arange(1, 5), atol=100)


def test_a_cast_of_the_whole_model_leaves_the_weights():
    model = build(MLP)
    nnx4.quantize_model(model)
    cast = jax.tree.map(
        lambda a: a.astype(jnp.bfloat16) if jnp.issubdtype(a.dtype, jnp.floating) else a, model
    )
    assert_same_bits(cast.up.kernel, model.up.kernel)
