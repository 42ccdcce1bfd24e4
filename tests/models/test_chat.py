"""A conversation that keeps its cache gives the replies of one that does not."""

import decoders
import folders
import jax
import pytest
from decoders import greedy, random_decoder

from jax_nvfp4 import models
from jax_nvfp4.models._programs import Request

# Like those of reasoning models, it starts a reply otherwise than it shows an earlier one.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


@pytest.fixture
def tokenizer(tmp_path):
    (folders.add_tokenizer(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
    return models.Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [decoders.SLIDING, decoders.DELTA_NET, decoders.LONGROPE | {"original_max_position_embeddings": 40}],
    ids=["window", "DeltaNet", "LongRoPE"],
)
def test_each_reply_is_that_of_the_whole_conversation(tokenizer, changes):
    model = random_decoder(**changes, vocab_size=256, num_hidden_layers=1)
    chat = models.Chat(model, tokenizer, "Hm", opening="<think>")
    for turn, text in enumerate(["Hi", "a" * 150, "b" * 140, "And?"]):
        if turn == 3:
            del chat.messages[1:]
        with jax.default_matmul_precision("highest"):
            reply = "".join(chat.send(text, 8))
        prompt = tokenizer.encode_chat(chat.messages[:-1], opening="<think>")
        assert chat.messages[-2:] == [
            {"role": "user", "content": text},
            {"role": "assistant", "content": reply},
        ]
        assert reply == tokenizer.decode(greedy(model, prompt, 8))


def test_no_message_is_read_twice(tokenizer, monkeypatch):
    chat, spans, make = (
        models.Chat(random_decoder(vocab_size=256, num_hidden_layers=1), tokenizer),
        [],
        Request.of,
    )

    def recording(prompts, room, cached=0):
        spans.append((cached, len(prompts[0])))
        return make(prompts, room, cached)

    monkeypatch.setattr(Request, "of", recording)
    for text in ("One", "Two", "Three"):
        list(chat.send(text, 2))
    read = [slot for span in spans for slot in range(*span)]
    whole = len(tokenizer.encode_chat(chat.messages[:-1]))
    assert {*read} == {*range(whole)} and len(read) == whole + 2 * len("<assistant>")


def test_a_full_context_is_refused_and_changes_nothing(tokenizer):
    chat = models.Chat(random_decoder(vocab_size=256, max_position_embeddings=30), tokenizer)
    with pytest.raises(ValueError, match="context is 30"):
        chat.send("a" * 30)
    assert chat.messages == []
