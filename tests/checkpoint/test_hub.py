"""Models named as on the Hugging Face Hub, served here by a small stand-in for it."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import folders
import huggingface_hub
import pytest
from huggingface_hub import constants

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models
from jax_nvfp4.cli import main

NAME = "owner/model"


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        if hub.stalls:
            hub.stopped.wait(30)
            return
        action, revision, *file = (path.partition(NAME)[2] or "/revision/main").split("/")[1:]
        commits = {digest(name.encode()): files for name, files in hub.revisions.items()}
        commit = revision if revision in commits else digest(urllib.parse.unquote(revision).encode())
        headers = {"X-Repo-Commit": commit}
        if commit not in commits:
            body, headers = b"{}", {"X-Error-Code": "RevisionNotFound"}
        elif action == "resolve":
            body = commits[commit][urllib.parse.unquote("/".join(file))]
        elif action == "tree":
            files = commits[commit].items()
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files]
            ).encode()
        else:
            siblings = [{"rfilename": name} for name in commits[commit]]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        self.send_response(200 if commit in commits else 404)
        for key, value in {**headers, "ETag": digest(body), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    files = folders.files_in(folders.add_tokenizer(folders.copy("llama_source_bf16", tmp_path)))
    server.files = files | {"LICENSE": b"licence", "preprocessor_config.json": b"{}"}
    server.revisions, server.stalls, server.stopped = {"main": server.files}, False, threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stopped.set()
    server.shutdown()
    server.server_close()


def test_a_revision_works_wherever_a_model_is_named(hub, tmp_path):
    changes = {"generation_config.json": b'{"eos_token_id": 77}', "chat_template.jinja": b"second"}
    hub.revisions["refs/pr/1"] = hub.files | changes
    second = f"{NAME}@refs/pr/1"
    assert 77 in models.load(second).config.stop_tokens and 77 not in models.load(NAME).config.stop_tokens
    assert models.Tokenizer(f"{NAME}@{digest(b'refs/pr/1')}").chat_template == "second"
    nvfp4.save_checkpoint(tmp_path / "saved", {}, {}, tokenizer_from=second)
    assert main(["quantize", second, str(tmp_path / "out")]) == 0
    for out in ("saved", "out"):
        assert folders.files_in(tmp_path / out).items() >= {*changes.items(), ("LICENSE", b"licence")}
    with pytest.raises(OSError, match="RevisionNotFound"):
        models.load(f"{NAME}@absent")


def test_a_model_is_saved_with_the_files_of_the_commit_that_was_loaded(hub, tmp_path):
    hub.revisions["v1"] = hub.files | {"chat_template.jinja": b"first"}
    models.save(models.load(f"{NAME}@v1"), tmp_path / "out")
    assert models.Tokenizer(tmp_path / "out").chat_template == "first"


def test_tokenizer_from_takes_a_name(hub, tmp_path):
    nvfp4.save_checkpoint(tmp_path / "out", {}, {}, tokenizer_from=NAME)
    assert folders.files_in(tmp_path / "out").keys() >= {"tokenizer.json", "preprocessor_config.json"}


@pytest.mark.parametrize("second_file", [False, True], ids=["stale", "second file"])
def test_an_index_beside_a_single_file(hub, tmp_path, second_file):
    weight_map = {"mtp.fc": "mtp[1].safetensors"}
    if second_file:
        hub.files["mtp[1].safetensors"] = (
            folders.create(tmp_path / "mtp", {"mtp.fc": (4,)}) / "model.safetensors"
        ).read_bytes()
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    assert nvfp4.load_checkpoint(NAME).keys() == {
        *folders.read_raw(folders.DENSE),
        *(weight_map if second_file else ()),
    }


@pytest.mark.parametrize("cause", ["offline", "timeout"])
def test_a_cache_that_another_tool_filled_serves_without_the_hub(hub, tmp_path, monkeypatch, recwarn, cause):
    huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors", "*.jinja"])
    hub.stalls = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    assert models.load(NAME).config.num_layers == 2 and models.Tokenizer(NAME).chat_template
    assert not [warning for warning in recwarn if NAME in str(warning.message)]
    with pytest.warns(UserWarning, match="missing.*LICENSE"):
        models.quantize_checkpoint(NAME, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_a_hub_that_does_not_answer_gives_one_line(hub, monkeypatch, capsys):
    hub.stalls = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    assert main(["generate", NAME, "--prompt", "Hi"]) == 1
    message = capsys.readouterr().err
    assert NAME in message and "Timeout" in message and message.count("\n") == 1


def test_a_download_that_breaks_off_is_an_os_error(hub, monkeypatch):
    def time_out(*arguments, **options):
        raise type("ReadTimeout", (Exception,), {})("timed out")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", time_out)
    with pytest.raises(OSError, match=f"{NAME}.*ReadTimeout"):
        nvfp4.load_checkpoint(NAME)
