"""JAX's transformations of matmul, on every implementation, and `explain`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import each_dtype, each_matmul
from oracle import BF16, F32, TOLERANCE, dense, error, f64, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4._backends.common import extension

K, N = 128, 40


@each_matmul
def test_any_rank_and_every_way_to_map(matmul):
    x, stack, biases = normal(2, 3, K, dtype=BF16), random_weight(2, K, N), normal(2, N)
    w, bias = stack[0], biases[0]

    @jax.jit
    def run(x, stack, biases):
        w, bias = stack[0], biases[0]
        return [
            matmul(x[0, 0], w, bias),
            jax.vmap(jax.vmap(lambda row: matmul(row, w, bias)), in_axes=1, out_axes=1)(x),
            jax.vmap(matmul)(x, stack, biases),
            jax.vmap(lambda bias: matmul(x[0], w, bias))(biases),
            jax.vmap(lambda rows: jax.vmap(lambda w: matmul(rows, w))(stack))(x),
            jax.lax.scan(lambda _, layer: (None, matmul(*layer)), None, (x, stack, biases))[1],
        ]

    paired = [matmul.expected(*layer) for layer in zip(x, stack, biases, strict=True)]
    expected = [
        matmul.expected(x[0, 0], w, bias),
        matmul.expected(x, w, bias),
        paired,
        [matmul.expected(x[0], w, bias) for bias in biases],
        [[matmul.expected(rows, w) for w in stack] for rows in x],
        paired,
    ]
    assert max(map(error, run(x, stack, biases), expected)) <= TOLERANCE[BF16]


@each_matmul
def test_a_stack_with_shared_operands_and_on_two_axes(matmul):
    x, stack, bias = normal(3, 2, 5, K, dtype=BF16), random_weight(2, 3, K, N), normal(N)
    scales = np.float32([1e-3, 2e-3, 3e-3])

    @jax.jit
    def run(x, stack, bias, scales):
        def with_scale(scale_bits):
            return matmul(x[0, 0], dataclasses.replace(stack[0, 0], scale_bits=scale_bits))

        return [
            jax.vmap(lambda w: matmul(x[0, 0], w, bias, 2e-3))(stack[0]),
            jax.vmap(lambda w, scale: matmul(x[0, 0], w, None, scale))(stack[0], scales),
            jax.vmap(jax.vmap(matmul), (1, 0))(x, stack),
            jax.vmap(with_scale)(stack.scale_bits[0]),
        ]

    expected = [
        matmul.expected(x[0, 0], stack[0], bias, 2e-3),
        [matmul.expected(x[0, 0], w, None, scale) for w, scale in zip(stack[0], scales, strict=True)],
        matmul.expected(x.swapaxes(0, 1), stack),
        [
            matmul.expected(x[0, 0], dataclasses.replace(stack[0, 0], scale_bits=bits))
            for bits in stack.scale_bits[0]
        ],
    ]
    assert max(map(error, run(x, stack, bias, scales), expected)) <= TOLERANCE[BF16]


@each_matmul
@each_dtype
def test_gradients_reach_x_and_bias(matmul, dtype):
    x, w, bias = normal(2, 3, K, dtype=dtype), random_weight(K, N), normal(N)
    cotangent = normal(2, 3, N, dtype=dtype, seed=2)
    layer = jax.checkpoint(lambda x, bias: matmul(x, w, bias))
    dx, dbias = jax.jit(lambda x, bias: jax.vjp(layer, x, bias)[1](cotangent))(x, bias)
    assert (dx.dtype, dbias.dtype) == (dtype, F32)
    assert error(dx, f64(cotangent) @ dense(w).T) <= TOLERANCE[dtype]
    assert error(dbias, f64(cotangent).sum((0, 1))) < 1e-6


def test_gradients_of_gradients_and_for_each_example():
    x, w = normal(3, K), random_weight(K, N)

    def derivatives(product):
        gradient = jax.grad(lambda row: jnp.sin(product(row)).sum())
        return jax.jit(lambda x: (jax.vmap(gradient)(x), jax.jacrev(gradient)(x[0])))(x)

    with jax.default_matmul_precision("highest"):
        actual = derivatives(lambda row: nvfp4.matmul(row, w, implementation="xla"))
        expected = derivatives(lambda row: row @ dense(w).astype(F32))
    assert max(map(error, actual, expected)) < 1e-5


def test_a_model_with_packed_weights_can_be_differentiated_whole():
    model = {"w": random_weight(K, N), "bias": normal(N)}
    gradients = jax.grad(lambda m: nvfp4.matmul(normal(3, K), m["w"], m["bias"]).sum(), allow_int=True)(model)
    assert gradients["w"].codes.dtype == jax.dtypes.float0
    np.testing.assert_array_equal(gradients["bias"], np.full(N, 3))


def test_only_packed_bytes_are_kept_for_the_backward_pass():
    w = random_weight(K, N)
    pullback = jax.eval_shape(lambda x, w: jax.vjp(lambda x: x @ w, x)[1], normal(3, K), w)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback)) == w.nbytes


@pytest.mark.parametrize("bias", [None, normal(2, 3, N)], ids=["no-bias", "mapped-bias"])
def test_mapping_over_x_makes_one_call_with_more_rows(bias):
    w = random_weight(K, N)
    program = jax.jit(jax.vmap(jax.vmap(lambda row, bias: nvfp4.matmul(row, w, bias)))).trace(
        normal(2, 3, K), bias
    )
    text = program.lower(lowering_platforms=("cpu",)).as_text()
    assert f"tensor<6x{K}xf32>" in text
    assert "while" not in text


def test_shapes_alone():
    kernel, x = jax.ShapeDtypeStruct((2**14, 2**20), BF16), jax.ShapeDtypeStruct((5, 7, 2**14), F32)
    w = jax.eval_shape(nvfp4.quantize, kernel)
    assert (w.shape, w.dtype) == (kernel.shape, BF16)
    y = jax.eval_shape(nvfp4.matmul, x, w)
    assert (y.shape, y.dtype) == ((5, 7, 2**20), F32)


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        jax.enable_x64,
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
    ids=["no-jit", "x64", "no-rank-promotion", "strict-dtypes"],
)
def test_global_settings_change_nothing(setting):
    x, kernel, bias = normal(3, 32, dtype=BF16), normal(2, 32, 8), normal(8)

    def run():
        w = nvfp4.quantize(kernel)
        return nvfp4.matmul(x, w[0], bias, quantize_x=True), nvfp4.ragged_dot(x, w, np.array([1, 2]))

    with setting():
        results = run()
    assert all(map(same_bits, results, run()))


def test_arrays_on_a_device_need_no_implicit_transfer():
    x, kernel, bias, sizes, scale = jax.device_put(
        (normal(3, 32), normal(32, 8), normal(8), np.int32([3]), F32.type(1))
    )
    experts = nvfp4.quantize(kernel[None])
    with jax.transfer_guard("disallow"):
        w = nvfp4.prepack(nvfp4.quantize(kernel, scale=scale))
        again = nvfp4.NVFP4Array.from_packed(*w.to_packed()).T
        results = [
            nvfp4.matmul(x, nvfp4.concatenate([w]), bias, quantize_x=True, input_scale=scale),
            nvfp4.matmul(x, again, quantize_x=True, input_scale=0.5),
            nvfp4.ragged_dot(x, experts, sizes),
            nvfp4.fake_quantize(kernel, scale=0.5),
        ]
    assert all(np.isfinite(result).all() for result in results)


def test_explain_takes_arrays_or_shapes():
    x, w = normal(2, 3, K, dtype=BF16), random_weight(K, N)
    explanation = nvfp4.explain(x, w, normal(N))
    assert (
        explanation == nvfp4.explain((6, K), (K, N)) == nvfp4.explain(x, jax.eval_shape(lambda: w), bias=None)
    )
    assert (explanation.implementation == "xla") == (jax.default_backend() != "gpu" and extension.cpu is None)
    assert str(explanation) == f"{explanation.implementation}: {explanation.reason}"
    assert nvfp4.explain((6, K), (4, K, N), implementation="xla").implementation == "xla"
    with pytest.raises(ValueError, match="x must have shape"):
        nvfp4.explain((6, K + 2), w)


def test_explain_takes_an_abstract_input_scale():
    def explain(scale):
        return nvfp4.explain((6, K), (K, N), quantize_x=True, input_scale=scale)

    assert explain(jax.ShapeDtypeStruct((), F32)) == explain(0.5)
    with pytest.raises(ValueError, match="must be a scalar"):
        explain(jax.ShapeDtypeStruct((2,), F32))


def test_explain_fuses_no_form_around_an_adapter():
    w = random_weight(K, N)
    adapted = nvfp4.apply_lora({"w": w}, nvfp4.init_lora({"w": w}, 2, key=jax.random.key(0)))["w"]
    explanation = nvfp4.explain((6, K), (w, adapted), norm=nvfp4.RMSNorm(), gated="silu")
    assert explanation == nvfp4.explain((6, K), w, preferred_element_type=F32)
    with pytest.raises(ValueError, match="blocked along its last axis"):
        nvfp4.explain((6, N), adapted.T)
