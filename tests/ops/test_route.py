"""`route`, on the specification and on a GPU's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from offsets import run_at_offsets
from oracle import BF16, F32, f64, normal, routing

from jax_nvfp4 import route

each_platform = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def assert_routes(found, logits, top_k, normalize=True):
    weights, *indices = routing(logits, top_k, normalize)
    np.testing.assert_allclose(found.weights, weights, rtol=1e-5, atol=1e-30)
    for ours, expected in zip(found[1:], indices, strict=True):
        np.testing.assert_array_equal(ours, expected.astype(np.int32), strict=True)


@each_platform
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [
        (1, 128, 8),
        (3, 1, 1),
        (17, 60, 4),
        (32, 256, 32),
        (33, 129, 3),
        (1001, 512, 10),
        (5, 600, 40),
        (0, 8, 2),
    ],
)
def test_choices_and_their_order(platform, tokens, experts, top_k):
    logits = (4 * normal(tokens, experts, dtype=F32)).astype(BF16)  # So that there are ties.
    logits[: tokens // 3] = logits[:1]  # And popular experts.
    on_device, normalize = jax.device_put(logits, jax.devices(platform)[0]), top_k % 2 == 0
    assert_routes(route(on_device, top_k, normalize=normalize), logits, top_k, normalize)


@each_platform
@pytest.mark.parametrize("tokens", [6, 40])
def test_values_that_are_not_finite_stay_with_their_token(platform, tokens):
    logits = normal(tokens, 20, dtype=F32)
    logits[0], logits[3, 2:], logits[4] = np.nan, -np.inf, 1e30 * logits[4]
    logits[1, 7], logits[2, 9] = np.uint32(0xFFFFFFFF).view(F32), np.inf
    found = jax.device_get(route(jax.device_put(logits, jax.devices(platform)[0]), 4))
    assert np.isnan(found.weights[:3]).all()
    weights, experts, *_ = routing(logits[3:], 4, True)
    np.testing.assert_allclose(found.weights[3:], weights, rtol=1e-5, atol=1e-30)
    np.testing.assert_array_equal(found.experts[3:], experts)
    assert all(len(set(row) & set(range(20))) == 4 for row in found.experts.tolist())
    np.testing.assert_array_equal(np.repeat(range(20), found.group_sizes)[found.positions], found.experts)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 64])
def test_any_offset(tokens):
    logits = normal(tokens, 64, dtype=F32)
    cases = run_at_offsets(
        lambda logits: route(logits, 8), (logits,), lambda count: [(0,) * count, (1,) * count]
    )
    for found in cases.values():
        assert_routes(found, logits, 8)


@pytest.mark.parametrize("normalize", [False, True])
def test_gradient_under_vmap(normalize):
    logits, cotangent = normal(2, 5, 12, dtype=F32), normal(5, 3, dtype=F32)

    def plain(logits):
        weights = jax.lax.top_k(jax.nn.softmax(logits), 3)[0]
        return weights / weights.sum(-1, keepdims=True) if normalize else weights

    def gradient(weights):
        return jax.jit(jax.vmap(jax.grad(lambda logits: jnp.vdot(weights(logits), cotangent))))(logits)

    ours = gradient(lambda logits: route(logits, 3, normalize=normalize).weights)
    np.testing.assert_allclose(ours, gradient(plain), atol=1e-6)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_sharded_tokens(axis_type):
    logits, mesh = (
        normal(8, 16, dtype=F32),
        jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4]),
    )
    with jax.set_mesh(mesh):
        sharded = jax.device_put(logits, jax.P("data"))
        assert_routes(route(sharded, 2), logits, 2)
        gradient = jax.jit(jax.grad(lambda logits: route(logits, 2).weights[:, 0].sum()))(sharded)
    weights, experts, *_ = routing(logits, 2, True)
    np.testing.assert_allclose(f64(gradient)[range(8), experts[:, 0]], weights.prod(1), rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "top_k", "message"),
    [((8,), 1, "tokens, experts"), ((2, 8), 0, "from 1"), ((2, 8), 9, "8 experts")],
)
def test_bad_arguments(shape, top_k, message):
    with pytest.raises(ValueError, match=message):
        route(np.zeros(shape, F32), top_k)
