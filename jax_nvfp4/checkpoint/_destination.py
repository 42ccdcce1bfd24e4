"""The folder that a checkpoint is written to: whether it may be, and which of its files then go."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax_nvfp4.checkpoint._companions import outdated_companions, own_companions
from jax_nvfp4.checkpoint._errors import CheckpointError
from jax_nvfp4.checkpoint._expert_scales import SCALES, SCALES_INDEX
from jax_nvfp4.checkpoint._folder import CONFIG, INDEX, QUANT_CONFIG, WEIGHTS, Location, read_index
from jax_nvfp4.checkpoint._staging import staged

# The files to put beside the weights, as content or as a file to copy. `None` keeps those that are there.
Companions = Mapping[str, Path | bytes] | None

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@contextlib.contextmanager
def replacing(path: Location, companions: Companions, *, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to write weights and configs to. They become the checkpoint at `path` on success.

    Whatever can be known to stop that raises before the block runs.
    """
    target = resolve_folder(path)
    with staged(target) as staging:
        _check(target, companions or {}, overwrite)
        for name, source in (companions or {}).items():
            (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging.folder / name).write_bytes(_content(source))
        yield staging.folder

        _check(target, companions or {}, overwrite)  # The work may have taken hours.
        weights = _weight_files(target)
        _copy_modes(target, weights, staging.folder)
        outdated = set() if companions is None else outdated_companions(target, {*companions})
        old = {CONFIG, QUANT_CONFIG, INDEX, SCALES, SCALES_INDEX, *weights, *outdated}
        obsolete = [name for name in old if _is_inside(target, name) and os.path.lexists(target / name)]
        staging.commit(obsolete)
    if SCALES in obsolete:
        with contextlib.suppress(OSError):  # The folder stays unless it is now empty.
            (target / SCALES).parent.rmdir()


def resolve_folder(path: Location) -> Path:
    """Returns the real path of a folder to write. Raises if something else is there."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if os.path.lexists(target) and not target.is_dir():
        raise FileExistsError(f"{target} exists and is not a folder, so it is never replaced")
    return target


def check_replaceable(path: Location, companions: Companions, *, overwrite: bool) -> None:
    """Raises what `replacing` would before its block, for a caller whose work comes first."""
    target = resolve_folder(path)
    with staged(target):
        _check(target, companions or {}, overwrite)


def check_source_survives(source: Path, path: Location) -> None:
    """Raises if writing a checkpoint to `path` would replace the weights or the config of `source`."""
    target = Path(path).expanduser()
    replaced = [target / name for name in (CONFIG, INDEX, *_weight_files(target))]
    entries = {_directory_entry(file) for file in replaced if os.path.lexists(file)}
    for file in (source / name for name in (CONFIG, INDEX, *sorted(_weight_files(source)))):
        step = file
        while step.exists():
            if _directory_entry(step) in entries:
                raise ValueError(
                    f"Writing {path} would destroy {file}, of the model that is being quantized. "
                    "Choose another folder."
                )
            if not step.is_symlink():
                break
            step = step.parent / os.readlink(step)


def _directory_entry(file: Path) -> tuple[int, int, str]:
    """Identifies a name in a folder, by whatever links or bind mounts the folder is reached."""
    folder = file.parent.stat()
    return folder.st_dev, folder.st_ino, file.name


def _check(target: Path, companions: Mapping[str, Path | bytes], overwrite: bool) -> None:
    if not target.exists():
        return
    if not ((target / WEIGHTS).exists() or (target / INDEX).exists()):
        # A fresh repository or volume counts as empty.
        if any(name != "lost+found" and not name.startswith(".") for name in os.listdir(target)):
            raise FileExistsError(f"{target} exists and is not a checkpoint, so it is never replaced")
    elif not overwrite:
        raise FileExistsError(f"{target} exists; to replace it, pass overwrite=True (--overwrite)")

    for name in (CONFIG, QUANT_CONFIG, INDEX, WEIGHTS, *companions):
        if not _is_inside(target, name):
            raise FileExistsError(f"{target / name} cannot be written: it is a folder, or its parent is none")
    for name in sorted(companions.keys() - own_companions(target)):
        if (target / name).exists() and (target / name).read_bytes() != _content(companions[name]):
            raise FileExistsError(
                f"The new checkpoint has a file {name}, and {target / name} may not be the old checkpoint's, "
                "so it is never replaced. Move it away first."
            )


def _content(source: Path | bytes) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


def _weight_files(folder: Path) -> set[str]:
    """Returns the files that hold the tensors of the checkpoint in a folder, which may be damaged."""
    try:
        shards = set(read_index(folder).values())
    except CheckpointError:
        has_index = (folder / INDEX).exists()
        shards = {file.name for file in folder.glob("model-*") if has_index and _SHARD.fullmatch(file.name)}
    return {
        name for name in {WEIGHTS, *shards} if _is_inside(folder, name) and os.path.lexists(folder / name)
    }


def _is_inside(folder: Path, name: str) -> bool:
    """Tells whether a name can be a file of the folder itself, and not one behind a linked folder."""
    parent = (folder.resolve() / name).parent
    return parent.resolve() == parent and not parent.is_file() and not (folder / name).is_dir()


def _copy_modes(target: Path, old_weights: set[str], new: Path) -> None:
    """Gives each new file the permissions of the one that it replaces, and shards those of the old ones."""
    for file in new.rglob("*"):
        names = [file.relative_to(new), *(sorted(old_weights) if file.suffix == ".safetensors" else ())]
        old = next((target / name for name in names if (target / name).is_file()), None)
        if old is not None and old.stat().st_mode != file.stat().st_mode:
            file.chmod(stat.S_IMODE(old.stat().st_mode))
