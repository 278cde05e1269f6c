"""Media settings and oversized renders harm neither a prediction nor another request."""

import asyncio

import pytest

from tests.support.prompts import chat, media_part, render, text_part, words
from tests.support.replies import answer, stream
from tests.support.waiting import eventually, in_background

TOKEN = b"data: {}\n\n"


@pytest.mark.parametrize(
    ("modality", "field", "settings"),
    [
        ("image", "mm_processor_kwargs", [{"max_pixels": 1}, {"max_pixels": 2}]),
        ("image", "mm_processor_kwargs", [{"images_kwargs": {"max_pixels": n}} for n in (1, 2)]),
        ("video", "media_io_kwargs", [{"video": {"num_frames": n}} for n in (4, 8)]),
    ],
    ids=["flat", "nested", "frames"],
)
async def test_the_memo_answers_as_a_fresh_render_does_under_each_media_setting(
    start_backend, start_router, modality, field, settings
):
    a, b = await start_backend(), await start_backend()
    a.render = b.render = lambda body: render(body, 64 * (1 + settings.index(body[field])))
    router = await start_router(a, b)
    content = [media_part("AAAA", modality), text_part(words(100))]
    bodies = [chat(content, **{field: one}) for one in settings]
    for body in bodies:
        await router.post(body)
    await eventually(lambda: a.count("render") + b.count("render"), 2)
    await router.drained()

    repeats = [await router.post(body) for body in bodies]

    assert [reply.predicted for reply in repeats] == [160, 224]
    assert await router.metric("layouts_total", source="memo") == 2
    for kind in ("render", "generate"):
        received = {str(seen.json[field]) for one in (a, b) for seen in one.seen(kind)}
        assert received == set(map(str, settings))


async def test_renders_with_tensors_are_cut_off_and_disturb_no_other_request(
    start_backend, start_router
):
    backend, renderer = await start_backend(), await start_backend()
    router = await start_router(backend, renderers=[renderer], mode="always")
    halfway, finish = asyncio.Event(), asyncio.Event()
    tensors = [bytes(1 << 20)] * 10

    async def with_tensors(seen):
        if b"image_url" not in seen.body:
            return await renderer.as_usual(seen)
        return await stream(*tensors, halfway, *tensors * 100)(seen)

    renderer.always["render"] = with_tensors
    backend.script("generate", stream(TOKEN, finish, TOKEN))
    async with router.open(chat(stream=True)) as open_stream:
        images = in_background(router.post(chat([media_part(f"A{n}")])) for n in range(2))
        await eventually(lambda: renderer.open("render"), 2)
        assert (await router.post(chat(words(100)))).basis == "exact"
        finish.set()
        assert await open_stream.read() == TOKEN * 2

    halfway.set()

    assert [(await reply).status for reply in images] == [200, 200]
    assert await router.metric("render_fallbacks_total", reason="too_large") == 2
    await eventually(lambda: sum(seen.outcome == "aborted" for seen in renderer.seen("render")), 2)


async def test_a_url_whose_picture_changes_is_not_blamed_on_the_index(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    camera = {"type": "image_url", "image_url": {"url": f"{a.url}/camera.png"}}
    body = chat([camera, text_part(words(100))])

    def showing(picture):
        return lambda _: render(chat([media_part(f"P{picture}"), text_part(words(100))]))

    async def repeat_until_known():
        return (await router.post(body)).predicted

    for picture in range(20):
        a.render = b.render = showing(picture)
        await router.post(body)
        await eventually(repeat_until_known)
        await router.applied(a)
        await router.applied(b)

    mismatches = {
        cause: await router.metric("prediction_mismatches_total", cause=cause)
        for cause in ("layout", "phantom")
    }
    assert mismatches == {"layout": 19, "phantom": 0}
    warnings = {text for one in (a, b) for text in await router.state(one, "warnings")}
    assert ["render.media_url_ttl_s" in text for text in warnings] == [True]
    assert await router.metric("index_blocks") == sum(len(one.held[0]) for one in (a, b))


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_a_url_that_works_once_is_the_engines_to_fetch(start_backend, start_router, mode):
    backends, used = [await start_backend(), await start_backend()], set()

    def fetching(backend):
        async def handler(seen):
            url = seen.json["messages"][0]["content"][0]["image_url"]["url"]
            if url in used:
                return await answer(422)(seen)
            used.add(url)
            return await backend.as_usual(seen)

        return handler

    for backend in backends:
        backend.always["generate"] = backend.always["render"] = fetching(backend)
    router = await start_router(*backends, mode=mode)
    for number in range(20):
        image = {"type": "image_url", "image_url": {"url": f"{backends[0].url}/{number}.png"}}
        assert (await router.post(chat([image, text_part(words(4000))]))).status == 200
    assert [await router.state(one, "warnings") for one in backends] == [[], []]


async def test_a_burst_about_one_new_url_lands_together(start_backend, start_router):
    backends = [await start_backend() for _ in range(3)]
    router = await start_router(*backends)
    gates = [backend.hold("generate") for backend in backends]
    image = {"type": "image_url", "image_url": {"url": f"{backends[0].url}/new.png"}}
    replies = in_background(router.post(chat([image, text_part(f"q{n}")])) for n in range(4))
    await eventually(lambda: sum(backend.open() for backend in backends), 4)
    assert not any(backend.count("render") for backend in backends)
    for gate in gates:
        gate.set()
    assert len({(await reply).backend for reply in replies}) == 1
