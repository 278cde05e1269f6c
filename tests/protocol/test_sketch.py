import msgspec
import pytest

from router.protocol import sketch
from tests.insight.traffic import sketch_of
from tests.support.prompts import API_PATHS, MESSAGES, body_for, chat, media_part, text_part, words

TEXT = words(300, "secret")


@pytest.mark.parametrize("path", API_PATHS)
def test_a_longer_prompt_repeats_the_marks_and_no_text_is_kept(path):
    short, long = (sketch_of(body_for(path, text), path) for text in (TEXT, TEXT + " more" * 99))
    assert len(short.marks) > 30
    assert short.marks[:-1] == long.marks[: len(short.marks) - 1]
    assert b"secret" not in msgspec.json.encode(long)


def test_what_no_template_reads_changes_nothing():
    def billed(tag):
        return [text_part(f"x-anthropic-billing-header: {tag}"), text_part("Be brief.")]

    marked = {"cache_control": {"type": "ephemeral"}, "text": TEXT, "type": "text"}
    first = chat(TEXT, system=billed(1), cache_salt="a")
    second = {"system": billed(2), "messages": [{"content": [marked], "role": "user"}]}
    assert sketch_of(first, MESSAGES) == sketch_of(second, MESSAGES)


def test_an_image_takes_the_tokens_that_the_text_does_not():
    found = sketch_of(chat([text_part("word" * 96), media_part("a" * 10**5), text_part("Why?")]))
    (at,) = found.media_at
    places = (at, at + 100, at + sketch.MEDIA_BYTES)
    assert [found.tokens_before(place, 5101) for place in places] == [100, 100, 5100]


def test_a_clients_role_is_never_a_fields_name():
    body = {"messages": [{"role": "<b>", "content": TEXT}, {"role": "tool", "content": None}]}
    assert [part.field for part in sketch_of(body).parts] == ["messages[0]", "messages[1] (tool)"]


@pytest.mark.parametrize("messages", [[], [1], None, [[{}]]])
def test_a_malformed_prompt_has_none(messages):
    assert sketch_of({"messages": messages}) is None


def test_it_is_bounded(monkeypatch):
    monkeypatch.setattr(sketch, "MAX_BYTES", 20_000)
    found = sketch_of(chat(*["a few words"] * 5000))
    assert (found.size, len(found.parts)) == (20_000, sketch.MAX_PARTS)
