"""A tensor-parallel MLP over all devices. The swap keeps each kernel's sharding.

To try it without GPUs: JAX_NUM_CPU_DEVICES=4 python examples/tensor_parallel.py
"""

import jax
from flax import nnx

from jax_nvfp4.nnx import quantize_model


class MLP(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        init = nnx.initializers.lecun_normal()
        columns, rows = (
            nnx.with_partitioning(init, (None, "model")),
            nnx.with_partitioning(init, ("model", None)),
        )
        self.up = nnx.Linear(width, 4 * width, use_bias=False, kernel_init=columns, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, kernel_init=rows, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.gelu(self.up(x)))


mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
with jax.set_mesh(mesh):
    model = MLP(256, nnx.Rngs(0))
    quantize_model(model)
    x = jax.random.normal(jax.random.key(1), (8, 256))
    forward = jax.jit(lambda model, x: model(x)).lower(model, x).compile()
    print("Result:", forward(model, x).shape)

program = forward.as_text()
print("Codes of `down` on each device:", model.down.kernel.weight.codes.addressable_shards[0].data.shape)
print(f"all-reduce: {program.count(' all-reduce')}, all-gather: {program.count(' all-gather')}")
