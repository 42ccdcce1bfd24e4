"""Single matmuls. Shapes are (N, K), with q/k/v and gate/up fused."""

from collections.abc import Iterator

from benchmarks import codec, peers, timing
from benchmarks.peers import Workload

# Llama-3.1-8B's four layers, and the example in ONNX Runtime's documentation.
SHAPES = ((4096, 4096), (6144, 4096), (11008, 4096), (4096, 14336), (28672, 4096))
BATCHES = (1, 8, 16, 32, 64, 128, 256, 1024, 4096)

OTHER_LAYERS = {
    "Llama-3.2-3B qkv": (5120, 3072),
    "Llama-3.2-3B down": (3072, 8192),
    "Qwen3-4B gate/up": (19456, 2560),
    "Qwen2.5-7B down": (3584, 18944),
    "Qwen3-14B o": (5120, 5120),
    "Qwen3-32B down": (5120, 25600),
    "Llama-3.1-70B qkv": (10240, 8192),
    "Llama-3.1-70B gate/up": (57344, 8192),
}
OTHER_BATCHES = (1, 8, 32, 128, 1024)
FP8_BATCHES = (1, 64, 256, 1024, 4096)

SWEEP_SHAPES = ((4096, 4096), (28672, 4096))
# Tiles and dispatch thresholds are multiples of 8, so a cliff could only lie just after one.
SWEEP_BATCHES = sorted({*range(1, 9), *range(8, 300, 8), *range(9, 300, 8), 300})

ONNX_RUNTIME_SHAPES = ((248320, 2048), (512, 2048), (2048, 512))
ONNX_RUNTIME_DEQUANTIZE = 4096


def shapes() -> Iterator[timing.Case]:
    """Five shapes at M = 1 to 4096, beside every peer."""
    for m in BATCHES:
        extra = ["floor", "plain"] if m == 1 else ["plain"] if m in (8, 64, 1024) else []
        for n, k in SHAPES:
            yield from peers.cases(Workload(m, n, k), ["nvfp4", "humming", "bf16", *extra])


def models() -> Iterator[timing.Case]:
    """Layers of other models, from 3B to 70B."""
    for m in OTHER_BATCHES:
        for layer, (n, k) in OTHER_LAYERS.items():
            yield from peers.cases(Workload(m, n, k), ["nvfp4", "humming", "bf16"], layer=layer)


def fp8() -> Iterator[timing.Case]:
    """FP8 activations beside bf16, quantizing included: the five shapes, then the layers of other models."""
    for m in FP8_BATCHES:
        for n, k in SHAPES:
            yield from peers.cases(Workload(m, n, k, quantize_x="fp8"), ["nvfp4", "bf16"], layer="")
    for m in FP8_BATCHES[-3:]:
        for layer, (n, k) in OTHER_LAYERS.items():
            yield from peers.cases(Workload(m, n, k, quantize_x="fp8"), ["nvfp4", "bf16"], layer=layer)


def dtypes() -> Iterator[timing.Case]:
    """float16 and float32 activations beside bfloat16."""
    for m in (1, 8, 64, 1024):
        for n, k in SHAPES:
            for dtype in ("bfloat16", "float16", "float32"):
                yield from peers.cases(Workload(m, n, k, dtype), ["nvfp4"])


def sweep() -> Iterator[timing.Case]:
    """M from 1 to 300, on both sides of every multiple of 8."""
    for m in SWEEP_BATCHES:
        for n, k in SWEEP_SHAPES:
            yield from peers.cases(Workload(m, n, k), ["nvfp4"])


def onnxruntime() -> Iterator[timing.Case]:
    """The cases that ONNX Runtime's documentation gives figures for."""
    for n, k in ONNX_RUNTIME_SHAPES:
        yield from peers.cases(Workload(4, n, k, "float16"), ["nvfp4"])
    yield codec.dequantize_case(ONNX_RUNTIME_DEQUANTIZE, "float16")
