"""The `jax-nvfp4` command."""

import codecs
import io
import json
import re

import decoders
import folders
import jax
import pytest

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.cli import _check, main

TEXT = "".join(f"Line {i * i % 97} of the café's {i}th text.\n" for i in range(40))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path_factory.mktemp("cli")))


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_generate_swaps_a_dense_model_and_reports(run, dense):
    status, answer, remarks = run("generate", dense, "--prompt", "Hi {{ 1 }}", "--max-new-tokens", 6)
    assert status == 0 and answer.strip()
    assert "reading 23 tokens of prompt" in remarks  # <user>Hi {{ 1 }}<reply>
    assert re.search(r"Weights: .* -> .*8 layers in NVFP4", remarks) and "tokens per second" in remarks
    assert f"each token: {nvfp4.explain((1, 128), (128, 128)).implementation}" in remarks


def test_calibration_brings_a_model_nearer_and_windows_text_reads_alike(run, dense, tmp_path):
    clean, windows = tmp_path / "clean.txt", tmp_path / "windows.txt"
    clean.write_bytes(TEXT.encode())
    windows.write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    assert run("quantize", dense, tmp_path / "mse")[0] == 0
    assert (
        "Quantized by gptq"
        in run("quantize", dense, tmp_path / "gptq", "--calibration", windows, "--window", 128)[1]
    )

    def report(model, text):
        return run("perplexity", tmp_path / model, "--text", text, "--reference", dense, "--window", 128)[1]

    plain, calibrated = report("mse", clean), report("gptq", clean)
    assert report("mse", windows) == plain
    assert 0 < float(calibrated.split()[-1]) < 0.7 * float(plain.split()[-1])


def test_errors_are_one_line(run, dense, tmp_path):
    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    for arguments, cause in [
        (("perplexity", dense, "--text", tmp_path / "wide.txt"), "save it as UTF-8"),
        (("generate", tmp_path / "absent", "--prompt", "Hi"), "neither a folder"),
        (("generate", folders.DENSE, "--prompt", "Hi"), "tokenizer.json is missing"),
        (("quantize", folders.MODELOPT, tmp_path / "out"), "already quantized"),
        (("quantize", dense, tmp_path), "never replaced"),
    ]:
        status, _, message = run(*arguments)
        assert status == 1 and cause in message and message.count("\n") == 1


def test_generate_follows_the_generation_config_and_stop_strings(run, tmp_path):
    folder = folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path))
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 40, "repetition_penalty": 1.2}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    def answer(*options):
        return run("generate", folder, "--no-swap", "--prompt", "Hi", "--max-new-tokens", 24, *options)

    sampled, bare = answer()[1], "--no-generation-config"
    assert sampled == answer(bare, "--temperature", 1.5, "--top-k", 40, "--repetition-penalty", 1.2)[1]
    assert sampled != answer(bare)[1] == answer("--temperature", 0, "--repetition-penalty", 1)[1]
    stop = re.findall("[a-zA-Z]", sampled)[-1]
    assert answer("--stop", stop)[1] == sampled[: sampled.index(stop)] + "\n"

    (folder / "generation_config.json").write_text(json.dumps({"num_beams": 4}))
    status, _, message = answer()
    assert status == 1 and "num_beams" in message and bare in message


def test_chat_answers_each_line(run, dense, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd?\r\n"))
    status, answers, _ = run("chat", dense, "--no-swap", "--system", "Hm", "--max-new-tokens", 5)
    chat = models.Chat(models.load(dense), models.Tokenizer(dense), "Hm")
    assert (status, answers) == (0, "".join("".join(chat.send(text, 5)) + "\n" for text in ("Hi", "And?")))


def test_bad_options_and_results_are_errors(run, dense, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    scored = "--text", tmp_path / "text", "--max-windows", 1
    for arguments, cause in [
        (("perplexity", decoders.damaged_copy(tmp_path), *scored), "not finite"),
        (("perplexity", dense, *scored, "--window", 10**6), "exceeds the model's context"),
        (("generate", dense, "--prompt", "Hi", "--seed", 2**70), "seed"),
        (("generate", dense, "--prompt", "caf\udce9"), "utf-8"),
    ]:
        status, result, message = run(*arguments)
        assert (status, result) == (1, "") and cause in message.splitlines()[-1]


def test_perplexity_reads_no_more_of_a_text_than_it_scores(run, dense, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "short").write_bytes(TEXT.encode())
    (tmp_path / "long").write_bytes(TEXT.encode() * 500 + b"\xff")
    short, long = (
        run("perplexity", dense, f"--text=~/{name}", "--window", 128, "--max-windows", 2)[:2]
        for name in ("short", "long")
    )
    assert short == long and short[0] == 0 and "Tokens: 2 x 128" in short[1]


@pytest.mark.parametrize("start", [[], [1]], ids=["plain", "bos"])
def test_every_window_starts_as_the_tokenizer_starts_a_text(run, tmp_path, monkeypatch, start):
    folder = folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path))
    text = models.Tokenizer(folder).encode(TEXT)
    if start:
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        template = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": start, "tokens": ["<s>"]}},
        }
        folders.edit_json(folder / "tokenizer.json", post_processor=template)
    (tmp_path / "text").write_bytes(TEXT.encode())
    seen = []
    monkeypatch.setattr(
        models, "evaluate", lambda _, windows, __: seen.append(windows) or models.Evaluation(1, 1)
    )
    assert run("perplexity", folder, "--text", tmp_path / "text", "--window", 8, "--max-windows", 3)[0] == 0
    step = 8 - len(start)
    assert seen[0].tolist() == [start + text[i * step : (i + 1) * step] for i in range(3)]


def test_info_names_the_device(run):
    status, text, _ = run("info")
    assert status == 0 and jax.devices()[0].device_kind in text and "M = 4096" in text


@pytest.mark.gpu
def test_info_checks_each_kernel_and_notices_a_wrong_one(run, monkeypatch):
    status, text, _ = run("info", "--check")
    assert status == 0 and "ok     matmul (gemv)" in text and "ok     quantize (mse)" in text

    def spoiled(*operands, **options):
        return nvfp4.matmul(*operands, **options).at[0, 0].add(9 * (options.get("implementation") == "gemv"))

    monkeypatch.setattr(_check, "matmul", spoiled)
    status, text, _ = run("info", "--check")
    assert status == 1 and re.findall("FAILED (.*):", text) == ["matmul (gemv)"]
