"""Causal grouped-query attention, with or without a sliding window, and its cache.

| Module       | Job                                                                       |
| ------------ | ------------------------------------------------------------------------- |
| `layer`      | the layer, which every family uses                                        |
| `operations` | its three cases as primitives, which choose a form once the GPU is known  |
| `plain`      | the specification, in plain JAX, for every device                         |
| `kernel`     | our kernel for one new token                                              |
| `cudnn`      | cuDNN's flash attention, for whole sequences and for chunks of them       |
"""

from jax_nvfp4.models._attention.layer import Attention, AttentionSpec

__all__ = ["Attention", "AttentionSpec"]
