import base64
import io
import json

import pytest

from router.media import frontend
from tests.support.images import forms_of, image_file, image_part, parts_of, remember_images
from tests.support.prompts import MESSAGES, RESPONSES, chat, media_part, text_part, words
from tests.support.replies import answer

RED, BLUE = image_file(200), image_file(10)
PIXELS = b"P6\n8 6\n255\n" + bytes([200, 2, 3]) * 48
TENANTS = {name: {"api_key": name} for name in "ab"}


def asking(*parts, **fields):
    return chat([*parts, text_part(words(40))], **fields)


def key_of(tenant):
    return {"x-api-key": tenant}


@pytest.fixture
async def backend(start_backend):
    backend = await start_backend()
    backend.images = remember_images(backend)
    return backend


@pytest.fixture
def start(start_router, backend):
    async def start(**settings):
        return await start_router(backend, frontend_decoding=True, mode="always", **settings)

    return start


@pytest.fixture
async def host(start_backend):
    """Serves RED at any other path."""
    host = await start_backend(events=False)
    host.always["other"] = answer(200, RED, {"Cache-Control": "max-age=600"})
    return host


async def test_an_image_is_fetched_once_and_then_sent_by_name(start, backend, host):
    router = await start(allow_media_hosts=["127.0.0.1"])
    body = asking(image_part(f"{host.url}/red.png"), z=1, a=2)
    replies = [await router.post(body) for _ in range(2)]
    assert [(reply.status, reply.predicted) for reply in replies] == [(200, 0), (200, 64)]
    assert host.count("other") == 1
    for kind in ("render", "generate"):
        assert list(map(forms_of, backend.seen(kind))) == [["inline"], ["uuid"]]
    first = backend.seen()[0]
    assert list(first.json) == list(body)
    assert base64.b64decode(parts_of(first)[0]["image_url"]["url"].partition(",")[2]) == PIXELS
    await router.drained()


async def test_engines_pull_pixels_from_the_media_url(start, backend):
    router = await start(media_url="http://router:1", tenants=TENANTS)
    await router.post(asking(image_part(RED)), headers=key_of("a"))
    [part] = parts_of(backend.seen()[0])
    path = part["image_url"]["url"].removeprefix("http://router:1")
    assert (await router.get(path)).body == PIXELS
    assert (await router.get(f"/media/{part['uuid']}")).status == 404


async def test_every_spelling_of_an_image_has_one_name_and_one_render(
    start_router, backend, host, start_backend
):
    other = await start_backend()
    router = await start_router(
        backend, other, frontend_decoding=True, allow_media_hosts=["127.0.0.1"]
    )
    inline = image_part(RED)["image_url"]["url"]
    spellings = [
        image_part(RED),
        image_part(image_file(200, "BMP")),
        image_part(f"{host.url}/red"),
        {"image_url": inline},
        {"type": "input_image", "image_url": inline},
    ]
    replies = [await router.post(asking(part)) for part in spellings]
    assert [reply.predicted for reply in replies] == [0, 64, 64, 64, 64]
    assert backend.count("render") + other.count("render") == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_an_image_that_the_engine_has_lost_is_sent_again_unseen(start, backend, stream):
    router = await start()
    body = asking(image_part(RED), image_part(BLUE), stream=stream)
    await router.post(body)
    for cache in backend.images.values():
        cache.pop()
    reply = await router.post(body)
    assert (reply.status, reply.basis) == (200, "exact")
    for kind in ("render", "generate"):
        assert list(map(forms_of, backend.seen(kind)[1:])) == [["uuid"] * 2, ["inline"] * 2]


async def test_other_processor_settings_need_the_pixels_again(start, backend):
    router = await start()
    for pixels in (1, 2):
        await router.post(asking(image_part(RED), mm_processor_kwargs={"max_pixels": pixels}))
    assert list(map(forms_of, backend.seen())) == [["inline"], ["inline"]]


