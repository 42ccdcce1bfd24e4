"""NVFP4Array as a value and as a pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import BF16, F32, TOLERANCE, decode, dense, error, normal, random_weight, same_bits

import jax_nvfp4 as nvfp4
from jax_nvfp4 import NVFP4Array


def test_attributes():
    w = random_weight(3, 40, 6)
    assert (w.shape, w.ndim, w.size, w.axis, w.dtype) == ((3, 40, 6), 3, 720, -2, BF16)
    assert (w.T.shape, w.T.axis, w.T.T.axis, w.astype(F32).dtype) == ((3, 6, 40), -1, -2, F32)
    assert w.T.codes is w.codes
    assert w.nbytes == 3 * 6 * (20 + 3 + 4) == jax.eval_shape(lambda: w).nbytes
    assert repr(w) == "NVFP4Array(shape=(3, 40, 6), dtype=bfloat16, axis=-2)"


def test_the_leaves_are_the_stored_format():
    leaves = jax.tree.leaves_with_path(nvfp4.quantize(normal(40, 6), method="absmax"))
    assert [(jax.tree_util.keystr(path), leaf.dtype, leaf.shape) for path, leaf in leaves] == [
        (".codes", np.uint8, (6, 20)),
        (".block_scales", np.uint8, (6, 3)),
        (".scale_bits", np.uint32, (6,)),
    ]


@pytest.mark.parametrize("key", [1, -1, slice(1, 3), (1, 0), (None, 2), np.array([2, 0]), (0, ...)], ids=str)
def test_indexing_leading_axes(key):
    w = random_weight(3, 2, 32, 5)
    np.testing.assert_array_equal(dense(w[key]), dense(w)[key])


def test_rows_can_be_looked_up_and_stacks_iterated():
    table, ids = random_weight(32, 5).T, np.array([[4, 0], [1, 1]])
    assert error(jax.jit(lambda w, i: nvfp4.dequantize(w[i], F32))(table, ids), dense(table)[ids]) < 1e-6
    assert error(nvfp4.dequantize(table[3], F32), dense(table)[3]) < 1e-6
    assert [w.shape for w in random_weight(3, 32, 5)] == [(32, 5)] * 3


@pytest.mark.parametrize("key", [3, (0, 0), (..., 0), (slice(None), slice(16))], ids=str)
def test_other_indexing_is_refused(key):
    with pytest.raises(IndexError):
        random_weight(3, 32, 5)[key]


@pytest.mark.parametrize(
    "convert", [np.asarray, jnp.asarray, jnp.sin, lambda w: w + 1, lambda w: np.ones(4) * w]
)
def test_it_never_turns_dense_by_itself(convert):
    with pytest.raises(TypeError):
        convert(random_weight(32, 4))


def test_the_matmul_operator():
    w, x = random_weight(64, 24), normal(2, 3, 64)
    packed_x = random_weight(64, 3, seed=5).T.astype(F32)
    for actual, expected in [
        (x @ w, x @ dense(w)),
        (jnp.asarray(x) @ w, x @ dense(w)),
        (w.T @ x[0, 0], dense(w).T @ x[0, 0]),
        (w.T @ x.swapaxes(1, 2), dense(w).T @ x.swapaxes(1, 2)),
        (packed_x @ w, dense(packed_x) @ dense(w)),
    ]:
        assert error(actual, expected) <= TOLERANCE[F32]


@pytest.mark.parametrize("scale_shape", [(), (2,), (2, 5)])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_packed_bytes_pass_through_unchanged(scale_shape, place):
    source, scale = random_weight(2, 40, 5), np.abs(normal(*scale_shape))
    w = NVFP4Array.from_packed(
        *map(place, (source.codes, source.block_scales.view(jnp.float8_e4m3fn), scale))
    )
    assert (w.shape, w.axis, w.dtype) == ((2, 5, 40), -1, BF16)
    per_row = np.broadcast_to(np.reshape(scale, scale_shape + (1,) * (2 - len(scale_shape))), (2, 5))
    assert all(map(same_bits, w.to_packed(), (source.codes, source.block_scales, per_row)))


@pytest.mark.parametrize("k", [64, 40])
def test_larger_blocks_are_exact_when_named_and_refused_when_not(k):
    codes, scales = random_weight(k, 8).codes, random_weight(32, 8).block_scales
    w = NVFP4Array.from_packed(codes, scales, 0.5, block_size=32)
    np.testing.assert_array_equal(dense(w), decode(codes, scales.repeat(2, 1), 0.5))
    with pytest.raises(
        ValueError, match=r"block_size=16 need block_scales of shape \(8, [34]\), got \(8, 2\)"
    ):
        NVFP4Array.from_packed(codes, scales, 0.5)


def test_bad_scales_that_only_a_trace_sees_give_nan():
    w = random_weight(32, 4)
    w.block_scales[0, 1], w.block_scales[1, 0] = 0x7F, 0xB8
    run = jax.jit(lambda *packed: np.ones((1, 32), BF16) @ NVFP4Array.from_packed(*packed).T)
    y = run(w.codes, w.block_scales, np.array([1, 1, -1, 1], F32))
    assert jnp.isnan(y[0]).tolist() == [True, True, True, False]


def test_concatenate_keeps_every_value():
    parts = [random_weight(2, 32, n, seed=n) for n in (3, 5)]
    np.testing.assert_array_equal(dense(nvfp4.concatenate(parts)), np.concatenate([*map(dense, parts)], -1))
    assert nvfp4.concatenate(w.T for w in parts).shape == (2, 8, 32)
