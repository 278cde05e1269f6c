"""Bodies of tiny values are refused, and what real clients bring is not."""

import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.protocol import jsontext
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.protocol.prompt import pack_tokens
from router.protocol.request import Caller, read_request
from tests.support.prompts import CHAT, COMPLETIONS, RESPONSES, chat, media_part

EDITING = Caller(1, "a", edits=Edits(True, True, True), cache_group="a", owner="a")
IMAGE = json.dumps(media_part("AAAA", uuid="u")).encode()


def many(item, count, field=b"messages"):
    return b'{"%s":[%s]}' % (field, b",".join([item] * count))


def keys(count):
    return b"{%s}" % b",".join(b'"%x":0' % number for number in range(count))


REFUSED = {
    "objects": lambda: many(b"{}", 1_000_000),
    "lists": lambda: many(b"[]", 1_000_000, b"tools"),
    "numbers": lambda: many(b"0", 5_000_000, b"x"),
    "constants": lambda: many(b"NaN", 5_000_000, b"x"),
    "fields": lambda: keys(110_000),
    "utf-16": lambda: many(b"{}", 1_000_000).decode().encode("utf-16"),
    "media": lambda: many(b'{"content":[%s]}' % IMAGE, 5000),
}


@pytest.mark.parametrize("name", REFUSED)
def test_millions_of_tiny_values_are_refused(name):
    with pytest.raises(ApiError, match="holds more than") as raised:
        read_request(CHAT, REFUSED[name](), EDITING)
    assert (raised.value.status, raised.value.reason) == (413, "too_many_values")


def test_a_million_token_ids_are_their_own_layout():
    tokens = list(range(1_050_000))
    request = read_request(COMPLETIONS, json.dumps({"prompt": tokens}).encode(), EDITING)
    assert request.own_layout.tokens == pack_tokens(tokens)


def test_large_schemas_long_conversations_and_json_in_text_are_read():
    schema = {"properties": {f"p{number}": {"type": "string"} for number in range(5000)}}
    body = chat(
        [media_part("AAAA", uuid="u")],
        '{"a":[{},{}]},\\' * 300_000,
        *["hi"] * 20_000,
        tools=[{"type": "function", "function": {"parameters": schema}}] * 20,
        logit_bias=dict.fromkeys(range(20_000), -100),
    )
    request = read_request(CHAT, json.dumps(body).encode(), EDITING)
    assert (len(request.draft.media), len(request.outline().media_at)) == (1, 1)


DENSE = {
    "strings": lambda: many(b'"ab"', 200_000),
    "numbers-after-a-part": lambda: b'{"messages":[%s%s]}' % (IMAGE, b",0" * 500_000),
    "fields-of-a-message": lambda: many(keys(110_000), 1),
    "token-ids": lambda: many(b"300", 250_000, b"prompt"),
    "option": lambda: many(b"[]", 250_000, b"stream"),
    "wide-text": lambda: b'{"n":NaN,"prompt":"\xf0\x9f\x98\x80%s"}' % (b"a" * 1_000_000),
}


@pytest.mark.parametrize("caller", [Caller(0), EDITING], ids=["plain", "editing"])
@pytest.mark.parametrize("name", DENSE)
def test_no_value_is_built_for_each_few_bytes(name, caller):
    body = DENSE[name]()
    tracemalloc.start()
    try:
        read_request(COMPLETIONS if b"prompt" in body else CHAT, body, caller).outline()
    except ApiError as error:
        status = error.status
    else:
        status = 200
    finally:
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert status in (200, 413)
    assert peak_bytes < 6 * len(body)


TEXTS = st.lists(
    st.sampled_from([*'\\",{ é😀', "NaN", "Infinity", "a" * 13, "-0E-0", "\\ud800"])
).map("".join)
VALUES = st.recursive(
    TEXTS | st.sampled_from([math.nan, math.inf, -math.inf, 1.5, None]),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.booleans())
def test_an_edit_keeps_every_value_wherever_the_chunks_end(value, ensure_ascii):
    body = json.dumps({"x": value, "y": math.nan}, ensure_ascii=ensure_ascii).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "_CHUNK_BYTES", 3)
        edited = json.loads(
            read_request(CHAT, body, Caller(0, cache_group="a", owner="a")).edited_body
        )
    del edited["cache_salt"]
    assert json.dumps(edited) == json.dumps(json.loads(body))


@pytest.mark.parametrize("caller", [Caller(0), EDITING], ids=["plain", "editing"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, False),
        ({"background": True}, True),
        ({"request_id": "job"}, True),
        ({"request_id": "job", "store": False}, False),
        ({"tools": [{"type": "function"}, {"name": "f"}]}, False),
        ({"tools": [{"type": "web_search"}, {"type": "tool_search"}]}, False),
        ({"tools": [{"type": "function"}, {"type": "mcp"}]}, True),
    ],
)
def test_a_side_effect_comes_from_the_clients_own_fields(caller, fields, expected):
    body = json.dumps({"input": "hello", **fields}).encode()
    assert read_request(RESPONSES, body, caller).has_side_effect is expected


def test_the_id_that_the_router_gives_a_response_is_not_in_its_key():
    first, second = (read_request(RESPONSES, b'{"input":"hello"}', EDITING) for _ in range(2))
    assert first.edited_body != second.edited_body
    assert (first.key, first.outline().digests) == (second.key, second.outline().digests)
