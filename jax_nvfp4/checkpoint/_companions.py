"""The files that go with a model whatever its weights are: tokenizer, settings, code and licence."""

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from jax_nvfp4.checkpoint._folder import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    Location,
    locate,
)

# These files override each other, so those of two models must never be mixed.
_TOKENIZER = (
    *TOKENIZER_FILES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "merges.txt",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "*.tiktoken",
)
_SETTINGS = (GENERATION_CONFIG, "*processor_config.json", "audio_tokenizer_config.json", "normalizer.json")
_LICENCES = ("LICEN[CS]E*", "Licen[cs]e*", "NOTICE*", "Notice*", "USE_POLICY*")
_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
# Copied too, as a model's code may read them. In a folder that is written to, they may be the user's.
_DATA = ("*_config.json", "config_*.json", "*.model", "*.jinja", "modules.json", "?_Pooling/config.json")
_OF_OTHER_WEIGHTS = ("*quant*_config.json", "adapter_config.json")

_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)


def companions_of(path_or_repo: Location) -> dict[str, Path]:
    """Returns the files to copy from a folder or a Hugging Face model, by their names in it."""
    patterns = (*_TOKENIZER, *_SETTINGS, *_LICENCES, *_DATA)
    folder = locate(path_or_repo, (CONFIG, "*.py", *patterns))
    names = _matching(folder, *patterns) | _code(folder)
    return {name: folder / name for name in sorted(names - _matching(folder, *_OF_OTHER_WEIGHTS))}


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _TOKENIZER)


def own_companions(folder: Path) -> set[str]:
    """Returns the files that are certainly part of the checkpoint in a folder, and not the user's."""
    return _matching(folder, *_TOKENIZER, *_SETTINGS, *_LICENCES) | _code(folder)


def outdated_companions(folder: Path, new: set[str]) -> set[str]:
    """Returns the files in a folder that would change the meaning of another model's companions, `new`."""
    brings_tokenizer = any(map(is_tokenizer_file, new))
    return _matching(folder, *_SETTINGS, *(_TOKENIZER if brings_tokenizer else ()))


def _matching(folder: Path, *patterns: str) -> set[str]:
    files = (file for pattern in patterns for file in folder.glob(pattern))
    return {file.relative_to(folder).as_posix() for file in files if file.is_file()}


def _code(folder: Path) -> set[str]:
    """Returns the modules that an `auto_map` names or that are named as such, and those that they import."""
    pending = [*_matching(folder, *_CODE), *_auto_map_modules(folder)]
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name in found or not (folder / name).is_file():
            continue
        found.add(name)
        for dots, module, imported in _RELATIVE_IMPORT.findall((folder / name).read_bytes()):
            for package in Path(name).parents[len(dots) - 1 : len(dots)]:
                base = package.joinpath(*module.decode().split("."))
                for path in (base, *(base / word.decode() for word in re.findall(rb"\w+", imported))):
                    pending += [f"{path.as_posix()}.py", (path / "__init__.py").as_posix()]
    return found


def _auto_map_modules(folder: Path) -> Iterator[str]:
    for name in _matching(folder, CONFIG, "tokenizer_config.json", "*processor_config.json"):
        # As text, since the config of a checkpoint that is being replaced may be damaged.
        for entries in re.findall(rb'"auto_map"\s*:\s*(\{[^}]*|\[[^]]*)', (folder / name).read_bytes()):
            # An entry is "module.Class". One that starts with "owner/name--" is another repository's.
            for module in re.findall(rb'"(\w+(?:\.\w+)*)\.\w+"', entries):
                yield f"{module.decode().replace('.', '/')}.py"
