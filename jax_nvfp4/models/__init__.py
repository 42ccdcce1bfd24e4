"""A compact NNX decoder for Llama, Qwen3 and Qwen3-MoE, and what it takes to run, convert and judge one."""

from jax_nvfp4.models._attention import Cache
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._convert import quantize_checkpoint
from jax_nvfp4.models._decoder import Decoder
from jax_nvfp4.models._fill import fill
from jax_nvfp4.models._generate import generate, stream
from jax_nvfp4.models._load import load
from jax_nvfp4.models._perplexity import Evaluation, evaluate
from jax_nvfp4.models._save import save
from jax_nvfp4.models._tokenizer import Tokenizer

__all__ = [
    "Cache",
    "Config",
    "Decoder",
    "Evaluation",
    "Tokenizer",
    "evaluate",
    "fill",
    "generate",
    "load",
    "quantize_checkpoint",
    "save",
    "stream",
]
