"""`quantize_params`, `accept_packed` and `dequantize_params` as a user meets them."""

import dataclasses
import gc
import re
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax
from rewriting import assert_close, assert_matches, check, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4._swap import conversion

D = 32
IDS = jnp.array([5, 0, 47, 1])
X = normal(4, D, seed=1)
PARAMS = {
    "embed": normal(48, D),
    "layers": {"q": normal(2, D, 4, 8), "o": normal(2, 4, 8, D), "norm": 1 + normal(2, D)},
    "head": normal(D, 48),
    "step": jnp.array(7),
}


def model(params, ids):
    def layer(x, p):
        heads = jnp.tanh(jnp.einsum("td,dhk->thk", x * p["norm"], p["q"]))
        return x + jnp.einsum("thk,hkd->td", heads, p["o"]), None

    return lax.scan(layer, params["embed"][ids], params["layers"])[0] @ params["head"]


@pytest.fixture(scope="module")
def packed():
    return check(model, PARAMS, IDS, dense=["embed", "layers.norm"])


def assert_same_bytes(a, b):
    assert jax.tree.all(jax.tree.map(np.array_equal, a, b))


def test_a_matrix_becomes_a_plain_array_and_other_leaves_are_kept(packed):
    assert_same_bytes(packed["head"], nvfp4.quantize(PARAMS["head"]))
    assert packed["embed"] is PARAMS["embed"] and packed["step"] is PARAMS["step"]
    o = packed["layers"]["o"]
    assert isinstance(o, nvfp4.PackedWeight) and (o.shape, o.dtype) == ((2, 4, 8, D), np.float32)
    assert_same_bytes(o.matrices.T, nvfp4.quantize(PARAMS["layers"]["o"].reshape(2, D, D)))


def test_the_report_gives_sizes_errors_and_the_reason_for_each_other_array():
    params = {
        "w": normal(D, 8),
        "odd": normal(7, 8),
        "unused": normal(D, D),
        "table": normal(48, D),
        "mask": normal(4, 8),
    }
    params |= {"ints": jnp.ones((D, 8), jnp.int8), "bias": normal(8), "left out": normal(D, 8, seed=3)}

    def fn(p, x):
        y = (x + p["table"][IDS]) @ p["w"] + p["bias"] + x[:, :7] @ p["odd"] + x @ p["ints"]
        return y * p["mask"] + x @ p["left out"]

    packed, report = nvfp4.quantize_params(fn, params, X, exclude=["left*", "bias"], method="absmax")
    reasons = {
        "odd": "odd number",
        "unused": "does not use",
        "table": "only looked up",
        "mask": "mul",
        "ints": "int8",
        "left out": "excluded",
    }
    assert {line.path for line in report.skipped} == reasons.keys()
    assert all(reasons[line.path] in line.note for line in report.skipped)
    (line,) = report.swapped
    error = jnp.linalg.norm(nvfp4.dequantize(packed["w"]) - params["w"]) / jnp.linalg.norm(params["w"])
    assert (line.path, line.method, line.bytes_before, line.bytes_after) == ("w", "absmax", 1024, 176)
    assert line.error == pytest.approx(float(error), rel=1e-4)


def mixture(params, x):
    gates, chosen = lax.top_k(
        jax.nn.softmax(jax.jit(jnp.dot)(x @ params["mix"], params["moe"]["gate"]) + 1), 2
    )
    y = jnp.einsum("td,tkdf->tkf", x, params["moe"]["experts"][chosen]) + params["moe"]["bias"][chosen]
    return (y * gates[..., None]).sum(1)


def test_a_router_stays_dense_unless_it_is_singled_out():
    params = {
        "mix": normal(D, D),
        "moe": {"gate": normal(D, 4), "experts": normal(4, D, D), "bias": normal(4, D)},
    }
    check(mixture, params, X, dense=["moe.gate", "moe.bias"])

    def packed_by(include):
        report = nvfp4.quantize_params(mixture, jax.eval_shape(lambda: params), X, include=include)[1]
        return {line.path for line in report.swapped}

    assert "moe.gate" not in packed_by("moe") and packed_by(["mix", "gate"]) == {"mix", "moe.gate"}


def test_a_head_that_feeds_top_k_sampling_is_no_router():
    report = nvfp4.quantize_params(lambda p, ids: lax.top_k(model(p, ids), 5), PARAMS, IDS)[1]
    assert "head" in {line.path for line in report.swapped}


