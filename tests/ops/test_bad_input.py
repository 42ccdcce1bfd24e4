"""Bad input raises while tracing, and says what was given and what is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import BF16, normal, random_weight

import jax_nvfp4 as nvfp4
from jax_nvfp4 import NVFP4Array, concatenate, dequantize, matmul, quantize, ragged_dot

A, X, W, EXPERTS = normal(32, 8), normal(4, 32), random_weight(32, 8), random_weight(2, 32, 8)
SIZES = np.array([1, 3])
from_packed = NVFP4Array.from_packed


def huge(*shape):
    return jnp.zeros(shape, BF16)  # Only traced, so never allocated.


BAD_VALUES = {
    r"matrix.*got shape \(32,\)": lambda: quantize(A[:, 0]),
    r"last two axes of shape \(2, 16, 8\), got 0": lambda: quantize(A.reshape(2, 16, 8), axis=0),
    r"last two axes.*got 2": lambda: quantize(A, axis=2),
    r"K must be even.*has 31": lambda: quantize(A[:31]),
    r"method must be one of 'mse', 'absmax', got 'max'": lambda: quantize(A, method="max"),
    r"one of None, 'xla', 'cuda', got 'mma'": lambda: quantize(A, implementation="mma"),
    r"scale or per_row": lambda: quantize(A, scale=1.0, per_row=True),
    r"one per row \(8,\), got shape \(32,\)": lambda: quantize(A, scale=np.ones(32)),
    r"^scale must be positive and finite, got 0": lambda: quantize(A, scale=0),
    r"^scale must be positive and finite, got nan": lambda: quantize(A, scale=np.nan),
    r"x must have shape \[\.\.\., 32\].*got \(4, 16\)": lambda: matmul(X[:, :16], W),
    r"x must have shape \[\.\.\., 32\].*got \(\)": lambda: matmul(X[0, 0], W),
    r"\[K, N\], got \(2, 32, 8\).*vmap": lambda: matmul(X, EXPERTS),
    r"blocked along its last axis. Pass w.T": lambda: matmul(X[:, :8], W.T),
    r"bias must have shape \(8,\).*got \(4, 8\)": lambda: matmul(X, W, X[:, :8]),
    r"implementation must be one of.*got 'cuda'": lambda: matmul(X, W, implementation="cuda"),
    r"quantize_x must be one of False, True, 'fp8', got 'no'": lambda: matmul(X, W, quantize_x="no"),
    r"quantize_x must be.*got 'static'": lambda: nvfp4.explain(X, W, quantize_x="static"),
    r"per_row must be one of False, True, got 'no'": lambda: quantize(A, per_row="no"),
    r"needs a dense x and quantize_x=True": lambda: matmul(X, W, input_scale=1.0),
    r"input_scale must be a scalar": lambda: matmul(X, W, quantize_x=True, input_scale=np.ones(4)),
    r"input_scale must be positive and finite, got 0": lambda: matmul(X, W, quantize_x=True, input_scale=0.0),
    r"input_scale must be.*got inf": lambda: matmul(X, W, quantize_x=True, input_scale=np.inf),
    r"x must be blocked along its last axis": lambda: matmul(random_weight(4, 32), W),
    r"sm120": lambda: matmul(X, W, implementation="sm120"),
    r"K = 22": lambda: matmul(X[:, :22], random_weight(22, 8), implementation="wgmma"),
    r"w @ x needs w of shape \[N, K\]": lambda: W @ A.T,
    r"needs x of shape \[K\] or \[\.\.\., K, M\], got \(4, 32\)": lambda: W.T @ X,
    r"Was the tree cast": lambda: dequantize(jax.tree.map(lambda leaf: leaf.astype(BF16), W)),
    r"at least one": lambda: concatenate([]),
    r"agree in everything but N.*\(64, 8\)": lambda: concatenate([W, random_weight(64, 8)]),
    r"agree in everything but N.*axis=-1": lambda: concatenate([W, W.T]),
    r"\[G, K, N\], got \(32, 8\)": lambda: ragged_dot(X, W, SIZES),
    r"x must have shape \[M, 32\]": lambda: ragged_dot(X[None], EXPERTS, SIZES),
    r"group_sizes must have shape \(2,\).*got \(1,\)": lambda: ragged_dot(X, EXPERTS, SIZES[:1]),
    r"implementation must be one of.*got 'gemv'": lambda: ragged_dot(
        X, EXPERTS, SIZES, implementation="gemv"
    ),
    r"\[\.\.\., N, K/2\], got \(16,\)": lambda: from_packed(W.codes[0], W.block_scales[0], 1),
    r"multiple of 16, got 8": lambda: from_packed(W.codes, W.block_scales, 1, block_size=8),
    r"NaN or negative E4M3": lambda: from_packed(W.codes, W.block_scales | 0x7F, 1),
    r"a byte above 0x7E": lambda: from_packed(W.codes, W.block_scales | 0x80, 1),
    r"finite and not negative": lambda: from_packed(W.codes, W.block_scales, -1.0),
    r"M = 2,147,483,648 is past the limit of 2\^30": lambda: matmul(huge(2**16, 2**15, 32), W),
    r"N = 1,073,741,825 is past the limit": lambda: quantize(huge(2, 2**30 + 1)),
    r"K = 1,073,741,826 is past the limit": lambda: quantize(huge(2**30 + 2, 1)),
    r"M = 1,073,741,825 is past the limit": lambda: ragged_dot(huge(2**30 + 1, 32), EXPERTS, SIZES),
    r"3 entries.*2 axes": lambda: nvfp4.partition_spec(W, jax.P(None, None, "a")),
}
BAD_TYPES = {
    r"dtype of a must be bfloat16, float16 or float32, got int32": lambda: quantize(A.astype(np.int32)),
    r"a must be an array, got str": lambda: quantize("kernel"),
    r"never turns dense": lambda: quantize(W),
    r"w must be an NVFP4Array, got ndarray": lambda: matmul(X, A),
    r"dtype of x must be.*got int8": lambda: matmul(X.astype(np.int8), W),
    r"dtype of bias must be.*got int32": lambda: matmul(X, W, np.ones(8, np.int32)),
    r"preferred_element_type must be.*got int32": lambda: matmul(X, W, preferred_element_type=np.int32),
    r"dtype must be.*got uint8": lambda: dequantize(W, np.uint8),
    r"ws\[1\] must be an NVFP4Array": lambda: concatenate([W, A]),
    r"group_sizes must be integers": lambda: ragged_dot(X, EXPERTS, SIZES.astype(np.float32)),
    r"codes must be uint8.*got int8": lambda: from_packed(W.codes.view(np.int8), W.block_scales, 1),
    r"uint8 or float8_e4m3fn, got float32": lambda: from_packed(
        W.codes, W.block_scales.astype(np.float32), 1
    ),
}


@pytest.mark.parametrize(
    ("kind", "message"), [*((ValueError, m) for m in BAD_VALUES), *((TypeError, m) for m in BAD_TYPES)]
)
def test_refused_at_trace_time(kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape((BAD_VALUES | BAD_TYPES)[message])


def test_known_values_are_checked_on_a_device_and_inside_jit():
    zero = jnp.zeros(())
    with pytest.raises(ValueError, match="input_scale must be positive"):
        jax.jit(lambda x: matmul(x, W, quantize_x=True, input_scale=zero))(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: matmul(x, random_weight(64, 8), implementation="mma"),
        lambda x: matmul(x, random_weight(64, 8), implementation="dequantize"),
        lambda x: matmul(x, random_weight(64, 8), implementation="sm120", quantize_x=True),
        lambda x: ragged_dot(x, random_weight(2, 64, 8), SIZES, implementation="wgmma"),
        lambda x: quantize(x, implementation="cuda"),
    ],
)
def test_a_kernel_forced_onto_a_cpu_raises(call):
    with pytest.raises(ValueError, match=r"CUDA|GPU"):
        call(jax.device_put(normal(4, 64, dtype=BF16), jax.devices("cpu")[0]))
