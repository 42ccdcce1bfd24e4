"""`quantize_x="fp8"` reaches every product, from each place that takes it."""

import re

import folders
import jax
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import FP8_TOLERANCE, error, fp8_rows, fp8_weight, normal

import jax_nvfp4 as nvfp4
from jax_nvfp4 import linen as linen4
from jax_nvfp4 import models
from jax_nvfp4 import nnx as nnx4
from jax_nvfp4.cli import main

K, N = 64, 48
X, SIZES = normal(9, K), np.int32([4, 0, 5])
IDS = np.arange(12)[None]


def assert_in_fp8(y, w, sizes=None):
    x, w = fp8_rows(X), fp8_weight(w)
    assert error(y, x @ w if sizes is None else oracle.ragged_dot(x, w, sizes)) < FP8_TOLERANCE


def test_nnx_layers():
    linear, experts = nnx4.Linear(K, N, rngs=nnx.Rngs(0)), nnx4.Experts(3, K, N, rngs=nnx.Rngs(0))
    for layer, sizes in (linear, ()), (experts, (SIZES,)):
        nnx4.configure(layer, quantize_x="fp8")
        assert_in_fp8(layer(X, *sizes), layer.kernel.weight.T, *sizes)


def test_a_linen_layer():
    w, layer = normal(K, N), linen4.Dense(N, quantize_x="fp8", kernel_init=lambda *_: normal(K, N))
    assert_in_fp8(jax.jit(layer.init_with_output)(jax.random.key(0), X)[0], nvfp4.quantize(w))


def test_accept_packed():
    def products(w, experts, x):
        return x @ w, jax.lax.ragged_dot(x, experts, SIZES)

    w, experts = oracle.random_weight(K, N), oracle.random_weight(3, K, N)
    y, grouped = nvfp4.accept_packed(products, quantize_x="fp8")(w, experts, X)
    assert_in_fp8(y, w)
    assert_in_fp8(grouped, experts, SIZES)
    assert error(nvfp4.accept_packed(products)(w, experts, X)[0], X @ oracle.dense(w)) < 1e-4
    with pytest.raises(ValueError, match="quantize_x must be"):
        nvfp4.accept_packed(products, quantize_x="int8")


@pytest.mark.parametrize("name", ["llama_modelopt_nvfp4", "qwen3_moe_ct"])
def test_a_loaded_model_keeps_its_fused_products(name):
    def settings(**options):
        model = models.load(folders.CHECKPOINTS / name, **options)
        return re.findall(r"quantize_x=([^,]+),", str(jax.make_jaxpr(lambda model: model(IDS))(model)))

    plain = settings()
    assert plain and settings(quantize_x="fp8") == ["'fp8'"] * len(plain)


def test_generate_takes_it_for_one_call(monkeypatch):
    seen, model = [], models.load(folders.MODELOPT)
    monkeypatch.setattr(models._generate, "stream_with", lambda _, used, *rest: seen.append(used) or ())
    models.generate(model, [1, 2], quantize_x="fp8")
    assert [one.layers[0].mlp.down_proj.kernel.quantize_x for one in (*seen, model)] == ["fp8", False]


def test_the_command_line(tmp_path, capsys):
    folder = folders.add_tokenizer(folders.copy("llama_modelopt_nvfp4", tmp_path))
    (tmp_path / "text").write_text("Twenty words or so are enough to tell the two models apart.")
    arguments = "perplexity", folder, "--text", tmp_path / "text", "--reference", folder, "--quantize-x=fp8"
    assert main(list(map(str, arguments))) == 0
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 0.05  # The KL from the same model without it.
