"""An NVFP4 `Dense` for Flax Linen, and the swap that puts NVFP4 into an existing model."""

from jax_nvfp4.linen._layers import Dense
from jax_nvfp4.linen._swap import quantize_model
from jax_nvfp4.linen._variables import COLLECTION

__all__ = ["COLLECTION", "Dense", "quantize_model"]