async def test_a_name_includes_the_tenant_and_the_salt(start, backend):
    router = await start(tenants=TENANTS)
    for tenant, salt in (("a", None), ("a", None), ("b", None), ("a", "s")):
        await router.post(asking(image_part(RED), cache_salt=salt), headers=key_of(tenant))
    names = [parts_of(seen)[0]["uuid"] for seen in backend.seen()]
    assert names[0] == names[1]
    assert len(set(names)) == 3


async def test_a_clients_uuid_reaches_only_that_clients_image(start, backend):
    router = await start(tenants=TENANTS)
    await router.post(asking(image_part(RED, uuid="mine")), headers=key_of("a"))
    routers_name = parts_of(backend.seen()[0])[0]["uuid"]

    async def status(tenant, uuid):
        alone = {"type": "image_url", "image_url": None, "uuid": uuid}
        return (await router.post(asking(alone), headers=key_of(tenant))).status

    assert await status("a", "mine") == 200
    assert await status("b", "mine") == 400
    assert await status("b", routers_name) == 400


async def test_a_reused_uuid_never_serves_the_old_content(start, backend):
    router = await start()
    for file in (RED, BLUE):
        await router.post(asking(image_part(file, uuid="same")))
    assert len({parts_of(seen)[0]["uuid"] for seen in backend.seen()}) == 2


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (image_part(b""), "is empty"),
        (image_part(""), "is empty"),
        ({"type": "image_url", "image_url": None}, "is empty"),
        ({"type": "image_url", "image_url": {"url": 5}}, "is empty"),
        (image_part(b"not an image"), "is not"),
        (image_part(RED[:50]), ""),
        (image_part("data:image/png,raw"), "is not a base64 data URL"),
        (image_part("data:image/png;base64,%%%"), "base64"),
        (image_part("file:///red.png"), "http"),
        (image_part(RED, video_url={"url": "data:,"}), "holds more than one kind of media"),
        (image_part(RED, uuid="blue"), "has the uuid of another image"),
    ],
)
async def test_a_bad_image_is_named_and_never_dispatched(start, backend, part, problem):
    router = await start()
    reply = await router.post(asking(image_part(BLUE, uuid="blue"), part))
    assert reply.status == 400
    assert reply.error.startswith("The image at messages[0].content[1] ")
    assert problem in reply.error
    assert backend.count() + backend.count("render") == 0
    await router.drained()


@pytest.mark.parametrize("render_works", [True, False])
@pytest.mark.parametrize(
    "spelling", ["typed", "untyped", "mistyped", "with a source", "escaped", "with options"]
)
async def test_a_refused_url_is_passed_on_to_no_one(start, backend, host, render_works, spelling):
    if not render_works:
        backend.always["render"] = answer(500)
    router = await start()
    url = f"{host.url}/private"
    part = {
        "untyped": {"image_url": url},
        "mistyped": {**image_part(url, uuid="u"), "type": "text"},
        "with a source": {**image_part(url, uuid="u"), "type": "image", "source": {}},
    }
    options = {"image": {"image_mode": "L"}} if spelling == "with options" else None
    body = json.dumps(asking(part.get(spelling, image_part(url)), media_io_kwargs=options))
    if spelling == "escaped":
        body = body.replace("image", "\\u0069mage")
    assert (await router.post(body.encode())).status == 400
    assert host.count("other") + backend.count() + backend.count("render") == 0


@pytest.mark.parametrize("stray", [{"video_url": None}, {"image_url": None, "uuid": "u"}])
async def test_a_media_key_on_a_message_does_not_hide_its_images(start, backend, host, stray):
    body = asking(image_part(f"{host.url}/private"))
    body["messages"][0] |= stray
    assert (await (await start()).post(body)).status == 400
    assert host.count("other") + backend.count() + backend.count("render") == 0


