"""Small stock models, and dense twins that hold the values a swap should compute with.

Nearly every matrix is 32 x 32, so that the tests share their compilations.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_nvfp4 as nvfp4

D = 32
TOLERANCE = 2e-3 if jax.default_backend() == "gpu" else 1e-5


def normal(*shape, seed=0, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def build(make, seed=0):
    """`make(rngs)` with seeded NumPy values in every parameter: biases too, and no initializer to compile."""
    model = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    state = nnx.state(model)
    nnx.update(model, filled(state, seed))
    return model


def filled(tree, seed=0):
    rng = np.random.default_rng(seed)

    def fill(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return (
                jax.random.key(0)
                if leaf.dtype == jax.random.key(0).dtype
                else jnp.zeros(leaf.shape, leaf.dtype)
            )
        return jnp.asarray((rng.standard_normal(leaf.shape) / np.sqrt(D)).astype(leaf.dtype))

    return jax.tree.map(fill, tree)


def rounded(kernel, contracting=(0,), batch=()):
    """The kernel after a round trip through NVFP4, folded here without the library's help."""
    kernel = np.asarray(kernel)
    order = [*batch, *contracting, *(i for i in range(kernel.ndim) if i not in (*batch, *contracting))]
    moved = kernel.transpose(order)
    matrices = moved.reshape(
        int(np.prod(moved.shape[: len(batch)])), int(np.prod([kernel.shape[i] for i in contracting])), -1
    )
    values = np.stack([nvfp4.dequantize(nvfp4.quantize(matrix)) for matrix in matrices])
    return jnp.asarray(values.reshape(moved.shape).transpose(np.argsort(order)))


def twin(model, **axes):
    """A dense copy in which every `Linear`'s kernel is rounded."""
    copy = nnx.clone(model)
    kernels = {id(m.kernel): m.kernel for _, m in nnx.iter_modules(copy) if isinstance(m, nnx.Linear)}
    for kernel in kernels.values():
        kernel.set_value(rounded(kernel[...], **axes))
    return copy


@nnx.jit
def call(model, *args):
    with jax.default_matmul_precision("highest"):
        return model(*args)


def distance(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert a.shape == b.shape
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def assert_close(a, b, tolerance=TOLERANCE):
    """Quantizing a layer or not moves its result by 8e-2."""
    assert a.dtype == b.dtype
    assert distance(a, b) < tolerance


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


class MLP(nnx.Module):
    def __init__(self, rngs, layer=nnx.Linear, **options):
        self.up = layer(D, D, rngs=rngs, **options)
        self.down = layer(D, D, rngs=rngs, **options)

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


class Unrolled(nnx.Module):
    def __init__(self, rngs, depth=2, **options):
        self.layers = nnx.List(MLP(rngs, **options) for _ in range(depth))

    def __call__(self, x):
        for layer in self.layers:
            x += layer(x)
        return x


class Scanned(nnx.Module):
    def __init__(self, rngs, depth=2, axes=0, **options):
        self.layers = nnx.vmap(lambda rngs: MLP(rngs, **options))(rngs.split(depth))
        self.axes = axes

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: x + layer(x))
        return nnx.scan(step, in_axes=(nnx.Carry, self.axes), out_axes=nnx.Carry)(x, self.layers)
