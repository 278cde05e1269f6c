import json

import pytest

from router.protocol.errors import ApiError
from router.protocol.prompt import pack_tokens
from router.protocol.request import Caller, read_request

CHAT = "/v1/chat/completions"
ANYONE = Caller(0)
HELLO = [{"role": "user", "content": "hello"}]


def read(path=CHAT, caller=ANYONE, **fields):
    return read_request(path, json.dumps({"model": "m", **fields}).encode(), caller)


def key(**fields):
    return read(**{"messages": HELLO, **fields}).key


def image(url, **more):
    return {"type": "image_url", "image_url": {"url": url}, **more}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.3, "seed": 4, "max_tokens": 9},
        {"stream": True, "stream_options": {"include_usage": True}},
        {"logprobs": True, "top_logprobs": 2, "n": 3, "stop": ["x"], "user": "u"},
    ],
)
def test_sampling_does_not_change_the_key(sampling):
    assert key(**sampling) == key()


@pytest.mark.parametrize(
    "field",
    [
        {"model": "other"},
        {"cache_salt": "s"},
        {"tools": []},
        {"echo": True},
        {"prompt_logprobs": 0},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"mm_processor_kwargs": {"max_pixels": 4096}},
        {"a_field_of_next_year": 1},
        {"caller": Caller(1)},
        {"path": "/v1/messages"},
    ],
)
def test_everything_else_does(field):
    assert key(**field) != key()


def test_key_order_inside_a_field_changes_the_key():
    assert key(tools=[{"z": 1, "a": 2}]) != key(tools=[{"a": 2, "z": 1}])


def test_sampling_counts_where_it_shapes_the_layout():
    assert key(echo=True, logprobs=1) != key(echo=True)
    cut = {"truncate_prompt_tokens": -1}
    assert key(max_tokens=5, **cut) != key(max_tokens=6, **cut)


@pytest.mark.parametrize(
    "body",
    [
        b'{"model": "m", "temperature": NaN}',
        b'{"model": "m", "max_tokens": 1e999}',
        b'{"model": "m", "seed": 123456789012345678901234567890}',
        b'{"model": "m", "messages": "\\ud800"}',
        b'{"\\ud800": 1, "model": "m"}',
        b'\xef\xbb\xbf{"model": "m"}',
        '{"model": "m"}'.encode("utf-16"),
        b'{"model": "first", "model": "m"}',
        b'{"model": "m", "x": ' + b"[" * 899 + b"]" * 899 + b"}",
    ],
)
def test_whatever_python_parses_is_read(body):
    assert read_request(CHAT, body, ANYONE).model == "m"


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "not_json"),
        (b'{"model": ', 400, "not_json"),
        (b'{"n": NaN1}', 400, "not_json"),
        (b"[]", 400, "not_json"),
        (b"\xff\xfe\xfd", 400, "not_json"),
        (b'{"model": 5}', 400, "bad_field"),
        (b'{"x": ' + b"[" * 100_000, 413, "too_deep"),
    ],
)
def test_bad_input_is_named(body, status, reason):
    with pytest.raises(ApiError) as raised:
        read_request(CHAT, body, ANYONE)
    assert (raised.value.status, raised.value.reason) == (status, reason)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (b'{"kv_transfer_params": {}}', "kv_transfer_params"),
        (b'{"ec_transfer_p\\u0061rams": {}}', "ec_transfer_params"),
        (b'{"vllm_xargs":  {"kv_cache_report_mode": "full"}}', "vllm_xargs.kv_cache_report_mode"),
        (b'{"x": NaN, "vllm_xargs": {"kv_transfer_params": 1}}', "vllm_xargs.kv_transfer_params"),
    ],
)
def test_fields_that_steer_engines_need_permission(body, name):
    with pytest.raises(ApiError) as raised:
        read_request(CHAT, body, ANYONE)
    assert raised.value.param == name
    assert read_request(CHAT, body, Caller(0, may_steer_engines=True)).parallel


def test_a_null_steers_nothing():
    assert not read(kv_transfer_params=None, vllm_xargs=None).parallel


