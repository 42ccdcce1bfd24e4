"""A folder's tokenizer and chat template, without transformers."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import Location, locate, read_json


class Tokenizer:
    """Text to token ids and back, from the `tokenizer.json` of a folder or a Hugging Face model.

    Attributes:
        chat_template: The Jinja source of the chat template, or `None`.
    """

    def __init__(self, path_or_repo: Location) -> None:
        import tokenizers

        self._folder = locate(path_or_repo)
        file = self._folder / "tokenizer.json"
        if not file.exists():
            raise CheckpointError(f"{file} is missing, and text cannot be turned into tokens without it")
        # Some files keep the truncation that they were trained with, which would cut the text silently.
        definition = json.dumps({**read_json(file), "truncation": None, "padding": None})
        try:
            built: Any = tokenizers.Tokenizer.from_str(definition)
            self._tokenizer = built.compile() if hasattr(built, "compile") else built  # From tokenizers 1.0.
        except Exception as error:  # The library raises plain exceptions.
            raise CheckpointError(f"{file} is not a tokenizer: {error}") from None

        settings = read_json(self._folder / "special_tokens_map.json")
        settings |= read_json(self._folder / "tokenizer_config.json")
        self._special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        template = settings.get("chat_template")
        if (file := self._folder / "chat_template.jinja").is_file():
            template = read_text(file)
        elif isinstance(template, list):
            template = next(
                (entry.get("template") for entry in template if entry.get("name") == "default"), None
            )
        self.chat_template: str | None = template

    @property
    def end_token(self) -> int | None:
        """The id of the token that the tokenizer's settings name as the end of a sequence."""
        name = self._special_tokens.get("eos_token")
        return None if name is None else self._tokenizer.token_to_id(name)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]], **variables: Any) -> list[int]:
        """The ids of messages (`role` and `content`) under the chat template, up to the reply's start."""
        import jinja2.sandbox

        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        if self.chat_template is None:
            raise CheckpointError(f"{self._folder} has no chat template")
        # The template is a stranger's program, hence the sandbox. The options are those it was written for.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        environment.globals |= {
            "raise_exception": raise_exception,
            "strftime_now": datetime.datetime.now().strftime,
        }
        context = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text = environment.from_string(self.chat_template).render(context | variables, messages=messages)
        except Exception as error:
            raise CheckpointError(f"{self._folder}: the chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)

    def decode_stream(self, ids: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` piece by piece, as it follows `context`. No character is cut in two."""
        # A token's text depends on its neighbours, so each piece is decoded after the one before it.
        shown, waiting = list(context[-4:]), []
        for token in ids:
            waiting.append(token)
            piece = self.decode(shown + waiting)[len(self.decode(shown)) :]
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                shown, waiting = waiting, []
        if rest := self.decode(shown + waiting)[len(self.decode(shown)) :]:
            yield rest


def read_text(file: Path) -> str:
    """A UTF-8 file, without its byte-order mark and with `\\n` for any line ending."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text (it holds NUL bytes, as UTF-16 does); save it as UTF-8")
    return text
