"""A model's tokenizer, without transformers, and the reading of text files."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_nvfp4.checkpoint import CheckpointError
from jax_nvfp4.checkpoint._folder import Location, locate, read_json


class Tokenizer:
    """Turns text into token ids and back, by the `tokenizer.json` of a folder or a Hugging Face model.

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
        self.chat_template: str | None = _read_chat_template(self._folder, settings)

    @property
    def end_token(self) -> int | None:
        """The id of the token that the tokenizer's settings name as the end of a sequence."""
        name = self._special_tokens.get("eos_token")
        return None if name is None else self._tokenizer.token_to_id(name)

    @property
    def start_tokens(self) -> list[int]:
        """The ids that `encode` puts before a text, such as a BOS token."""
        whole, text = self.encode("a"), self.encode("a", add_special_tokens=False)
        return whole[: next((i for i in range(len(whole)) if whole[i : i + len(text)] == text), 0)]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # Names the cause for a lone surrogate, as from a command line that is not UTF-8.
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]], **variables: Any) -> list[int]:
        """Encodes messages (`role` and `content`) with the chat template, up to the reply's start."""
        from jax_nvfp4.models._chat_template import render

        if self.chat_template is None:
            raise CheckpointError(f"{self._folder} has no chat template")
        try:
            text = render(self.chat_template, {**self._special_tokens, **variables, "messages": messages})
        except Exception as error:  # A template is a program, and may raise anything.
            raise CheckpointError(f"{self._folder}: the chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)

    def decode_stream(
        self, ids: Iterable[int], context: Sequence[int] = (), stop: str | Collection[str] = ()
    ) -> Iterator[str]:
        """Yields the text of `ids` piece by piece, as it follows `context`. No character is cut in two.

        It ends before the first of the `stop` strings, and then takes no more of `ids`.
        """
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(string, str) and string for string in stops):
            raise ValueError(f"stop must be strings that are not empty, got {stop!r}.")
        return _until(stops, self._whole_characters(ids, context))

    def _whole_characters(self, ids: Iterable[int], context: Sequence[int]) -> Iterator[str]:
        # Not the library's DecodeStream, which raises when a model emits a byte that is not valid UTF-8.
        # A token's text depends on its neighbours, so each piece is decoded after the one before it.
        previous, pending = list(context), []
        for token in ids:
            pending.append(token)
            piece = self._decode_after(previous, pending)
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                previous, pending = pending, []
        if rest := self._decode_after(previous, pending):
            yield rest

    def _decode_after(self, previous: list[int], ids: list[int]) -> str:
        before, whole = self.decode(previous), self.decode(previous + ids)
        # With byte fallback, one invalid byte turns the valid bytes before it into U+FFFD too.
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)


def _until(stops: list[str], pieces: Iterable[str]) -> Iterator[str]:
    """Yields the text before the first stop string, holding back what may be the start of one."""
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        if found:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def _read_chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return read_text(file)
    # Multimodal models of transformers 4 keep it with their processor.
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template


def read_text(file: Path) -> str:
    """Reads a UTF-8 file, without its byte-order mark and with `\\n` for any line ending."""
    return "".join(read_pieces(file, -1))


def read_pieces(file: Path, length: int) -> Iterator[str]:
    """Yields the text that `read_text` returns, `length` characters at a time."""
    with file.expanduser().open(encoding="utf-8-sig") as stream:
        try:
            while piece := stream.read(length):
                if "\0" in piece:  # As in UTF-16 without a byte-order mark.
                    raise UnicodeError
                yield piece
        except UnicodeError:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
