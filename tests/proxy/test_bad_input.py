"""Bad input gets an error that names the cause. Whatever vLLM would accept gets through."""

import json

import pytest

from tests.support import raw
from tests.support.prompts import API_PATHS, CHAT, MESSAGES, MODEL, body_for, chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually

BAD_BODIES = [
    (b"", 400, "not valid JSON"),
    (b'{"model": "mock", ', 400, "not valid JSON"),
    (b"\x1f\x8b\x08\xff", 400, "not valid JSON"),
    (b"[]", 400, "must be a JSON object"),
    (b"null", 400, "must be a JSON object"),
    (b'{"model": 7}', 400, "`model` must be a string"),
    (b'{"model": "mokc"}', 404, "`mokc` does not exist. Served here: mock"),
    (b'{"a": %s}' % (b"[" * 100_000 + b"]" * 100_000), 413, "nested too deeply"),
]
_START = '{"model": "mock", "messages": [{"role": "user", "content": "hi"}]'
ODD_BODIES = {
    "NaN": (_START + ', "temperature": NaN}').encode(),
    "Infinity": (_START + ', "logit_bias": {"1": -Infinity}}').encode(),
    "huge float": (_START + ', "top_p": 1e999}').encode(),
    "huge integer": (_START + f', "seed": {10**40}, "max_tokens": {10**40}}}').encode(),
    "half a surrogate pair": (_START.replace("hi", "\\ud83d") + "}").encode(),
    "encoded surrogate": (_START.replace("hi", "\ud83d") + "}").encode(errors="surrogatepass"),
    "surrogate in a key": (_START + ', "\\ud83d": 1}').encode(),
    "byte order mark": (_START + "}").encode("utf-8-sig"),
    "UTF-16": (_START + "}").encode("utf-16"),
    "UTF-32": (_START + "}").encode("utf-32-be"),
    "repeated key": ('{"model": "other", ' + _START[1:] + "}").encode(),
    "escaped key": (_START.replace('"model"', '"mod\\u0065l"') + "}").encode(),
    "nesting": (_START + ', "metadata": ' + "[" * 500 + "]" * 500 + "}").encode(),
    "odd types": b'{"model": "mock", "messages": [null, 1, []], "n": "2", "stream": 0}',
}


@pytest.mark.parametrize("path", [*API_PATHS, "/v1/embeddings", "/v1/messages/count_tokens"])
async def test_errors_name_the_cause_in_the_shape_of_the_api(start_backend, start_router, path):
    backend = await start_backend()
    router = await start_router(backend)
    for body, status, cause in BAD_BODIES:
        reply = await router.post(body, path)
        assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
        assert cause in reply.error
        if path.startswith(MESSAGES):
            assert reply.json["type"] == "error"
            assert set(reply.json["error"]) == {"type", "message"}
        else:
            assert set(reply.json["error"]) == {"message", "type", "param", "code"}
            assert reply.json["error"]["code"] == status
    received = [seen.body for x in ("generate", "render", "other") for seen in backend.seen(x)]
    assert received == [b'{"model": "mokc"}']  # only an engine knows whether it can load that
    assert await router.metric("errors_total") == len(BAD_BODIES)
    await router.drained()


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_json_that_only_pythons_parser_takes_gets_through_unchanged(
    start_backend, start_router, mode
):
    backend = await start_backend()
    router = await start_router(backend, await start_backend(model="other"), mode=mode)
    backend.always["render"] = lambda seen: render_or_refuse(backend, seen)
    for name, body in ODD_BODIES.items():
        assert (name, (await router.post(body)).status) == (name, 200)
        assert backend.seen()[-1].body == body


async def render_or_refuse(backend, seen):
    try:
        json.loads(seen.body)
    except ValueError:
        return await answer(400)(seen)
    return await backend.as_usual(seen)


async def test_a_body_with_nan_is_still_credited(start_backend, start_router):
    backend = await start_backend()
    backend.store(chat(words(100)))
    router = await start_router(backend, mode="always")
    assert (await router.post(chat(words(100), temperature=float("nan")))).predicted == 96


@pytest.mark.parametrize(
    "sent",
    [
        b"not HTTP at all\r\n\r\n",
        raw.head(CHAT, "POST", "Content-Length: many"),
        raw.head(CHAT, "POST", "Transfer-Encoding: chunked", length=2) + b"{}",
        raw.head(CHAT, "POST", "Transfer-Encoding: chunked") + b"zz\r\n",
        raw.head(CHAT, "POST", "X-Long: " + "a" * 40_000, length=0),
    ],
    ids=["garbage", "length", "two framings", "chunk size", "long header"],
)
async def test_broken_http_gets_a_json_400(start_backend, start_router, sent):
    router = await start_router(await start_backend())
    reply = await raw.exchange(router, sent)
    assert reply.status == 400
    assert "HTTP" in reply.error
    assert await router.metric("errors_total") == 1
    await router.drained()


