"""An NNX decoder for several model families, with loading, generation, evaluation and saving."""

from jax_nvfp4.models._chat import Chat
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._convert import quantize_checkpoint
from jax_nvfp4.models._decoder import Cache, Decoder
from jax_nvfp4.models._fill import fill
from jax_nvfp4.models._generate import generate, stream
from jax_nvfp4.models._load import load
from jax_nvfp4.models._loss import token_losses
from jax_nvfp4.models._perplexity import Evaluation, evaluate
from jax_nvfp4.models._save import save
from jax_nvfp4.models._save_adapter import save_adapter
from jax_nvfp4.models._tokenizer import Tokenizer

__all__ = [
    "Cache",
    "Chat",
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
    "save_adapter",
    "stream",
    "token_losses",
]
