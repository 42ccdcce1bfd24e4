"""The scripts in examples/ and the Python in the manual all run."""

import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import decoders
import folders
import pytest

from jax_nvfp4 import models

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


def test_chat_fine_tuning_learns_and_resumes(tmp_path, monkeypatch, capsys):
    base = tmp_path / "base"
    models.save(decoders.random_decoder(num_hidden_layers=1, vocab_size=256), base)
    folders.add_tokenizer(base)
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}"
        "{{ '<a>' * add_generation_prompt }}"
    )
    chats = [
        [{"role": role, "content": text} for role, text in (("user", f"{i}?"), ("assistant", "Yes"))] * 2
        for i in range(6)
    ]
    (tmp_path / "chats").write_text("".join(f"{json.dumps({'messages': chat})}\n" for chat in chats))

    def train(*options):
        arguments = [tmp_path / "chats", tmp_path / "run", "--model", base, "--targets", "v_proj", *options]
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments), "--steps=4", "--save-every=2"])
        return runpy.run_path(str(ROOT / "examples" / "chat_finetune.py"))

    ids, written = train()["held_out"][0]
    assert models.Tokenizer(base).decode(itertools.compress(ids, written)) == "YesYes"
    losses = re.findall("held-out loss (.*)", capsys.readouterr().out)
    assert float(losses[-1]) < float(losses[0])
    unbroken = folders.files_in(tmp_path / "run" / "adapter")
    for unfinished in ("adapter", "checkpoints/4"):
        shutil.rmtree(tmp_path / "run" / unfinished)
    train()
    assert re.findall("held-out loss (.*)", capsys.readouterr().out) == losses[1:]
    assert folders.files_in(tmp_path / "run" / "adapter") == unbroken
    with pytest.raises(SystemExit, match=r"other settings \(learning_rate\)"):
        train("--learning-rate=1")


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
