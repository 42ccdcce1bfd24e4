"""The CPU's kernel for a dense head."""

import jax
import numpy as np
import pytest
from decoders import random_decoder
from forcing import each_dtype
from oracle import F32, error, f64, normal, same_bits

from jax_nvfp4._backends.common import extension

pytestmark = pytest.mark.skipif(extension.cpu is None, reason="needs the compiled module")
PATHS = extension.cpu.PATHS if extension.cpu else []
each_path = pytest.mark.parametrize("path", range(len(PATHS)), ids=PATHS)
each_layout = pytest.mark.parametrize("is_table", [False, True])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device("cpu"):
        yield


def product(path, x, w, is_table):
    result = jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype)
    operands = x, w.T if is_table else w
    return extension.custom_call("cpu_dense", result, operands, tiling={"path": path}, k_is_last=is_table)


@each_path
@each_layout
@each_dtype
@pytest.mark.parametrize(("k", "n"), [(1, 1), (77, 33), (35, 300_001)])
def test_the_product(path, is_table, dtype, k, n):
    x, w = normal(1, k, dtype=dtype), normal(k, n, dtype=dtype, seed=2)
    assert error(product(path, x, w, is_table), f64(x) @ f64(w)) < max(jax.numpy.finfo(dtype).eps, 1e-6)


@each_path
def test_every_float16_is_read_exactly(path):
    w = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    np.testing.assert_array_equal(product(path, np.ones((1, 1), np.float16), w, False), w)


@each_layout
def test_a_nan_reaches_only_its_own_logit(is_table):
    x, w = normal(1, 40), np.array(normal(40, 50))
    clean = np.asarray(product(0, x, w, is_table))
    w[0, 7] = np.nan
    spoiled = np.asarray(product(0, x, w, is_table))
    assert np.isnan(spoiled[0, 7]) and same_bits(np.delete(spoiled, 7), np.delete(clean, 7))


def test_the_handler_refuses_several_rows():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"but must be F32\[1, 8\]"):
        product(0, normal(2, 8), normal(8, 8), False).block_until_ready()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's generation has no such kernel")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_one_sequence_gets_the_kernel_and_the_same_logits(tied, batch):
    model = random_decoder(F32, tie_word_embeddings=tied)
    hidden, step = normal(batch, model.config.hidden_size), jax.jit(type(model).next_logits)
    assert ("@nvfp4_cpu_dense" in step.lower(model, hidden).as_text()) == (batch == 1)
    assert error(step(model, hidden), model.logits(hidden)) < 1e-6
