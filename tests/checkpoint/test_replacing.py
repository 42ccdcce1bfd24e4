"""Writing a folder never costs the user a file, and never leaves half a checkpoint."""

import itertools
import os
import shutil
import stat
import subprocess
import sys

import folders
import numpy as np
import pytest

import jax_nvfp4 as nvfp4
from jax_nvfp4 import models

OLD = {name: np.zeros(4, np.float32) for name in ("a", "b", "c")}
NEW = {name: np.ones(4, np.float32) for name in ("a", "b", "d")}
USERS = {
    ".git/HEAD": b"ref",
    "checkpoint-500/model.safetensors": b"weights",
    "checkpoint-500/config.json": b"{}",
    "adapter_model.safetensors": b"adapter",
    "README.md": b"card",
    "train.py": b"code",
    "train_config.json": b"{}",
}
STEPS = ("rename", "replace", "symlink", "link", "unlink", "mkdir", "rmdir")


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def visible(folder):
    """The files that another program finds."""
    return {name: content for name, content in folders.files_in(folder).items() if ".partial" not in name}


def holds(folder, tensors):
    loaded = nvfp4.load_checkpoint(folder)
    return loaded.keys() == tensors.keys() and all((loaded[name] == tensors[name]).all() for name in tensors)


def no_work():
    pytest.fail("The tensors were asked for")
    yield


@pytest.fixture
def out(tmp_path):
    nvfp4.save_checkpoint(tmp_path / "out", OLD, {"version": 1}, max_shard_bytes=1)
    return tmp_path / "out"


def test_only_the_old_checkpoints_files_go(out, tmp_path):
    put(out, USERS | {"hf_quant_config.json": b"{}", "chat_template.jinja": b"old", "tokenizer.json": b"old"})
    source = put(tmp_path / "source", {"tokenizer.json": b"new"})
    nvfp4.save_checkpoint(out, NEW, {}, tokenizer_from=source, overwrite=True)
    left = folders.files_in(out)
    assert left.keys() == {*USERS, "model.safetensors", "config.json", "tokenizer.json"}
    assert left.items() >= (USERS | {"tokenizer.json": b"new"}).items()


def test_a_tokenizer_stays_unless_another_replaces_it(out):
    put(out, {"tokenizer.json": b"old", "generation_config.json": b"{}"})
    nvfp4.save_checkpoint(out, NEW, {}, overwrite=True)
    assert folders.files_in(out).keys() >= {"tokenizer.json", "generation_config.json"}


def test_a_bad_destination_fails_before_the_work(out, tmp_path):
    source = put(tmp_path / "source", {"train_config.json": b"[]"})
    put(out, USERS)
    before = folders.files_in(tmp_path)
    for path, options, cause in [
        (out, {}, "overwrite=True"),
        (tmp_path, {"overwrite": True}, "never replaced"),
        (out / "README.md", {"overwrite": True}, "never replaced"),
        (out / "README.md" / "inner", {}, "cannot be written"),
        (out, {"overwrite": True, "tokenizer_from": source}, r"train_config\.json.*never replaced"),
    ]:
        with pytest.raises(OSError, match=cause):
            nvfp4.save_checkpoint(path, no_work(), {}, **options)
    assert folders.files_in(tmp_path) == before


def test_a_full_disk_fails_before_the_work(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(OSError, match=r"1\.0 kB is free"):
        models.quantize_checkpoint(folders.DENSE, tmp_path / "out", calibration=no_work())
    assert not list(tmp_path.iterdir())


def test_the_source_is_safe(tmp_path):
    out, linked, chained = (
        folders.copy("llama_source_bf16", tmp_path),
        tmp_path / "linked",
        tmp_path / "chained",
    )
    before = folders.files_in(out)
    for folder, target in ((linked, out), (chained, linked)):
        folder.mkdir()
        for name in before:
            (folder / name).symlink_to(os.path.relpath(target / name, folder))
    for source, destination in [(out, out), (linked, out), (chained, out), (chained, linked)]:
        with pytest.raises(ValueError, match="would destroy"):
            models.quantize_checkpoint(source, destination, overwrite=True)

    models.quantize_checkpoint(out, linked, overwrite=True)  # Links are replaced, never written through.
    assert folders.files_in(out) == before
    shutil.copytree(folders.DENSE, out / "checkpoint-500")
    models.quantize_checkpoint(out / "checkpoint-500", out, overwrite=True)
    assert folders.files_in(out / "checkpoint-500") == before


def test_modes_stay(out):
    out.chmod(0o700)
    for file in out.iterdir():
        file.chmod(0o600 if file.suffix == ".safetensors" else 0o640)
    nvfp4.save_checkpoint(out, NEW, {}, overwrite=True)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())}
    assert modes == {"out": 0o700, "model.safetensors": 0o600, "config.json": 0o640}


