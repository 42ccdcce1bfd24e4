"""MaxText's decoders, whose layers are stacked on the second axis and scanned."""

from pathlib import Path

import jax
import jax.numpy as jnp
import maxtext
import pytest
from flax import linen as nn
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.models import models
from maxtext.utils import maxtext_utils

BASE = {
    "run_name": "test",
    "enable_checkpointing": False,
    "skip_jax_distributed_system": True,
    "log_config": False,
    "attention": "dot_product",
    "dtype": "float32",
    "per_device_batch_size": 1,
    "max_target_length": 8,
    "max_prefill_predict_length": 4,
    "vocab_size": 256,
    "base_emb_dim": 64,
    "base_mlp_dim": 96,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
}
EXPERTS = {"decoder_block": "mixtral", "num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 96}
OPTIONS = {
    "llama": {},
    "llama, fused and tied": {
        "fused_qkv": True,
        "fused_mlp": True,
        "logits_via_embedding": True,
        "scan_layers": False,
    },
    "mixtral, einsums": {**EXPERTS, "sparse_matmul": False},
    "mixtral, ragged_dot": {**EXPERTS, "sparse_matmul": True, "megablox": False},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_maxtext(name, check):
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = pyconfig.initialize(["", str(base)], **BASE | OPTIONS[name])
    mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
    positions = jnp.arange(8)[None]
    with jax.set_mesh(mesh), nn.logical_axis_rules(config.logical_axis_rules):
        graphdef, params, rest = nnx.split(
            models.Transformer(config, mesh, None, rngs=nnx.Rngs(0)), nnx.Param, ...
        )

        def forward(params, tokens):
            return nnx.merge(graphdef, params, rest, copy=True)(tokens, positions, enable_dropout=False)

        untied = [] if config.logits_via_embedding else ["token_embedder"]
        check(forward, params, 31 * positions, not_multiplied=["norm", *untied])
