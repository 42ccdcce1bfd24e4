"""The model families, one a file, by the `model_type` of their configs."""

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families.llama import LlamaConfig
from jax_nvfp4.models._families.qwen3 import Qwen3Config, Qwen3MoeConfig

FAMILIES: dict[str, type[Config]] = {
    model_type: family
    for family in (LlamaConfig, Qwen3Config, Qwen3MoeConfig)
    for model_type in family.model_types
}
