"""Streamed text, and chat templates."""

import json

import decoders
import folders
import pytest

from jax_nvfp4 import models
from jax_nvfp4.checkpoint import CheckpointError

MESSAGES = [{"role": "user", "content": "Hi <é>"}, {"role": "assistant", "content": "Yes"}]


@pytest.fixture
def byte_fallback(tmp_path):
    return models.Tokenizer(decoders.write_byte_fallback_tokenizer(tmp_path))


@pytest.mark.parametrize("prompt", ["日本語", "aЖизнь", "🙂🙂é", "a"])
def test_a_reply_is_streamed_whole_after_any_prompt(byte_fallback, prompt):
    reply = [*"で🙂".encode(), 258, *"é".encode()]
    pieces = byte_fallback.decode_stream(reply, byte_fallback.encode(prompt))
    assert list(pieces) == ["で", "🙂", " b", "é"]


def test_an_invalid_byte_costs_one_character(byte_fallback):
    reply = [*"日".encode(), 0xFF, 257, *"本".encode(), 0xE6]
    assert "".join(byte_fallback.decode_stream(reply, byte_fallback.encode("語"))) == "日\ufffda本\ufffd"


def test_byte_level_text_is_streamed_by_whole_characters(tmp_path):
    tokenizer = models.Tokenizer(folders.add_tokenizer(tmp_path))
    assert list(tokenizer.decode_stream(tokenizer.encode("é日a"))) == ["é", "日", "a"]


def rendered(folder, template):
    (folders.add_tokenizer(folder) / "chat_template.jinja").write_text(template)
    tokenizer = models.Tokenizer(folder)
    return tokenizer.decode(tokenizer.encode_chat(MESSAGES))


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "{% for m in messages %}{% generation %}[{{ m.content }}]{% endgeneration %}{% endfor %}",
            "[Hi <é>][Yes]",
        ),
        ("{% if tools %}{%- generation -%} x {%- endgeneration -%}{% endif %}end", "end"),
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
        (
            "{% for m in messages %}{{ m | tojson }}{% break %}{% endfor %}",
            '{"role": "user", "content": "Hi <é>"}',
        ),
    ],
)
def test_the_extensions_that_published_templates_use(tmp_path, template, text):
    assert rendered(tmp_path, template) == text


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no system') }}", "no system"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_fails_says_why(tmp_path, template, cause):
    with pytest.raises(CheckpointError, match=cause):
        rendered(tmp_path, template)


def test_a_template_kept_with_the_processor_is_found(tmp_path):
    (folders.add_tokenizer(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[1].content }}"}))
    tokenizer = models.Tokenizer(tmp_path)
    assert tokenizer.encode_chat(MESSAGES) == tokenizer.encode("Yes")


@pytest.mark.parametrize(
    ("stop", "text", "unread"),
    [("END", "a EN é ", 2), (["é", "N é"], "a E", 6), ("!!!", "a EN é END!!", 0)],
)
def test_text_ends_before_a_stop_string(tmp_path, stop, text, unread):
    tokenizer = models.Tokenizer(folders.add_tokenizer(tmp_path))
    ids = iter(tokenizer.encode("a EN é END!!"))
    assert "".join(tokenizer.decode_stream(ids, stop=stop)) == text and len(list(ids)) == unread
