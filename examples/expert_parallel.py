"""Expert parallelism with `shard_map`: each device holds some of the experts, whole.

To try it without GPUs: JAX_NUM_CPU_DEVICES=4 python examples/expert_parallel.py
"""

import jax
import jax.numpy as jnp

import jax_nvfp4 as nvfp4

EXPERTS_PER_DEVICE, TOKENS, WIDTH = 2, 64, 128
count = EXPERTS_PER_DEVICE * jax.device_count()
keys = jax.random.split(jax.random.key(0), 3)
experts = nvfp4.quantize(jax.random.normal(keys[0], (count, WIDTH, WIDTH)))
x = jax.random.normal(keys[1], (TOKENS, WIDTH))
chosen = jax.random.randint(keys[2], (TOKENS,), 0, count)

mesh = jax.make_mesh((jax.device_count(),), ("experts",), axis_types=(jax.sharding.AxisType.Auto,))
by_expert = nvfp4.partition_spec(experts, jax.P("experts"))


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), by_expert), out_specs=jax.P())
def mixture(x: jax.Array, chosen: jax.Array, own: nvfp4.NVFP4Array) -> jax.Array:
    # This device's tokens sort first. The rest belong to no group, so `ragged_dot` gives them zeros.
    local = (chosen - jax.lax.axis_index("experts") * EXPERTS_PER_DEVICE) % count
    order = jnp.argsort(local)
    group_sizes = (local[:, None] == jnp.arange(EXPERTS_PER_DEVICE)).sum(0)
    return jax.lax.psum(nvfp4.ragged_dot(x[order], own, group_sizes)[jnp.argsort(order)], "experts")


expected = jnp.einsum("tk,tkn->tn", x, nvfp4.dequantize(experts)[chosen], precision="highest")
difference = jnp.linalg.norm(mixture(x, chosen, experts) - expected) / jnp.linalg.norm(expected)
print(f"{count} experts on {jax.device_count()} devices differ from the dense ones by {difference:.1e}")
