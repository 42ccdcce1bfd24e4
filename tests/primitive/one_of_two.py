"""One process of a row-parallel layer that is swapped across two. Prints its result's error."""

import sys

import jax
import numpy as np
from flax import nnx

import jax_nvfp4 as nvfp4
from jax_nvfp4.nnx import quantize_model

address, rank = sys.argv[1:]
jax.distributed.initialize(address, num_processes=2, process_id=int(rank), coordinator_bind_address=address)
kernel, x = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((64, 32), (4, 64)))
expected = x @ np.asarray(nvfp4.dequantize(nvfp4.quantize(kernel)))

by_rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "model"), jax.P("model"))
spread = jax.make_array_from_callback(kernel.shape, by_rows, kernel.__getitem__)
layer = nnx.Linear(64, 32, use_bias=False, kernel_init=lambda *_: spread, rngs=nnx.Rngs(0))
quantize_model(layer)
assert not layer.kernel.weight.codes.is_fully_addressable
y = jax.jit(lambda layer: layer(x))(layer).addressable_data(0)
print(np.linalg.norm(y - expected) / np.linalg.norm(expected))