def test_token_ids_are_their_own_layout():
    layout = read("/v1/completions", prompt=[1, 2, 3], cache_salt="s", max_tokens=1).own_layout
    assert (layout.tokens, layout.salt) == (pack_tokens([1, 2, 3]), "s")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "text"},
        {"prompt": []},
        {"prompt": [-1]},
        {"prompt": [[1], [2]]},
        {"prompt": [1], "truncate_prompt_tokens": 1},
        {"prompt": [1], "prompt_logprobs": 1},
    ],
)
def test_other_prompts_need_a_render(fields):
    assert read("/v1/completions", **fields).own_layout is None


def test_a_media_uuid_moves_into_its_tenants_namespace():
    tools = [{"parameters": {"uuid": "kept"}, "uuid": "kept"}]

    def edited(tenant):
        request = read(caller=Caller(1, tenant), tools=tools, messages=user(image("u", uuid="x")))
        return json.loads(request.edited_body)

    def uuid(tenant):
        return edited(tenant)["messages"][0]["content"][0]["uuid"]

    assert uuid("a") == uuid("a") != uuid("b") != "x"
    assert list(edited("a")) == ["model", "tools", "messages"]
    assert edited("a")["tools"] == tools


def test_an_escaped_uuid_key_is_found_too():
    body = json.dumps({"messages": user(image("u", uuid="x"))}).replace("uuid", "\\u0075uid")
    assert read_request(CHAT, body.encode(), Caller(1, "a")).edited_body


def test_a_body_without_a_media_uuid_is_left_alone():
    assert read(caller=Caller(1, "a"), messages=user({"text": '"uuid"'})).edited_body is None


@pytest.mark.parametrize(
    ("path", "fields", "remote"),
    [
        (CHAT, {"messages": user(image("https://a/b.png"))}, True),
        (CHAT, {"messages": user(image("data:image/png;base64,AAAA"))}, False),
        (CHAT, {"messages": user({"video_url": "HTTP://a/b.mp4"})}, True),
        (CHAT, {"messages": user({"input_audio": {"data": "AAAA", "format": "wav"}})}, False),
        (CHAT, {"x": float("nan"), "messages": user(image("http://a/\ud800"))}, True),
        (
            "/v1/messages",
            {"messages": user({"content": [{"type": "image", "source": {"url": "http://a"}}]})},
            True,
        ),
        (
            "/v1/responses",
            {"input": [{"output": [{"type": "input_image", "image_url": "http://a"}]}]},
            True,
        ),
    ],
)
def test_media_is_found_in_every_spelling(path, fields, remote):
    outline = read(path, **fields).outline()
    assert (len(outline.media_at), bool(outline.media_urls)) == (1, remote)


def test_a_url_in_text_is_no_media():
    outline = read(messages=user({"type": "text", "text": "https://a/b.png"})).outline()
    assert (outline.media_at, bool(outline.media_urls)) == ([], False)


def test_the_next_turn_has_all_the_marks_of_the_last():
    first = [{"role": "user", "content": "word " * 300}]
    second = [*first, {"role": "assistant", "content": "yes"}, *HELLO]
    before, after = (read(messages=turn).outline().digests for turn in (first, second))
    assert len(before) > 10
    assert after[: len(before)] == before


def test_marks_ignore_what_claude_code_changes_between_turns():
    def marks(stamp, **cache_control):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {stamp}"}, {"text": "s"}]
        messages = user({"type": "text", "text": "hi", **cache_control})
        return read("/v1/messages", system=system, messages=messages).outline().digests

    assert marks(1, cache_control={"type": "ephemeral"}) == marks(2)


@pytest.mark.parametrize(
    ("message", "items", "remote"),
    [
        ({"content": [{"type": "text", "text": "a", "image_url": None}]}, 0, False),
        ({"content": [{"type": "image_url", "image_url": None, "uuid": "a"}]}, 1, False),
        ({"content": [{"image_url": {"url": f"https://a/{'b' * 20_000}"}}]}, 1, True),
        ({"source": "app", "content": [{"image_url": {"url": "https://a/b"}}]}, 1, True),
    ],
)
def test_a_part_is_media_by_what_it_holds(message, items, remote):
    outline = read(messages=[{"role": "user", **message}]).outline()
    assert (len(outline.media_at), bool(outline.media_urls)) == (items, remote)
