"""An NVFP4 `Dense` for Flax Linen, and the swap that puts NVFP4 into an existing model."""

from jax_nvfp4.linen._dense import Dense
from jax_nvfp4.linen._plan import COLLECTION
from jax_nvfp4.linen._swap import quantize_model

__all__ = ["COLLECTION", "Dense", "quantize_model"]