async def test_what_is_no_content_part_is_left_alone(start, backend):
    others = {
        "metadata": {"uuid": "kept"},
        "documents": [{"title": "a", "image_url": "kept"}],
        "chat_template_kwargs": {"image_url": "kept"},
    }
    assert (await (await start()).post(asking(image_part(RED), **others))).status == 200
    assert others.items() <= backend.seen()[0].json.items()


async def test_a_parts_fields_for_the_template_are_kept(start, backend):
    router = await start()
    for language in ("cs", "de"):
        await router.post(asking(image_part(RED, source_lang_code=language)))
    for seen in (backend.seen("render"), backend.seen()):
        assert list(map(forms_of, seen)) == [["inline"], ["uuid"]]
        assert [parts_of(one)[0]["source_lang_code"] for one in seen] == ["cs", "de"]


@pytest.mark.parametrize("repeat", [image_part(RED), {"image_url": None, "uuid": "red"}])
async def test_a_requests_pixels_are_limited_with_repeats_counted(start, monkeypatch, repeat):
    monkeypatch.setattr(frontend, "MAX_REQUEST_PIXEL_BYTES", 3 * len(PIXELS))
    router, first = await start(), image_part(RED, uuid="red")
    assert (await router.post(asking(first, repeat, repeat))).status == 200
    refused = await router.post(asking(first, repeat, repeat, repeat))
    assert (refused.status, "takes the request past" in refused.error) == (400, True)
    await router.drained()
    assert [one.pins for one in router.inside.proxy.decoder.store._images.by_token.values()] == [0]


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (422, {"message": "Failed to fetch media from URL: HTTP 404 error"}),
        (400, {"message": "The URL must be from one of the allowed domains: ['a']"}),
        (500, {"message": "Cannot connect to host", "type": "InternalServerError"}),
    ],
)
async def test_an_engine_that_cannot_pull_gets_pixels_inline(start, backend, caplog, status, error):
    router = await start(media_url="http://router:1")
    backend.script("generate", answer(status, {"error": error}))
    assert [(await router.post(asking(image_part(one)))).status for one in (RED, BLUE)] == [200] * 2
    assert list(map(forms_of, backend.seen())) == [["url"], ["inline"], ["inline"]]
    assert caplog.text.count("Check --media-url") == 1


async def test_a_failure_after_the_pull_is_not_blamed_on_the_media_url(start, backend):
    router = await start(media_url="http://router:1")

    async def pull_and_fail(seen):
        await router.get(parts_of(seen)[0]["image_url"]["url"].removeprefix("http://router:1"))
        return await answer(422, {"error": {"message": "Failed to fetch media"}})(seen)

    backend.script("generate", pull_and_fail)
    reply = await router.post(asking(image_part(RED)))
    assert (reply.status, backend.count()) == (422, 1)


async def test_what_has_no_image_for_it_stays_on_the_plain_path(start_router, start_backend):
    backend = await start_backend()
    router = await start_router(backend, frontend_decoding=True)
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    requests = [
        (chat("an image of a video"), "/v1/chat/completions"),
        (chat([{"type": "image", "source": source}]), MESSAGES),
        ({"input": [{"content": [{"type": "input_image", "image_url": "data:,"}]}]}, RESPONSES),
    ]
    for body, path in requests:
        await router.post(body, path)
        assert backend.seen()[-1].body == json.dumps(body).encode()
    others = [media_part("AAAA", "video"), media_part("BBBB", "audio")]
    await router.post(asking(others[0], image_part(RED), others[1]))
    assert parts_of(backend.seen()[-1])[::2] == others


async def test_a_large_body_goes_through_the_worker_and_comes_out_small(start, backend):
    router = await start()
    padded = RED + bytes(2 << 20)
    body = json.dumps(asking(image_part(padded), image_part(BLUE))).encode()
    assert (await router.post(io.BytesIO(body))).status == 200
    assert (await router.post(asking(image_part(RED), image_part(BLUE)))).predicted == 96
    assert len(backend.seen()[0].body) < 2000
    await router.drained()
