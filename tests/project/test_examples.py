"""The scripts in examples/ and the Python in the manual all run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import folders
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.exists() and "```python" in page.read_text()
]


def run(script, *arguments):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    return subprocess.check_output(
        [sys.executable, ROOT / "examples" / script, *arguments], env=env, text=True
    )


@pytest.mark.parametrize("script", ["swap_nnx.py", "swap_linen.py"])
def test_swaps(script):
    assert 1 < float(re.search("moved by (.*)%", run(script))[1]) < 15


def test_tensor_parallel():
    output = run("tensor_parallel.py")
    assert "(256, 128)" in output and "all-reduce: 1, all-gather: 0" in output


def test_expert_parallel():
    output = run("expert_parallel.py")
    assert "on 4 devices" in output and float(output.split()[-1]) < 1e-5


@pytest.mark.download
def test_lora_lowers_the_loss():
    losses = [
        float(line.split()[-1]) for line in run("lora_finetune.py", "--layers=2", "--steps=8").splitlines()
    ]
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in a folder that holds the models that the manual names."""
    folders.copy("llama_modelopt_nvfp4", tmp_path).rename(tmp_path / "nvfp4-model")
    folders.add_tokenizer(tmp_path / "nvfp4-model")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
