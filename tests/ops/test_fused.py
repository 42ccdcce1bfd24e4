"""The fused forms, forced on each implementation, against float64."""

import forcing
import fused_forms
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from fused_forms import DENSE, RAGGED, allowed, arguments, run, worst_error
from oracle import BF16, F16, F32, TOLERANCE, normal, random_weight

import jax_nvfp4 as nvfp4

each_backend = pytest.mark.parametrize(
    "implementation", forcing.params(one.implementation for one in forcing.MATMULS if not one.quantize_x)
)


@each_backend
@pytest.mark.parametrize("forms", DENSE)
def test_matmul(implementation, forms):
    forcing.require(implementation)
    for m, k, n, dtype in [(3, 256, 72, BF16), (70, 576, 200, (F16, F32)[DENSE.index(forms) % 2])]:
        call = arguments(forms, m, k, n, dtype)
        results = run(call | {"implementation": implementation})
        assert {y.dtype for y in results} == {dtype}
        assert worst_error(results, call) < allowed(call)


@forcing.each_ragged_dot
@pytest.mark.parametrize("forms", RAGGED)
def test_ragged_dot(implementation, forms):
    forcing.require(implementation)
    call = arguments(forms, 45, 192, 72, (BF16, F16, BF16, F32)[RAGGED.index(forms) % 4], groups=4)
    assert worst_error(run(call | {"implementation": implementation}), call) < allowed(call)


@forcing.each_4_bit_matmul
@pytest.mark.parametrize("forms", ["three bias", "joined silu norm residual"])
def test_x_is_quantized_after_its_norm(matmul, forms):
    forcing.require(matmul.implementation)
    call = arguments(forms, 5, 128, 48)
    results = run(call | {"quantize_x": True, "implementation": matmul.implementation})
    assert worst_error(results, call, rounding=oracle.quantized_rows) < 1e-4


@forcing.each_ragged_dot
def test_ragged_dot_quantizes_x(implementation):
    forcing.require(implementation)
    call = arguments("gather joined silu norm", 9, 64, 24, groups=3)
    results = run(call | {"quantize_x": True, "implementation": implementation})
    assert worst_error(results, call, rounding=oracle.quantized_rows) < 1e-4

    call = arguments("", 9, 64, 24, groups=3)
    call["x"][-1] = np.nan  # It is in no group.
    y = nvfp4.ragged_dot(**call, quantize_x=True, implementation=implementation)
    assert not np.asarray(y[-1]).any()


@each_backend
@pytest.mark.parametrize(("dtype", "large", "small"), [(F16, 1e4, 1e-4), (BF16, 1e16, 1e-16)], ids=str)
def test_a_norm_takes_rows_of_any_magnitude(implementation, dtype, large, small):
    forcing.require(implementation)
    x = (normal(4, 128) * np.array([[large], [small], [1], [0]])).astype(dtype)
    norm = nvfp4.RMSNorm((normal(128, seed=2) * 30).astype(dtype), 1e-36)
    call = {"x": x, "w": random_weight(128, 40), "norm": norm}
    y = nvfp4.matmul(**call, implementation=implementation)
    for row, expected in zip(np.asarray(y), fused_forms.expected(**call)[0], strict=True):
        assert oracle.error(row, expected) < 2 * TOLERANCE[dtype]


@each_backend
def test_only_the_result_is_rounded(implementation):
    """A gate past float16's range is closed, and a residual cancels a product to below its rounding."""
    forcing.require(implementation)
    x, w = normal(4, 128, dtype=F16), random_weight(128, 64)
    gate_bias = np.repeat(np.float32([-1e5, 0]), 32)
    assert not np.asarray(nvfp4.matmul(x, w, gate_bias, gated="silu", implementation=implementation)).any()

    exact = oracle.f64(x) @ oracle.dense(w)
    residual = -exact.astype(F16)
    y = nvfp4.matmul(x, w, residual=residual, implementation=implementation)
    assert oracle.error(y, exact + residual) < 0.05


def test_leading_axes_and_empty_calls():
    call = arguments("joined silu norm residual", 6, 32, 8)
    folded = call | {"x": call["x"].reshape(2, 3, 32), "residual": call["residual"].reshape(2, 3, 8)}
    assert worst_error(run(folded), folded) < 1e-5
    assert run(arguments("joined silu norm residual", 0, 32, 8))[0].shape == (0, 8)
    ys = nvfp4.matmul(normal(2, 32), (random_weight(32, 0), random_weight(32, 8)))
    assert [y.shape for y in ys] == [(2, 0), (2, 8)]


def along_a_direction(call):
    """The derivative of a random sum of the results along a random direction: JAX's, and by differences."""
    function, arrays = fused_forms.function_of(call)
    leaves, tree = jax.tree.flatten(arrays)
    floats = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def replaced(values):
        return tree.unflatten((dict(enumerate(leaves)) | dict(zip(floats, values, strict=True))).values())

    def loss(results):
        return sum((y * normal(*y.shape, seed=20 + i)).sum() for i, y in enumerate(results))

    def moved(index, step):
        values = [oracle.f64(leaves[i]) + (step if i == index else 0) for i in floats]
        return loss(fused_forms.expected(**call | replaced(values)))

    gradients = jax.jit(jax.grad(lambda values: loss(function(replaced(values)))))(
        [leaves[i] for i in floats]
    )
    for index, gradient in zip(floats, gradients, strict=True):
        step = 1e-6 * normal(*gradient.shape, seed=9).astype(np.float64)
        terms = oracle.f64(gradient) * step
        yield terms.sum(), (moved(index, step) - moved(index, -step)) / 2, np.linalg.norm(terms)


