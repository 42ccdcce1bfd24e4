"""How an operation becomes a JAX primitive: batching, sharding, lowering and the gradient."""
