"""The fused forms that `accept_packed` finds in other people's programs, and those that it must leave."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from meshes import mesh_of, place
from oracle import BF16, F32, error, normal, random_weight
from rewriting import check_on_random_bytes, equations, run_unoptimized

import jax_nvfp4 as nvfp4

K, N = 32, 48
SIZES = np.int32([2, 0, 4])


def arguments(dtype=F32, rows=(2, 3)):
    shapes = {"a": (K, N), "b": (K, N), "c": (K, 16), "d": (K, K), "down": (N, K)}
    shapes |= {"e": (3, K, N), "f": (3, K, N), "e_down": (3, N // 2, K)}
    weights = {
        name: random_weight(*shape, seed=i).astype(dtype) for i, (name, shape) in enumerate(shapes.items())
    }
    dense = {"gain": normal(K, dtype=dtype, seed=2), "bias": normal(N, dtype=dtype, seed=3)}
    return weights | dense | {"sizes": SIZES}, normal(*rows, K, dtype=dtype)


def forms_in(fn, *args):
    """Each product's forms, as words in alphabetical order."""
    signatures = (
        eqn.params.get("signature") for eqn in equations(jax.make_jaxpr(nvfp4.accept_packed(fn))(*args))
    )
    return sorted(
        " ".join(sorted(one.operation.fusion.forms(dict.fromkeys(leaf.operand for leaf in one.leaves))))
        for one in filter(None, signatures)
    )


def check(fn, expected, dtype=F32, rows=(2, 3)):
    p, x = arguments(dtype, rows)
    assert forms_in(fn, p, x) == sorted(expected)
    if expected == [""]:  # Nothing has moved.
        return

    def both(p, x):
        return nvfp4.accept_packed(fn)(p, x), fn(nvfp4.dequantize_params(p), x)

    with jax.default_matmul_precision("highest"):
        found, wanted = map(jax.tree.leaves, run_unoptimized(both, p, x))
    for a, b in zip(found, wanted, strict=True):
        assert a.dtype == b.dtype
        assert error(a, b) < (2e-5 if dtype == F32 else 2e-2)


def llama_norm(x, gain, epsilon=0.1):
    wide = x.astype(jnp.float32)
    return gain * (wide * lax.rsqrt(jnp.power(wide, 2).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)


def gemma_norm(x, gain):
    normed = x * lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 0.1)
    return normed * (1 + jnp.expand_dims(gain, axis=range(x.ndim - 1)))


def maxtext_norm(x, gain):
    wide = jnp.asarray(x, jnp.float32)
    y = jnp.asarray(wide * lax.rsqrt(jnp.mean(lax.square(wide), axis=-1, keepdims=True) + 0.1), x.dtype)
    return checkpoint_name(jnp.einsum("i...k,...k->i...k", y, jnp.asarray(gain, x.dtype) + 1.0), "norm")


def nnx_norm(x, gain):
    norm = nnx.RMSNorm(K, epsilon=0.1, dtype=x.dtype, rngs=nnx.Rngs(0))
    norm.scale = nnx.Param(gain)
    return norm(x)


def mean_square(x, axis=-1):
    return jnp.mean(x * x, axis, keepdims=True)