@pytest.mark.parametrize(
    ("forms", "groups"),
    [
        ("three norm offset bias", None),
        ("pair gelu_tanh bare_norm bias", None),
        ("joined silu norm residual bias", None),
        ("gather joined gelu norm combine residual", 3),
        ("gather pair", 3),
    ],
)
def test_gradients_reach_every_dense_operand(forms, groups):
    for found, expected, spread in along_a_direction(arguments(forms, 6, 32, 16, groups=groups)):
        assert abs(found - expected) < 5e-3 * spread


def test_a_gradient_saves_no_float32_copy_and_keeps_the_value():
    function, arrays = fused_forms.function_of(arguments("joined silu norm residual", 8, 64, 32, BF16))
    (y,), pull_back = jax.vjp(lambda x: function(arrays | {"x": x}), arrays["x"])
    assert oracle.error(y, function(arrays)[0]) < 2 * TOLERANCE[BF16]
    saved = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(pull_back) if leaf.shape[:1] == (8,)]
    assert sorted(saved) == [((8, 64), BF16)] * 2


@pytest.mark.parametrize(
    ("forms", "groups", "mapped"),
    [
        ("joined silu norm residual", None, ["x"]),
        ("joined silu norm residual", None, ["residual"]),
        ("joined silu norm residual", None, ["norm"]),
        ("three norm bias", None, ["w", "x"]),
        ("pair gelu bias", None, ["bias"]),
        ("gather joined silu combine", 3, ["gather", "combine", "group_sizes"]),
    ],
)
def test_vmap(forms, groups, mapped):
    call = arguments(forms, 4, 32, 16, groups=groups)
    calls = [call, call | {name: jax.tree.map(lambda a: a[::-1], call[name]) for name in mapped}]
    function, arrays = fused_forms.function_of(call)
    stacks = jax.tree.map(lambda *a: np.stack(a), *({name: one[name] for name in mapped} for one in calls))
    results = jax.vmap(lambda some: function(arrays | some))(stacks)
    for i, one in enumerate(calls):
        assert worst_error([y[i] for y in results], one) < TOLERANCE[F32]


X, W, EXPERTS = normal(4, 32), random_weight(32, 16), random_weight(2, 32, 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": ()}, "tuple of 1 to 3"),
        ({"w": (W,) * 4}, "tuple of 1 to 3"),
        ({"w": (W, random_weight(64, 16))}, "differ only in N"),
        ({"w": (W, X)}, r"w\[1\] must be an NVFP4Array"),
        ({"w": (W, W), "bias": normal(16)}, "a tuple of 2"),
        ({"w": (W, W), "residual": normal(4, 16)}, "needs one result"),
        ({"w": (W, random_weight(32, 8)), "gated": "silu"}, "N = 16, 8"),
        ({"w": random_weight(32, 7), "gated": "silu"}, "N = 7"),
        ({"gated": jax.nn.silu}, "must be one of None, 'silu'"),
        ({"gated": "silu", "residual": normal(4, 16)}, r"shape \(4, 8\)"),
        ({"residual": normal(16)}, "pass it as bias"),
        ({"norm": normal(32)}, "must be a jax_nvfp4.RMSNorm"),
        ({"norm": nvfp4.RMSNorm(normal(16))}, r"shape \(32,\)"),
        ({"norm": nvfp4.RMSNorm(epsilon=-1)}, "not be negative"),
        ({"norm": nvfp4.RMSNorm(epsilon=normal(1))}, "Python number"),
        ({"norm": nvfp4.RMSNorm(offset=1)}, "it has none"),
        ({"norm": nvfp4.RMSNorm(), "x": random_weight(32, 4).T}, "needs a dense x"),
    ],
)
def test_matmul_refuses(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nvfp4.matmul(**{"x": X, "w": W} | changes)


def test_a_norm_refuses_an_offset_without_a_gain_as_matmul_does():
    with pytest.raises(ValueError, match="it has none"):
        nvfp4.RMSNorm(offset=1)(X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gather": normal(4)}, "must be integers"),
        ({"gather": np.zeros((4, 1), int)}, r"shape \[M\]"),
        ({"gather": [0], "x": X[:0]}, "no rows"),
        ({"combine": np.zeros((2, 2), int)}, "a pair"),
        ({"combine": (np.zeros((2, 2), int), normal(2))}, "positions' shape"),
        ({"combine": (np.zeros((2, 2), int), normal(2, 2)), "residual": normal(4, 16)}, r"\(2, 16\)"),
    ],
)
def test_ragged_dot_refuses(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nvfp4.ragged_dot(**{"x": X, "w": EXPERTS, "group_sizes": [2, 2]} | changes)
