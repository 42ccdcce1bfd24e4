"""Drives Humming (humming-kernels 0.1.21.post1) on the benchmarks' data, with its own choice of kernel."""

import functools
import json
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from humming import ops
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.ops.utils import init_humming_launcher
from humming.schema.modelopt import ModeloptNvfp4WeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config

from benchmarks import data, timing

if TYPE_CHECKING:
    from benchmarks.peers import Workload

torch.zeros(1, device="cuda")  # Humming expects a CUDA context.
init_humming_launcher()
_configuring = threading.Lock()


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).cuda().view(dtype)


class _Weights:
    """A weight in Humming's own layout, and copies of it. Repacking is not timed."""

    def __init__(self, p: "Workload", config: Any):
        self._product, self._config, self._copies = p, config, []

    def copies(self, count: int) -> list[dict[str, torch.Tensor]]:
        p = self._product
        if not self._copies:
            checkpoint = {
                "weight": _tensor(data.on_host("codes", (*p.stack, p.n, p.k // 2)), torch.int32),
                "weight_scale": _tensor(
                    data.on_host("block_scales", (*p.stack, p.n, p.k // 16)), torch.float8_e4m3fn
                ),
                "weight_scale_2": torch.full(p.stack or (1,), float(data.ROW_SCALE), device="cuda"),
            }
            repacked = transform_humming_tensors(self._config, checkpoint)
            self._copies.append({name: repacked[name] for name in checkpoint})
        while len(self._copies) < count:
            self._copies.append({name: tensor.clone() for name, tensor in self._copies[0].items()})
        return self._copies[:count]


def prepare(p: "Workload", pdl: bool, copies: int, calls: int) -> timing.Run:
    """Compiles the kernel, and returns a function that replays `calls` calls as one CUDA graph."""
    torch.cuda.set_device(0)
    dtype = getattr(torch, p.dtype)
    gemm_type = "grouped_contiguous" if p.stack else "dense"
    compute = json.dumps({"gemm_type": gemm_type}) if p.stack else None
    with _configuring:
        schema = ModeloptNvfp4WeightSchema().to_humming_schema(dtype)
        experts = len(p.group_sizes) or None
        config = prepare_layer_config(p.n, p.k, schema, num_experts=experts, torch_dtype=dtype, device=0)
        # One entry of its table. Asking for the whole table would compile dozens of kernels.
        entry = get_heuristics_config(config, shape_m=p.m, gemm_type=gemm_type, device=0)
    tuning = json.dumps({**entry, "use_pdl": True} if pdl else entry)
    HummingKernel.prepare_kernels(config.to_str(), compute, tuning, 0)
    weights = data.shared(("humming", p.stack, p.n, p.k, p.dtype), lambda: _Weights(p, config))

    @functools.cache
    def capture() -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor], Any]:
        """Capturing needs the GPU to itself, so it waits for the first run."""
        rotating = weights.copies(copies)
        call = functools.partial(
            humming_forward,
            config,
            inputs=_tensor(data.on_host(p.dtype, (p.m, p.k)), dtype),
            expert_layout=torch.tensor(np.cumsum((0, *p.group_sizes)), device="cuda") if p.stack else None,
            locks=torch.zeros(ops.get_stream_k_locks_numel(0), dtype=torch.int32, device="cuda"),
            compute_config=compute,
            tuning_config=tuning,
        )
        call(**rotating[0])
        # As under XLA, each call writes to memory of its own.
        results = list(torch.empty((calls, p.m, p.n), dtype=dtype, device="cuda"))
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would also empty every cache, slowly.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for i, result in enumerate(results):
                    call(**rotating[i % copies], outputs=result)
            finally:
                graph.capture_end()
        return graph, results, call  # `call` keeps the graph's inputs alive.

    def run() -> torch.Tensor:
        graph, results, _ = capture()
        graph.replay()
        torch.cuda.synchronize()
        return results[-1]

    return run
