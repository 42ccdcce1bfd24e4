"""Low-rank adapters without Flax: their products, how they merge into NVFP4, and trees of them."""
