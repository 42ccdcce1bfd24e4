"""Reading and writing Hugging Face folders with NVFP4 weights."""

from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._read import load_checkpoint
from jax_nvfp4.checkpoint._write import save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
