"""Imports run one way, and importing the package is light."""

import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import jax_nvfp4
from jax_nvfp4._backends import table

PACKAGE = Path(jax_nvfp4.__file__).parent
# A part imports only from its own level and from those before it.
LEVELS = [
    "_progress _format",
    "_backends",
    "_primitive",
    "_ops",
    "_swap",
    "nnx linen checkpoint",
    "models",
    "cli",
    "__main__",
]
RELEASED_NAMES = {
    "jax_nvfp4": "NVFP4Array concatenate dequantize explain export_checks fake_quantize load_checkpoint "
    "matmul partition_spec prepack quantize ragged_dot save_checkpoint",
    "jax_nvfp4.nnx": "DenseExperts Experts LayerReport Linear Packed Report add_lora configure "
    "fake_quantize_model get_weight is_quantized merge_lora quantize_model set_weight",
    "jax_nvfp4.linen": "COLLECTION Dense quantize_model",
    "jax_nvfp4.models": "Cache Config Decoder Evaluation Tokenizer evaluate fill generate load "
    "quantize_checkpoint save stream",
    "jax_nvfp4.checkpoint": "CheckpointError load_checkpoint save_checkpoint",
}
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}


def imported_parts():
    """For each top-level module or subpackage, the others that it imports."""
    graph = {}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        names = [
            f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            for node in ast.walk(ast.parse(file.read_bytes()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        ]
        graph.setdefault(part, set()).update(
            {name[1] for name in names if name[0] == "jax_nvfp4"} & LEVEL_OF.keys() - {part}
        )
    return graph


def test_imports_run_one_way():
    graph = imported_parts()
    assert graph.keys() == LEVEL_OF.keys()
    assert [
        (part, other) for part in graph for other in graph[part] if LEVEL_OF[other] > LEVEL_OF[part]
    ] == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.


def test_no_file_branches_on_an_implementations_name():
    names = {*table.BACKENDS, *table.CODECS}
    assert {f"{name}.py" for name in names} <= {file.name for file in (PACKAGE / "_backends").iterdir()}
    assert [
        (file.name, node.lineno)
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
        and not any(word in ast.unparse(node) for word in ("platform", "default_backend"))  # JAX's names.
    ] == []


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_the_names_of_the_first_release_stay_where_they_were(module):
    assert set(RELEASED_NAMES[module].split()) <= set(dir(importlib.import_module(module)))


def test_importing_loads_no_extra_and_starts_no_backend():
    script = (
        "import sys, jax, jax_nvfp4;"
        "jax.config.update('jax_num_cpu_devices', 3);"  # This raises once a backend has started.
        "print(sorted({'flax', 'huggingface_hub', 'tokenizers', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