def test_abstract_parameters_give_a_target_for_orbax(packed, tmp_path):
    target, report = nvfp4.quantize_params(model, *jax.eval_shape(lambda: (PARAMS, IDS)))
    assert [line.error for line in report.swapped] == [None] * 3
    assert jax.tree.map(np.shape, nvfp4.dequantize_params(target)) == jax.tree.map(np.shape, PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", packed)
        checkpointer.wait_until_finished()
        assert_same_bytes(checkpointer.restore(tmp_path / "saved", target), packed)


def test_a_stack_in_host_memory_goes_to_the_device_in_parts(packed, monkeypatch):
    sizes, convert = [], conversion.convert

    def recording(kernel, *args):
        sizes.append(kernel.size)
        return convert(kernel, *args)

    monkeypatch.setattr(conversion, "_HOST_PART_BYTES", 4 * D * D)
    monkeypatch.setattr(conversion, "convert", recording)
    assert_same_bytes(nvfp4.quantize_params(model, jax.device_get(PARAMS), IDS)[0], packed)
    assert sizes == [D * D] * 4 + [D * 48]

    def by_layer(w, x):
        return x @ w[:, 0] @ w[:, 2]

    w = normal(D, 3, D)
    from_host = nvfp4.quantize_params(by_layer, np.asarray(w, np.float64), X)[0]
    assert sizes[5:] == [D * D] * 3
    assert_same_bytes(from_host, nvfp4.quantize_params(by_layer, w, X)[0])


def test_export_round_trip(packed):
    accepting = jax.jit(nvfp4.accept_packed(model))
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t"), jnp.int32)
    exported = jax.export.export(accepting, disabled_checks=nvfp4.export_checks())(packed, ids)
    assert_close(jax.export.deserialize(exported.serialize()).call(packed, IDS), accepting(packed, IDS))


def test_transformations_apply_from_outside(packed):
    def per_example_gradients(fn, params):
        loss = lambda embed, ids: jnp.square(fn(params | {"embed": embed}, ids)).sum()  # noqa: E731
        return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params["embed"], IDS.reshape(2, 2))

    with jax.default_matmul_precision("highest"):
        expected = per_example_gradients(model, nvfp4.dequantize_params(packed))
        assert_close(per_example_gradients(nvfp4.accept_packed(model), packed), expected)


def test_a_packed_stack_can_be_indexed_and_mapped_from_outside(packed):
    def heads(q, x):
        return jnp.einsum("td,dhk->thk", x, q)

    q = packed["layers"]["q"]
    second = assert_matches(heads, jax.tree.map(lambda leaf: leaf[1], q), X)
    assert_close(jax.vmap(nvfp4.accept_packed(heads), (0, None))(q, X)[1], second)


def test_repeated_calls_neither_trace_nor_compile_again(packed, caplog):
    traces = []

    def fn(params, ids):
        traces.append(ids.shape)
        return model(params, ids)

    nvfp4.quantize_params(fn, jax.eval_shape(lambda: PARAMS), IDS)
    assert len(traces) == 1
    accepting = nvfp4.accept_packed(fn)
    accepting(packed, IDS)
    with jax.log_compiles():
        accepting(packed, IDS)
        nvfp4.accept_packed(fn)(packed, IDS)
    assert len(traces) == 2 and not caplog.records

    alive = weakref.ref(fn)
    del fn, accepting
    gc.collect()
    assert alive() is None


@dataclasses.dataclass
class Options:
    scale: float


def test_arguments_and_results_that_are_no_arrays_pass_through():
    traces = []

    def fn(x, name, count, *, w, options=None):
        traces.append(name)
        return {"y": x[:count] @ w * (options.scale if options else 1), "name": name, "type": type(count)}

    accepting, w, options = nvfp4.accept_packed(fn), nvfp4.quantize(normal(D, 8)), Options(2)
    one = accepting(X, "a", 1, w=w)
    assert (one["y"].shape, one["name"], one["type"]) == ((1, 8), "a", int)
    assert accepting(X, "a", True, w=w)["type"] is bool
    for options.scale in (2, 4, 2):
        assert_close(accepting(X, "a", 1, w=w, options=options)["y"], options.scale * one["y"])
    assert len(traces) == 4


def test_an_equinox_model_is_its_own_parameters():
    def fn(mlp, x):
        return jax.vmap(mlp)(x)

    packed, report = nvfp4.quantize_params(fn, eqx.nn.MLP(D, 8, 16, 1, key=jax.random.key(0)), X)
    assert [line.path for line in report.swapped] == ["layers.0.weight", "layers.1.weight"]
    with jax.default_matmul_precision("highest"):
        assert_close(
            eqx.filter_jit(nvfp4.accept_packed(fn))(packed, X), fn(nvfp4.dequantize_params(packed), X)
        )
        assert_close(nvfp4.accept_packed(packed)(X[0]), nvfp4.dequantize_params(packed)(X[0]))


def test_a_second_call_packs_only_what_is_left(packed):
    first = nvfp4.quantize_params(model, PARAMS, IDS, include=re.compile("head$"))[0]
    second, report = nvfp4.quantize_params(model, first, IDS)
    assert [line.path for line in report.swapped] == ["layers.o", "layers.q"]
    assert_same_bytes(second, packed)


def test_strict_modes_are_obeyed(packed):
    def fn(params, ids):
        return params["table"][ids] @ params["table"].T + params["bias"][None]

    params = {"table": normal(48, D), "bias": normal(48)}
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        packed = nvfp4.quantize_params(fn, params, IDS)[0]
        got = nvfp4.accept_packed(fn)(packed, IDS)
    assert_close(got, assert_matches(fn, packed, IDS))


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (PARAMS, {"include": "haed"}, "matches no layer.*head"),
        (PARAMS, {"exclude": "*"}, "Nothing would be packed"),
        (PARAMS, {"method": "gptq"}, "method must be"),
        (PARAMS | {"head": PARAMS["head"].at[0, 0].set(np.inf)}, {}, "head hold NaN or infinity"),
        (PARAMS, {"calibration": [(IDS, IDS)]}, "tuple of 1 arguments"),
        (jax.eval_shape(lambda: PARAMS), {"calibration": [IDS]}, "abstract"),
    ],
)
def test_bad_input_is_refused(params, options, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.quantize_params(model, params, IDS, **options)
