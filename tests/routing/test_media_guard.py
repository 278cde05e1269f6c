"""With frontend decoding no engine is given a client's URL, on any route."""

import base64
import json

import pytest

from tests.support.prompts import CHAT, MESSAGES, RESPONSES, chat
from tests.support.replies import answer

FILE = bytes(range(256)) * 1001


def linked(modality, url):
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def block(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def as_input(part, key="content"):
    return {"input": [{key: [part]}]}


SPELLINGS = {
    "chat-audio": (CHAT, lambda url: chat([linked("audio", url)])),
    "chat-video": (CHAT, lambda url: chat([linked("video", url)])),
    "untyped": (CHAT, lambda url: chat([{"video_url": url}])),
    "by-uuid": (CHAT, lambda url: chat([{"type": "text", "uuid": "u", "audio_url": url}])),
    "messages": (MESSAGES, lambda url: chat([block(url)])),
    "tool-result": (MESSAGES, lambda url: chat([{"type": "tool_result", "content": [block(url)]}])),
    "count": (f"{MESSAGES}/count_tokens", lambda url: chat([block(url)])),
    "responses": (RESPONSES, lambda url: as_input({"type": "input_image", "image_url": url})),
    "output": (RESPONSES, lambda url: as_input(linked("image", url), "output")),
    "file": (RESPONSES, lambda url: as_input({"type": "input_file", "file_url": url})),
    "tokenize": ("/tokenize", lambda url: chat([linked("image", url)])),
    "embeddings": (
        "/v1/embeddings",
        lambda url: {"input": [chat([linked("image", url)])["messages"]]},
    ),
    "rerank": ("/rerank", lambda url: {"query": {"content": [linked("video", url)]}}),
    "batch": (
        f"{CHAT}/batch",
        lambda url: {"messages": [chat([linked("image", url)])["messages"]]},
    ),
    "classify": ("/classify", lambda url: chat([linked("image", url)])),
    "pooling": ("/pooling", lambda url: chat([linked("image", url)])),
    "cohere-chat": ("/cohere/v2/chat", lambda url: chat([linked("image", url)])),
    "cohere-inputs": ("/v2/embed", lambda url: {"inputs": [{"content": [linked("image", url)]}]}),
    "cohere-images": ("/v2/embed", lambda url: {"images": ["data:image/png;base64,AAAA", url]}),
    **{
        f"decision-{name}": ("/v1/systemone", lambda url, name=name: {name: [url], "state": "a"})
        for name in ("images", "audio", "videos")
    },
}


@pytest.fixture
async def backend(start_backend):
    return await start_backend()


@pytest.fixture
async def host(start_backend):
    host = await start_backend(events=False)
    host.always["other"] = answer(200, FILE)
    return host


@pytest.fixture
def start(start_router, backend):
    return lambda **settings: start_router(
        backend, frontend_decoding=True, mode="always", **settings
    )


def received(backend):
    return [seen for kind in ("generate", "render", "other") for seen in backend.seen(kind)]


async def test_a_loopback_url_is_refused_in_every_spelling(start, backend, host):
    router = await start()
    for name, (path, make) in SPELLINGS.items():
        plain = json.dumps(make(f"{host.url}/a"))
        escaped = plain.replace("image", "\\u0069mage").replace("_url", "\\u005Furl")
        for text in (plain.encode(), escaped.encode(), plain.encode("utf-16")):
            reply = await router.post(text, path)
            assert (reply.status, "--allow-media-host" in reply.error) == (400, True), name
    assert not received(backend) + received(host)
    await router.drained()


@pytest.mark.parametrize("name", SPELLINGS)
async def test_an_allowed_url_is_fetched_once_and_passed_on_as_data(start, backend, host, name):
    path, make = SPELLINGS[name]
    router = await start(allow_media_hosts=["127.0.0.1"])
    assert (await router.post(make(f"{host.url}/a"), path)).status == 200
    assert host.count("other") == 1
    assert received(backend)
    for seen in received(backend):
        assert host.url.encode() not in seen.body
        assert seen.json.keys() >= make("").keys()
        assert b';base64,%s"' % base64.b64encode(FILE) in seen.body
    await router.drained()


async def test_a_plugins_input_is_refused_since_it_may_hold_a_url(start, backend, host):
    reply = await (await start()).post({"data": {"data": f"{host.url}/a"}}, "/pooling")
    assert (reply.status, reply.json["error"]["param"], received(backend)) == (400, "data", [])


async def test_a_redirect_passes_the_guard_too(start, backend, host, start_backend):
    hidden = await start_backend(events=False, host="127.0.0.2")
    host.always["other"] = answer(302, b"", {"Location": f"{hidden.url}/a"})
    router = await start(allow_media_hosts=["127.0.0.1"])
    assert (await router.post(chat([linked("video", f"{host.url}/a")]))).status == 400
    assert not received(hidden) + received(backend)


async def test_a_url_cannot_hide_behind_other_media(start, backend, host):
    router, url, data = await start(), f"{host.url}/a", "data:image/png;base64,AAAA"
    for part in (
        {**block(url), "uuid": "u", "image_url": data},
        {"type": "tool_result", "uuid": "u", "image_url": None, "content": [block(url)]},
        block(" " * 20_000 + url),
    ):
        assert (await router.post(chat([part]), MESSAGES)).status == 400
    assert not received(backend)


async def test_fetched_files_count_toward_the_body_limit(start, backend, host):
    router = await start(allow_media_hosts=["127.0.0.1"], limits={"body_bytes": 2 * len(FILE)})
    part = linked("audio", f"{host.url}/a")
    assert [(await router.post(chat([part] * n))).status for n in (1, 2)] == [200, 413]
    await router.drained()


async def test_guard_sees_a_url_beside_a_null_key(start_backend, start_router):
    backend, host = await start_backend(), await start_backend(events=False)
    router = await start_router(backend, frontend_decoding=True)
    part = {"type": "image", "source": {"type": "url", "url": f"{host.url}/a"}}
    assert (await router.post(chat([part], max_tokens=3), MESSAGES)).status == 400
    part |= {"uuid": "x", "image_url": None}
    assert (await router.post(chat([part], max_tokens=3), MESSAGES)).status == 400
    assert not any(host.url.encode() in one.body for one in backend.seen())