NORMS = {
    "Llama": (llama_norm, "norm"),
    "Gemma": (gemma_norm, "norm norm_offset"),
    "MaxText": (maxtext_norm, "norm norm_offset"),
    "NNX": (nnx_norm, "norm"),
    "Linen": (lambda x, gain: linen.RMSNorm(0.1).apply({"params": {"scale": gain}}, x), "norm"),
    "by division, with no gain": (lambda x, gain: x / jnp.sqrt(mean_square(x)), "norm"),
    "in a jit, under vmap": (jax.vmap(jax.jit(llama_norm), (0, None)), "norm"),
    "a layer norm": (
        lambda x, gain: linen.LayerNorm(use_bias=False).apply({"params": {"scale": gain}}, x),
        "",
    ),
    "epsilon outside the root": (lambda x, gain: x / (jnp.sqrt(mean_square(x)) + 1e-6), ""),
    "the sum, not the mean": (lambda x, gain: x * lax.rsqrt((x * x).sum(-1, keepdims=True)), ""),
    "over another axis": (lambda x, gain: x * lax.rsqrt(mean_square(x, 1)), ""),
    "for each head": (lambda x, gain: llama_norm(x.reshape(6, 2, 16), gain[:16]).reshape(x.shape), ""),
    "of another array": (lambda x, gain: x * lax.rsqrt(mean_square(x[::-1])), ""),
    "of a transposed x": (lambda x, gain: llama_norm(x, gain).swapaxes(0, 1), ""),
    "a gain for each row": (lambda x, gain: llama_norm(x, gain[:3, None]), ""),
    "a scaled gain": (lambda x, gain: llama_norm(x, 1.5 * gain), ""),
    "with a soft cap": (lambda x, gain: 2.0**30 * jnp.tanh(llama_norm(x, gain) / 2**30), ""),
    "with a bias": (lambda x, gain: llama_norm(x, gain) + gain, ""),
    "no gradient through the mean": (lambda x, gain: x * lax.rsqrt(lax.stop_gradient(mean_square(x))), ""),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    norm, forms = NORMS[name]
    check(lambda p, x: norm(x, p["gain"]) @ p["a"], [forms])
    if forms:
        assert forms_in(lambda p, x: norm(x, p["gain"]) @ p["a"], *arguments(BF16, (1, 1))) == [forms]


def widened(g, u):
    return (jax.nn.silu(g.astype(jnp.float32)) * u.astype(jnp.float32)).astype(g.dtype)


GATES = {
    "silu": (lambda g, u: jax.nn.silu(g) * u, "silu"),
    "in float32": (widened, "silu"),
    "spelled out": (lambda g, u: u * g / (1 + jnp.exp(-g)), "silu"),
    "up first": (lambda g, u: g * jax.nn.silu(u), "silu"),
    "gelu": (lambda g, u: jax.nn.gelu(g, approximate=False) * u, "gelu"),
    "gelu by erf": (lambda g, u: 0.5 * g * (1 + lax.erf(g / 2**0.5)) * u, "gelu"),
    "gelu by tanh": (lambda g, u: u * jax.nn.gelu(g), "gelu_tanh"),
    "quick gelu": (lambda g, u: g * jax.nn.sigmoid(1.702 * g) * u, None),
    "clamped far out": (lambda g, u: jax.nn.silu(jnp.minimum(g, 1e5)) * u, None),
    "with a soft cap": (lambda g, u: jax.nn.silu(g) * (2.0**20 * jnp.tanh(u / 2**20)), None),
    "shifted": (lambda g, u: jax.nn.silu(g) * (u + 1), None),
    "relu": (lambda g, u: jax.nn.relu(g) * u, None),
    "with its activation returned": (lambda g, u: (a := jax.nn.silu(g), a * u), None),
}


@pytest.mark.parametrize("name", GATES)
def test_gates(name):
    gate, activation = GATES[name]

    def fn(p, x):
        return gate(x @ p["a"] + p["bias"], x @ p["b"])

    check(fn, ["gated" if activation else "weights"])
    program = jax.make_jaxpr(nvfp4.accept_packed(fn))(*arguments(BF16))
    (signature,) = filter(None, (eqn.params.get("signature") for eqn in equations(program)))
    assert signature.operation.fusion.activation == activation


def by_halves(y):
    return jax.nn.silu(y[..., : N // 2]) * y[..., N // 2 :]


def by_axis(y, shape, axis):
    y = jnp.moveaxis(y.reshape(2, 3, *shape), axis, -2)
    return jax.nn.gelu(y[..., 0, :]) * y[..., 1, :]


def layer(p, x, wrap=lambda f: f):
    linear = wrap(lambda x, w: jnp.einsum("btd,df->btf", x, w))
    h = llama_norm(x, p["gain"])
    q, k, v = linear(h, p["a"]), jnp.tanh(linear(h, p["c"])), linear(h, p["b"]) + p["bias"]
    x = x + linear(jnp.sin(q - v) * k[..., :1], p["down"])
    h = llama_norm(x, p["gain"])
    return x + linear(jax.nn.silu(linear(h, p["a"])) * linear(h, p["b"]), p["down"])


def experts(p, x, total=lambda y, w: (y * w[..., None]).sum(1), take=lambda a, i: a[i]):
    tokens, order = x[0], jnp.int32([2, 0, -2, 1, 0, 2])
    y = lax.ragged_dot(take(llama_norm(tokens, p["gain"]), order), p["e"], SIZES)
    y = lax.ragged_dot(by_halves(y), p["e_down"], SIZES)
    weights = jax.nn.softmax(x[1, :, :2])
    return tokens + total(take(y, jnp.int32([[1, 4], [3, 2], [0, 5]])), weights)


LAYER = ["norm weights", "residual", "gated norm", "residual"]
EXPERTS = ["gated gather norm", "combine residual"]
PROGRAMS = {
    "split": (lambda p, x: widened(*jnp.split(x @ p["a"], 2, -1)), ["gated"]),
    "slices": (lambda p, x: by_halves(x @ p["a"] + p["bias"]), ["gated"]),
    "an axis of two": (lambda p, x: by_axis(x @ p["a"], (2, -1), -2), ["gated"]),
    "unstacked": (lambda p, x: widened(*jnp.unstack((x @ p["a"]).reshape(6, 2, -1), axis=1)), ["gated"]),
    "unstacked rows": (lambda p, x: widened(*jnp.unstack(x @ p["a"])), [""]),
    "interleaved": (lambda p, x: by_axis(x @ p["a"], (-1, 2), -1), [""]),
    "the second half as gate": (lambda p, x: widened(*jnp.split(x @ p["a"], 2, -1)[::-1]), [""]),
    "halves of the rows": (lambda p, x: widened(*jnp.split(x @ p["a"], 2, 0)), [""]),
    "a gate of another x": (lambda p, x: widened(x @ p["a"], jnp.sin(x) @ p["b"]), ["", ""]),
    "four of one x": (lambda p, x: [x @ p[name] for name in "abcd"], ["weights", ""]),
    "two of one x, and a sum": (lambda p, x: [x @ p["d"] + x, x @ p["b"]], ["weights"]),
    "one of a rounded x": (lambda p, x: [x.astype(BF16).astype(F32) @ p["a"], x @ p["b"]], ["", ""]),
    "one that nothing reads": (lambda p, x: (x @ p["a"], x @ p["b"])[0], [""]),
    "a weight that the first chooses": (lambda p, x: x @ p["e"][(x @ p["a"]).argmax() % 3], ["", ""]),
    "a norm that is returned": (lambda p, x: (h := llama_norm(x, p["gain"]), h @ p["a"]), [""]),
    "a norm as residual": (lambda p, x: (h := llama_norm(x, p["gain"])) @ p["d"] + h, ["residual"]),
    "a sum of two products": (lambda p, x: x @ p["a"] + jnp.sin(x) @ p["b"], ["residual", ""]),
    "a product that is returned": (lambda p, x: (y := x @ p["d"], y + x), [""]),
    "a transposed residual": (lambda p, x: (x @ p["d"]).swapaxes(0, 1) + x.reshape(3, 2, K), [""]),
    "an outer sum": (lambda p, x: x[0, :1] @ p["d"] + jnp.sin(x[1, 0, :, None]), [""]),
    "a layer": (layer, LAYER),
    "a jit for each product": (lambda p, x: layer(p, x, jax.jit), LAYER),
    "a scan": (lambda p, x: lax.scan(lambda x, _: (layer(p, x), None), x, length=2)[0], LAYER),
    "a checkpoint": (jax.checkpoint(layer), LAYER),
    "experts": (experts, EXPERTS),
    "experts summed by an einsum": (
        lambda p, x: experts(p, x, lambda y, w: jnp.einsum("tkn,tk->tn", y, w)),
        EXPERTS,
    ),
    "experts with squared weights": (
        lambda p, x: experts(p, x, lambda y, w: (y * w[..., None] * w[..., None]).sum(1)),
        ["gated gather norm", ""],
    ),
    "a take, which fills": (lambda p, x: experts(p, x, take=lambda a, i: jnp.take(a, i, 0)), ["gated", ""]),
    "a pair of experts": (
        lambda p, x: widened(*(lax.ragged_dot(x.reshape(6, K), p[name], p["sizes"]) for name in "ef")),
        ["gated"],
    ),
    "experts with other sizes": (
        lambda p, x: [lax.ragged_dot(x.reshape(6, K), p["e"], sizes) for sizes in (SIZES, SIZES[::-1])],
        ["", ""],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    check(*PROGRAMS[name])


@pytest.mark.parametrize("rows", [(1, 1), (2, 3)])
def test_a_layer_in_bfloat16(rows):
    check(layer, LAYER, BF16, rows)


class EquinoxMLP(eqx.Module):
    norm: eqx.nn.RMSNorm
    linears: list

    def __call__(self, x):
        (gate, up, down), h = self.linears, self.norm(x)
        return x + down(jax.nn.silu(gate(h)) * up(h))


@pytest.mark.parametrize("rows", [(), (1,), (3,), (2, 3)])
def test_equinox_layers_under_vmap(rows):
    def fn(model, x):
        for _ in rows:
            model = jax.vmap(model)
        return model(x)

    def make():
        linears = [eqx.nn.Linear(*sizes, key=jax.random.key(0)) for sizes in ((K, N), (K, N), (N, K))]
        return EquinoxMLP(eqx.nn.RMSNorm(K, use_bias=False), linears)

    model = jax.tree.map(lambda a: jnp.asarray(normal(*a.shape)), jax.eval_shape(make))
    packed = check_on_random_bytes(fn, model, x := normal(*rows, K))
    assert forms_in(fn, packed, x) == ["gated norm", "residual"]


def test_a_sum_over_a_symbolic_axis():
    def fn(p, x):
        return ((x * x).sum(0) / 2) @ p["a"]

    p, _ = arguments()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {K}"), F32)
    assert forms_in(fn, p, x) == [""]


def test_an_opened_jit_keeps_its_named_scope():
    def fn(p, x):
        with jax.named_scope("mixing"):
            return jax.jit(lambda x: lax.sin(x))(x) @ p["a"]

    program = jax.make_jaxpr(nvfp4.accept_packed(fn))(*arguments())
    (sine,) = (eqn for eqn in equations(program) if eqn.primitive.name == "sin")
    assert str(sine.source_info.name_stack) == "mixing"


def test_a_float32_stream_is_not_rounded_to_fuse():
    def fn(p, x):
        stream = x.astype(jnp.float32) * 1.001
        return stream + llama_norm(stream, p["gain"]).astype(x.dtype) @ p["d"]

    check(fn, [""], BF16)


@pytest.mark.parametrize("model", [layer, experts])
def test_gradients_pass_through_what_was_fused(model):
    def gradients(fn, p, x):
        return jax.grad(lambda x, gain: jnp.sin(fn(p | {"gain": gain}, x)).sum(), (0, 1))(x, p["gain"])

    def both(p, x):
        return gradients(nvfp4.accept_packed(model), p, x), gradients(model, nvfp4.dequantize_params(p), x)

    with jax.default_matmul_precision("highest"):
        found, expected = run_unoptimized(both, *arguments())
    assert max(map(error, found, expected)) < 1e-4


def test_on_an_explicit_mesh():
    def mlp(p, x):
        h = llama_norm(x, p["gain"])
        return jax.nn.silu(h @ p["a"]) * (h @ p["b"])

    mesh, (p, x) = mesh_of("explicit"), arguments()
    with jax.default_device("cpu"):
        expected = mlp(nvfp4.dequantize_params(p), x)
    with jax.set_mesh(mesh):
        p = {name: place(p[name], mesh, None, "model") for name in "ab"} | {"gain": place(p["gain"], mesh)}
        assert forms_in(mlp, p, place(x, mesh, "data")) == ["gated norm"]
        y = nvfp4.accept_packed(mlp)(p, place(x, mesh, "data"))
    assert jax.typeof(y).sharding.spec == jax.P("data", None, "model")
    assert error(y, expected) < 1e-5
