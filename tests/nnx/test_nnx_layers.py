"""Each kind of NNX layer computes, once swapped, what the dense layer does with the rounded kernel."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo import MLP, D, assert_close, assert_same_bits, build, call, distance, normal, rounded, twin

import jax_nvfp4 as nvfp4
from jax_nvfp4 import nnx as nnx4

pytestmark = pytest.mark.filterwarnings("error:The model reads")


def layer(cls, *args, **options):
    return build(lambda rngs: cls(*args, rngs=rngs, **options))


# The layer, its input's shape, and its kernel's contracting and batch axes.
KINDS = {
    "linear": (lambda: layer(nnx.Linear, D, D), (2, 3, D), (0,), ()),
    "vector": (lambda: layer(nnx.Linear, D, D, use_bias=False), (D,), (0,), ()),
    "general": (lambda: layer(nnx.LinearGeneral, (4, 8), (2, 16), axis=(-1, 0)), (4, 3, 8), (0, 1), ()),
    "batched": (lambda: layer(nnx.LinearGeneral, D, D, batch_axis={0: 2}), (2, 3, D), (1,), (0,)),
    "heads": (lambda: layer(nnx.Einsum, "...d,ndh->...hn", (2, D, 16), (16, 2)), (2, 3, D), (1,), ()),
    "transposed": (lambda: layer(nnx.Einsum, "bhn,dnh->db", (D, 2, 16), (D,)), (3, 16, 2), (1, 2), ()),
    "per expert": (lambda: layer(nnx.Einsum, "ted,dem->tem", (D, 2, D), (2, D)), (3, 2, D), (0,), (1,)),
    "lora": (lambda: layer(nnx.LoRALinear, D, D, lora_rank=2), (3, D), (0,), ()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_dense_layer(kind):
    make, shape, contracting, batch = KINDS[kind]
    swapped, x = make(), normal(*shape)
    dense = nnx.clone(swapped)
    dense.kernel.set_value(rounded(dense.kernel[...], contracting, batch))
    assert len(nnx4.quantize_model(swapped).swapped) == 1
    assert isinstance(swapped, type(dense))
    assert swapped.kernel.shape == dense.kernel.shape
    assert_close(call(swapped, x), call(dense, x))


@pytest.mark.parametrize("x_dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": jnp.bfloat16},
        {"param_dtype": jnp.bfloat16},
        {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    ],
    ids=str,
)
def test_result_has_the_dense_dtype(options, x_dtype):
    model = nnx.eval_shape(lambda: nnx.Linear(D, D, rngs=nnx.Rngs(0), **options))
    x = jax.ShapeDtypeStruct((3, D), x_dtype)
    before = jax.eval_shape(call, model, x)
    nnx4.quantize_model(model)
    assert jax.eval_shape(call, model, x) == before


def test_attention():
    model, x = layer(nnx.MultiHeadAttention, 2, D, decode=False, keep_rngs=False), normal(2, 3, D)
    dense = nnx.clone(model)
    for name, axes in {"query": (0,), "key": (0,), "value": (0,), "out": (0, 1)}.items():
        getattr(dense, name).kernel.set_value(rounded(getattr(dense, name).kernel[...], axes))
    assert len(nnx4.quantize_model(model).swapped) == 4
    assert_close(call(model, x), call(dense, x))


def test_lora_wrapper_keeps_its_adapter():
    model = build(lambda rngs: nnx.LoRA(D, 2, D, base_module=nnx.Linear(D, D, rngs=rngs), rngs=rngs))
    dense = twin(model)
    assert [line.path for line in nnx4.quantize_model(model).layers] == ["base_module"]
    assert_close(call(model, normal(3, D)), call(dense, normal(3, D)))


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class ReadsItsKernel(nnx.Linear):
    def __call__(self, x):
        return jnp.dot(x, self.kernel[...]) + x @ self.kernel + x @ self.kernel.T


def test_subclass_keeps_its_code_and_pickles():
    model, x = layer(Doubled, D, D), normal(3, D)
    dense = twin(model)
    nnx4.quantize_model(model)
    assert isinstance(model, Doubled) and isinstance(model, nnx4.Linear)
    assert_close(call(model, x), call(dense, x))
    model.dot_general = None  # JAX's own function is beside the point.
    assert_same_bits(pickle.loads(pickle.dumps(model)), model)


def test_code_that_reads_the_kernel_is_right_and_warned():
    model, x = layer(ReadsItsKernel, D, D), normal(3, D)
    dense = twin(model)
    nnx4.quantize_model(model)
    with pytest.warns(UserWarning, match="dequantized on every call"):
        assert_close(call(model, x), call(dense, x))


def test_embedding_and_its_tied_head():
    model = layer(nnx.Embed, D, D)
    with pytest.raises(ValueError, match="only if included"):
        nnx4.quantize_model(model)
    dense = nnx.clone(model)
    dense.embedding.set_value(rounded(dense.embedding[...], (1,)))
    nnx4.quantize_model(model, include="*")

    @nnx.jit
    def use(embed):
        return embed(jnp.array([[0, -1, D]])), embed(jnp.array(5)), embed.attend(normal(3, D))

    (rows, row, logits), (dense_rows, dense_row, dense_logits) = use(model), use(dense)
    np.testing.assert_array_equal(rows, dense_rows)  # NaN past the end, in both.
    np.testing.assert_array_equal(row, dense_row)
    assert_close(logits, dense_logits)


def test_experts():
    model, x, sizes = layer(nnx4.DenseExperts, 2, D, D), normal(6, D), jnp.array([1, 4])
    dense = nnx.clone(model)
    dense.kernel.set_value(rounded(dense.kernel[...], (1,), (0,)))
    nnx4.quantize_model(model)
    assert type(model) is nnx4.Experts
    expected = np.concatenate(
        [
            np.asarray(x[:1]) @ np.asarray(dense.kernel[0]),
            np.asarray(x[1:5]) @ np.asarray(dense.kernel[1]),
            np.zeros((1, D), "f4"),
        ]
    )
    assert_close(call(dense, x, sizes), expected)
    assert_close(call(model, x, sizes), expected)

    scales, pre = jnp.array([1e-3, 2e-3]), 1 + normal(2, D) / 8
    nnx4.set_weight(model, nnx4.get_weight(model), input_scale=scales, pre_quant_scale=pre)
    nnx4.configure(model, quantize_x="static")
    expert = np.array([0, 1, 1, 1, 1, 1])
    x4 = nvfp4.fake_quantize(x * pre[expert], axis=-1, method="absmax", scale=scales[expert])
    assert_close(call(model, x, sizes), call(dense, x4, sizes))


def test_constructor_and_from_linear():
    options = {"kernel_init": lambda key, shape, dtype: normal(*shape), "rngs": nnx.Rngs(0)}
    source = nnx.Linear(D, D, **options)
    copy = nnx4.Linear.from_linear(source, method="absmax")
    assert type(source) is nnx.Linear and isinstance(source.kernel, nnx.Param)
    assert copy.bias is not source.bias
    assert_same_bits(nnx4.get_weight(copy), nvfp4.quantize(source.kernel[...], method="absmax").T)
    assert_same_bits(nnx4.Linear(D, D, method="absmax", **options), copy)
    assert nnx4.get_weight(nnx.eval_shape(lambda: nnx4.Experts(2, D, 48, rngs=nnx.Rngs(0)))).shape == (
        2,
        48,
        D,
    )
    with pytest.raises(ValueError, match="odd number of inputs"):
        nnx4.Linear(3, D, **options)
    with pytest.raises(TypeError, match=r"takes an nnx\.Linear"):
        nnx4.Linear.from_linear(layer(nnx.Embed, D, D))


def test_given_bytes_and_activation_options():
    model = nnx.eval_shape(lambda: nnx.Linear(D, D, rngs=nnx.Rngs(0)))
    w, x, bias, pre = nvfp4.quantize(normal(D, D, seed=1)), normal(3, D), normal(D), 1 + normal(D) / 8
    nnx4.set_weight(model, w.T, bias=bias, input_scale=0.01, pre_quant_scale=pre)
    assert_same_bits(nnx4.get_weight(model), w.T)
    assert model.kernel.input_scale == np.float32(0.01)
    product = functools.partial(nvfp4.matmul, x * pre, w, bias)
    plain = call(model, x)
    assert_close(plain, product())
    nnx4.configure(model, quantize_x="static", prepack=True)
    assert_same_bits(nnx4.get_weight(model), nvfp4.prepack(w.T))
    assert_close(call(model, x), product(quantize_x=True, input_scale=0.01))
    nnx4.configure(model, quantize_x=True, prepack=False)
    assert nnx4.get_weight(model).swizzled_scales is None
    assert_close(call(model, x), product(quantize_x=True))
    assert distance(call(model, x), plain) > 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scale": 0.0}, "positive"),
        ({"input_scale": np.inf}, "finite"),
        ({"pre_quant_scale": np.ones(3)}, r"shape \(32,\)"),
        ({"bias": np.ones(3)}, "bias of shape"),
    ],
)
def test_set_weight_refuses(options, message):
    model = layer(nnx.Linear, D, D)
    with pytest.raises(ValueError, match=message):
        nnx4.set_weight(model, nvfp4.quantize(normal(D, D)), **options)
    assert not nnx4.is_quantized(model)


def test_static_activation_scale_must_exist():
    model = build(MLP)
    with pytest.raises(ValueError, match="needs calibration"):
        nnx4.quantize_model(model, quantize_x="static")
    nnx4.quantize_model(model)
    assert model.up.kernel.input_scale is None
    with pytest.raises(ValueError, match="has no input_scale"):
        nnx4.configure(model, quantize_x="static")


def test_einsum_refuses_other_axes_at_call_time():
    model = layer(nnx.Einsum, "bk,kn->bn", (D, D))
    nnx4.quantize_model(model)
    assert jax.eval_shape(lambda x: model(x, "tbk,kn->nbt"), normal(2, 3, D)).shape == (D, 3, 2)
    with pytest.raises(ValueError, match="contracts other axes"):
        model(normal(3, D), "bn,kn->bk")