def test_the_working_directory(out, monkeypatch):
    monkeypatch.chdir(out)
    nvfp4.save_checkpoint(".", NEW, {}, overwrite=True)
    assert holds(".", NEW)


def test_a_mount_point_in_a_read_only_parent(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    program = (
        "import jax_nvfp4 as nvfp4, numpy as np\n"
        "for n in (1, 2): nvfp4.save_checkpoint('out', {'a': np.float32([n])}, {}, overwrite=True)\n"
        "print(nvfp4.load_checkpoint('out')['a'])"
    )
    script = (
        'mount -t tmpfs none "$1" && cd "$1" && mkdir out && mount -t tmpfs none out && mkdir out/lost+found'
        ' && mount -o remount,bind,ro "$1" && "$2" -c "$3"'
    )
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, sys.executable, program]
    assert subprocess.check_output(command, text=True) == "[2.]\n"


def test_a_second_writer_is_turned_away(out):
    def tensors():
        with pytest.raises(FileExistsError, match="another process"):
            nvfp4.save_checkpoint(out, no_work(), {}, overwrite=True)
        yield from NEW.items()

    nvfp4.save_checkpoint(out, tensors(), {}, overwrite=True)
    assert holds(out, NEW)


def test_files_behind_a_link_in_a_leftover_are_never_moved(out, tmp_path):
    elsewhere = put(tmp_path / "elsewhere", USERS)
    leftover = put(out / ".jax-nvfp4.partial-0", {"obsolete.json": b"[]"})
    (leftover / "new").symlink_to(elsewhere)
    with pytest.raises(FileExistsError, match="lead out of it"):
        nvfp4.load_checkpoint(out)
    assert folders.files_in(elsewhere) == USERS


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("name", ["out", "new"])
def test_a_failed_write_leaves_what_was_there(out, tmp_path, name, failure):
    def tensors():
        yield from NEW.items()
        raise failure

    before = sorted(tmp_path.rglob("*")), folders.files_in(tmp_path)
    with pytest.raises(failure):
        nvfp4.save_checkpoint(tmp_path / name, tensors(), {}, overwrite=True)
    assert (sorted(tmp_path.rglob("*")), folders.files_in(tmp_path)) == before


class Stopped(BaseException):
    pass


@pytest.mark.parametrize(
    ("start", "killed"),
    [("sharded", False), ("sharded", True), ("absent", True), ("no link", True), ("no symlink", True)],
)
def test_a_writer_stopped_at_any_step_leaves_one_whole_checkpoint(out, tmp_path, monkeypatch, start, killed):
    """An interrupted writer may clean up. A killed one changes nothing more in the file system."""
    source = put(tmp_path / "source", {"tokenizer.json": b"new", "additional_chat_templates/a.jinja": b"new"})
    put(out, {".git/HEAD": b"ref", "tokenizer.json": b"old", "chat_template.jinja": b"old"})

    def fresh(name):
        (tmp_path / name).mkdir()
        return tmp_path / name / "out" if start == "absent" else shutil.copytree(out, tmp_path / name / "out")

    def save(folder):
        nvfp4.save_checkpoint(folder, NEW, {}, tokenizer_from=source, max_shard_bytes=32, overwrite=True)

    def stopping(function, calls, last):
        def step(*arguments, **options):
            count = next(calls)
            if count == last or (killed and count > last):
                raise Stopped
            return function(*arguments, **options)

        return step

    def unsupported(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "fsync", lambda _: None)  # It takes most of the time.
    if start.startswith("no "):
        monkeypatch.setattr(os, start.removeprefix("no "), unsupported)
    whole = fresh("whole")
    old = visible(whole)
    save(whole)
    new, outcomes = visible(whole), set()
    for last in itertools.count():
        folder = fresh(str(last))
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for name in STEPS:
                patch.setattr(os, name, stopping(getattr(os, name), calls, last))
            try:
                save(folder)
                break
            except Stopped:
                pass
        if start == "no symlink":
            nvfp4.load_checkpoint(folder)
        assert visible(folder) in (old, new), last
        outcomes.add(visible(folder) == new)
        save(folder)
        assert folders.files_in(folder) == new and not list(folder.parent.rglob("*partial*")), last
    assert outcomes == {False, True}
