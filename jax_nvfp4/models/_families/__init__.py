"""The model families, one a file, by the `model_type` of their configs."""

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import gemma3, gemma4, llama, mistral, phi3, qwen2, qwen3, qwen3_5

FAMILIES: dict[str, type[Config]] = {
    model_type: family
    for family in (
        gemma3.Gemma3Config,
        gemma4.Gemma4Config,
        llama.LlamaConfig,
        mistral.MistralConfig,
        phi3.Phi3Config,
        qwen2.Qwen2Config,
        qwen3.Qwen3Config,
        qwen3.Qwen3MoeConfig,
        qwen3_5.Qwen35Config,
        qwen3_5.Qwen35MoeConfig,
    )
    for model_type in (*family.model_types, *family.wrapper_types)
}
