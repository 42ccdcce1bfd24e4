"""The fused forms on eight CPU devices: values, gradients, and weights that stay where they lie."""

import fused_forms
import jax
import pytest
from fused_forms import arguments, worst_error
from meshes import KINDS, collectives, mesh_of, names_of, place
from oracle import error

import jax_nvfp4 as nvfp4

# The forms, the number of groups, the specs of x and of each weight, and the product's collectives.
LAYOUTS = {
    "q, k and v by columns": ("three norm bias", None, ("data",), (None, "model"), set()),
    "a pair by columns": ("pair silu norm residual", None, ("data",), (None, "model"), set()),
    "joined by columns": ("joined silu norm bias residual", None, ("data",), (None, "model"), None),
    "by rows": ("joined silu norm residual bias", None, ("data", "model"), ("model",), {"all-reduce"}),
    "experts by columns": ("gather pair silu combine residual", 3, (), (None, None, "model"), set()),
    "experts by rows": ("gather norm combine", 3, (None, "model"), (None, "model"), {"all-reduce"}),
}


def placed(arrays, mesh, x_spec, w_spec):
    weights = jax.tree.map(
        lambda w: place(w, mesh, *w_spec), arrays["w"], is_leaf=lambda w: isinstance(w, nvfp4.NVFP4Array)
    )
    return place(arrays, mesh) | {"x": place(arrays["x"], mesh, *x_spec), "w": weights}


def with_gradients(function):
    def both(arrays):
        given = {name: arrays[name] for name in ("x", "norm", "bias", "residual") if name in arrays}
        results, pull_back = jax.vjp(lambda given: function(arrays | given), given)
        return results, pull_back(results)

    return both


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_collectives(kind, layout):
    mesh, (forms, groups, x_spec, w_spec, expected) = mesh_of(kind), LAYOUTS[layout]
    call = arguments(forms, 8, 128, 32, groups=groups)
    function, arrays = fused_forms.function_of(call)
    with jax.set_mesh(mesh):
        arrays = placed(arrays, mesh, x_spec, w_spec)
        program = jax.jit(function).lower(arrays).compile()
        assert worst_error(program(arrays), call) < 1e-5
    assert expected is None or set(names_of(program)) == expected
    assert all(types == {"f32"} for _, types in collectives(program))


@pytest.mark.parametrize(("kind", "layout"), [("auto", "by rows"), ("explicit", "experts by rows")])
def test_fp8_rows_keep_one_scale_where_k_is_split(kind, layout):
    mesh, (forms, groups, x_spec, w_spec, _) = mesh_of(kind), LAYOUTS[layout]
    call = arguments(forms.replace("norm", ""), 8, 128, 32, groups=groups) | {"quantize_x": "fp8"}
    function, arrays = fused_forms.function_of(call)
    with jax.default_device("cpu"):
        (expected,) = jax.jit(function)(arrays)
    with jax.set_mesh(mesh):
        assert error(jax.jit(function)(placed(arrays, mesh, x_spec, w_spec))[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("kind", "layout"), [*(("explicit", layout) for layout in LAYOUTS), ("auto", "joined by columns")]
)
def test_gradients(kind, layout):
    mesh, (forms, groups, x_spec, w_spec, _) = mesh_of(kind), LAYOUTS[layout]
    function, arrays = fused_forms.function_of(arguments(forms, 8, 128, 32, groups=groups))
    both = jax.jit(with_gradients(function))
    with jax.default_device("cpu"):
        expected = both(arrays)
    with jax.set_mesh(mesh):
        found = both(placed(arrays, mesh, x_spec, w_spec))
    assert max(jax.tree.leaves(jax.tree.map(error, found, expected))) < 1e-5


def test_inside_shard_map_a_gain_gets_the_gradient_of_all_rows():
    mesh, (function, arrays) = (
        mesh_of("auto"),
        fused_forms.function_of(arguments("pair silu norm", 8, 64, 32)),
    )
    columns = nvfp4.partition_spec(arrays["w"][0], jax.P(None, "model"))
    specs = {"x": jax.P("data"), "w": (columns, columns), "norm": jax.P()}
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=jax.P("data", "model"))
    with jax.default_device("cpu"):
        found, expected = (jax.jit(with_gradients(one))(arrays) for one in (mapped, function))
    assert max(jax.tree.leaves(jax.tree.map(error, found, expected))) < 1e-5
