"""The shapes of Qwen3.5-27B and Gemma-4-31B, and the recipe that NVIDIA quantizes the former by."""

QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "sliding_window_pattern": 6,
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}


def nvidias_recipe(path: str) -> str:
    """The MLPs and the head are NVFP4, and the projections of attention and DeltaNet are FP8."""
    if "_attn." in path:
        return "fp8"
    return "dense" if path.startswith("embed_tokens") else "nvfp4"