async def test_a_chunk_that_breaks_during_the_upload_is_named(start_backend, start_router):
    router = await start_router(await start_backend(), limits={"stall_s": 0.5})
    start = raw.head(CHAT, "POST", "Transfer-Encoding: chunked") + b"1\r\n{\r\n"
    async with raw.connection(router, start) as (reader, writer):
        await eventually(lambda: router.inside.metrics.memory.used_bytes, 1)
        writer.write(b"zz\r\n")
        reply = await raw.read_reply(reader)
        assert reply.status in (400, 408)  # aiohttp's compiled parser only stops the body
        assert "broken" in reply.error
    await router.drained()


@pytest.mark.parametrize("line", ["X-Name: caf\xe9", "Authorization: Bearer \xff", "X-Empty: "])
async def test_odd_header_values_fail_no_request(start_backend, start_router, line):
    router = await start_router(await start_backend(), mode="always")
    assert (await raw.exchange(router, raw.request(chat(), CHAT, line))).status == 200
    assert (await raw.exchange(router, raw.head("/v1/models", "GET", line))).status == 200


async def test_odd_targets_get_an_answer(start_backend, start_router):
    router = await start_router(await start_backend())
    not_http = dict.fromkeys((f"{CHAT}?a=\xff", "/\xff"), 400)
    expected = {f"{CHAT}?a=%zz%00": 200, f"{CHAT}#part": 200, "/%ff%": 404, **not_http}
    replies = {one: await raw.exchange(router, raw.request(chat(), one)) for one in expected}
    assert {target: reply.status for target, reply in replies.items()} == expected
    assert (await raw.exchange(router, raw.request(chat(), "*"))).status in (400, 404)


@pytest.mark.parametrize("path", API_PATHS)
async def test_fields_that_steer_engines_are_refused_by_name(start_backend, start_router, path):
    backend = await start_backend()
    router = await start_router(backend)
    for name, fields in {
        "kv_transfer_params": {"kv_transfer_params": {"do_remote_prefill": True}},
        "ec_transfer_params": {"ec_transfer_params": {}},
        "vllm_xargs.kv_cache_report_mode": {"vllm_xargs": {"kv_cache_report_mode": "full"}},
        "vllm_xargs.kv_transfer_params": {"vllm_xargs": {"kv_transfer_params": "x"}},
    }.items():
        text = json.dumps(body_for(path, **fields))
        padded = text[:-1] + " " * (1 << 20) + "}"
        spellings = (text.replace("_params", "_p\\u0061rams"), text[:-1] + ',"a":NaN}', padded)
        for body in (text.encode(), text.encode("utf-16"), *map(str.encode, spellings)):
            reply = await router.post(body, path)
            assert reply.status == 400
            assert f"`{name}`" in reply.error
    assert (backend.count(), backend.count("render")) == (0, 0)
    harmless = body_for(path, kv_transfer_params=None, vllm_xargs={"other": 1})
    assert (await router.post(harmless, path)).status == 200


async def test_the_operator_can_allow_fields_that_steer_engines(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, allow_engine_fields=True)
    body = chat(kv_transfer_params={"do_remote_decode": True})
    assert (await router.post(body)).status == 200
    assert backend.seen()[0].json == body


async def test_a_clients_rank_header_and_hop_by_hop_headers_are_dropped(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend)
    lines = ("x-DATA-parallel-rank: 3", "Connection: X-Hop", "X-Hop: 1", "TE: trailers", "X-Own: 1")
    assert (await raw.exchange(router, raw.request(chat(), CHAT, *lines))).status == 200
    names = {name.lower() for name in backend.seen()[0].headers}
    assert names == {"host", "content-type", "content-length", "x-own"}


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_without_a_backend_requests_get_503_and_only_readiness_fails(
    start_backend, start_router, path
):
    backend = await start_backend()
    await backend.stop()
    router = await start_router(backend)
    reply = await router.post({"model": MODEL}, path)
    assert (reply.status, reply.error) == (503, "No backend is available.")
    statuses = [(await router.get(route)).status for route in ("/health", "/ready", "/v1/models")]
    assert statuses == [200, 503, 503]
