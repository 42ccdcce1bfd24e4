"""Puts a set of new files in a folder all at once, and touches no other file there.

A folder that does not exist yet is written beside its place and renamed. One that exists cannot be swapped:
it may hold other files, be a mount point or the working directory, or lie in a read-only parent. Its new
files are written to `new/` in a staging folder inside it, and then:

1. Each old file gets a hard link in `old/`, and `current` is made a symbolic link to `old/`.
2. Each name, old or new, becomes a symbolic link to `current/<name>`. Readers still see the old files, since
   a link to nothing reads as no file.
3. One rename points `current` at `new/`. Readers now see the new files.
4. Each link is replaced by the file that it leads to, or removed if it leads to none.

So any program finds all the old files or all the new ones, wherever the writer is stopped. The next writer
cleans up by doing step 4. On a file system without symbolic links, a journal lists the files to remove, the
new ones are moved one by one, and the next reader or writer completes a move that was cut short.
"""

import contextlib
import glob
import json
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

_PREFIX = ".jax-nvfp4.partial-"
_JOURNAL = "obsolete.json"


class Staging:
    """The new files of `target` while they are being written.

    Attributes:
        folder: Where to write them.
    """

    def __init__(self, target: Path, root: Path) -> None:
        self._target, self._root = target, root
        self.folder = root / "new"

    def commit(self, obsolete: Collection[str]) -> None:
        """Moves the new files to the target, and removes the `obsolete` ones there in the same step."""
        target, root = self._target, self._root
        names = _files_under(self.folder)
        for name in names:
            _sync(self.folder / name)
        if root.parent != target:
            self.folder.rename(target)
            return
        try:
            (root / "current").symlink_to("old", target_is_directory=True)
        except OSError:
            (root / "next").write_text(json.dumps(sorted({*obsolete} - {*names})))
            _sync(root / "next")
            os.replace(root / "next", root / _JOURNAL)
            return

        for name in sorted({*names, *obsolete}):
            _keep(target / name, root / "old" / name)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "next").symlink_to(os.path.relpath(root / "current" / name, (target / name).parent))
            os.replace(root / "next", target / name)
        (root / "next").symlink_to("new", target_is_directory=True)
        os.replace(root / "next", root / "current")


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Staging]:
    """Cleans up after earlier writers of `target`, a resolved path, and stages its new files.

    The target is unchanged unless the block calls `commit`.
    """
    beside = f".{target.name}.partial-"
    unique = secrets.token_hex(4)
    root = target / f"{_PREFIX}{unique}" if target.is_dir() else target.parent / f"{beside}{unique}"
    try:
        root.mkdir(parents=True)
    except OSError as error:
        raise OSError(error.errno, f"{target} cannot be written: {error.strerror}") from None
    try:
        with _lock(root):
            leftovers = [*target.glob(f"{_PREFIX}*"), *target.parent.glob(f"{glob.escape(beside)}*")]
            for other in leftovers:
                if other != root and other.is_dir():
                    _clean_up(other, target)
            (root / "new").mkdir()
            try:
                yield Staging(target, root)
            finally:
                _settle(root, target)
    finally:
        if not _is_in_use(root):
            shutil.rmtree(root, ignore_errors=True)


def finish_interrupted_move(folder: Path) -> None:
    """Completes a journalled move that was cut short, before the folder is read."""
    for journal in folder.glob(f"{_PREFIX}*/{_JOURNAL}"):
        _clean_up(journal.parent, folder)


def _clean_up(root: Path, target: Path) -> None:
    """Removes another writer's staging folder, or raises if that writer is still running."""
    if root.parent != target and (not os.access(target.parent, os.W_OK) or (root / "old").exists()):
        return  # It cannot be removed, or it holds more than the unfinished files of a new folder.
    parts = (root / name for name in ("", "old", "new", "lock", "current"))
    if not all(
        Path(os.path.realpath(part)).is_relative_to(root.parent.resolve() / root.name) for part in parts
    ):
        raise FileExistsError(
            f"{root} has links that lead out of it, so it is not a staging folder; remove it"
        )
    try:
        with _lock(root):
            _settle(root, target)
    except BlockingIOError:
        raise FileExistsError(f"{target} is being written by another process") from None
    shutil.rmtree(root)


def _settle(root: Path, target: Path) -> None:
    """Leaves plain files in the target, none of which depends on the staging folder."""
    if (root / _JOURNAL).exists():
        present = _files_under(target)
        for name in json.loads((root / _JOURNAL).read_text()):
            if name in present:
                (target / name).unlink()
        for name in _files_under(root / "new"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(root / "new" / name, target / name)
        (root / _JOURNAL).unlink()
    elif (root / "current").is_symlink():
        for name in sorted({*_files_under(root / "old"), *_files_under(root / "new")}):
            if (target / name).is_symlink() and root.name in os.readlink(target / name):
                if os.path.lexists(root / "current" / name):
                    os.replace(root / "current" / name, target / name)
                else:
                    (target / name).unlink()
        (root / "current").unlink()


def _is_in_use(root: Path) -> bool:
    """Tells whether the target may still depend on a staging folder."""
    return (root / "current").is_symlink() or (root / _JOURNAL).exists()


def _keep(file: Path, kept: Path) -> None:
    """Gives a file, if there is one, a second name."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        kept.symlink_to(file.parent / os.readlink(file))
    elif file.exists():
        try:
            os.link(file, kept)
        except OSError:  # Object stores have no hard links.
            shutil.copy2(file, kept)


def _files_under(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _sync(file: Path) -> None:
    with file.open("rb+" if sys.platform == "win32" else "rb") as stream:
        os.fsync(stream.fileno())


def _lock(root: Path) -> IO[bytes]:
    """Opens and locks a staging folder's lock file. The system releases it however the process ends."""
    stream = (root / "lock").open("ab")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            stream.close()
            raise
        except OSError:
            pass  # Lustre may be mounted without locks. A writer whose files are then removed fails.
    return stream
