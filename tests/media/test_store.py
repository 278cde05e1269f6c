import asyncio
import base64
import itertools
import threading

import pytest

from router.media import codec, concurrency, errors
from router.media import store as store_module
from router.media.store import COUNTS, MediaError
from tests.media.samples import inline, png, ppm

SIZE = len(ppm())


def start(store, source, salt=b""):
    return asyncio.create_task(store.acquire(source, salt))


async def status_of(call):
    with pytest.raises(MediaError) as caught:
        await call
    return caught.value.status


async def test_an_image_is_served_by_token_and_in_base64(store):
    image = await store.acquire(inline(png()), b"")
    assert store.by_token(image.token) is image
    assert store.by_token(image.uuid) is None
    assert base64.b64decode(b"".join(await image.base64_pieces())) == image.pixels == ppm()
    assert store.size_bytes == SIZE
    assert tuple(store.counts) == COUNTS


async def test_base64_is_shared_only_while_an_image_is_pinned(store):
    image = await store.acquire(inline(png()), b"")
    first, second = await asyncio.gather(image.base64_pieces(), image.base64_pieces())
    assert first is second
    store.release(image)
    assert await image.base64_pieces() == first
    assert image.base64 is None


async def test_an_image_that_is_taken_by_token_stays_until_it_is_released(make_store):
    store = make_store(max_bytes=SIZE + 100)
    image = await store.acquire(inline(png()), b"")
    store.release(image)
    assert store.take("unknown") is None
    assert store.take(image.token) is image
    assert await status_of(store.acquire(inline(png()), b"another salt")) == 429
    store.release(image)
    await store.acquire(inline(png()), b"another salt")
    assert store.take(image.token) is None


async def test_one_file_is_decoded_once_however_it_comes(store, origin):
    [text] = inline(png())
    sources = [[text], [text[:5], b"", text[5:]], origin.serve(png())] * 4
    images = await asyncio.gather(*(start(store, source) for source in sources))
    images.append(await store.acquire([text], b""))
    assert len(set(images)) == 1
    assert (len(origin.requests), store.counts["decoded"], images[0].pins) == (1, 1, 13)


async def test_equal_pixels_are_held_once(store):
    assert await store.acquire(inline(png()), b"") is await store.acquire(inline(ppm()), b"")
    assert store.size_bytes == SIZE


async def test_salts_share_nothing(store, origin):
    url = origin.serve(png())
    one, two = await asyncio.gather(start(store, url, b"one"), start(store, url, b"two"))
    three, four = [await store.acquire(inline(png()), salt) for salt in (b"three", b"four")]
    assert len({image.uuid for image in (one, two, three, four)}) == 4
    assert (len(origin.requests), store.counts["decoded"]) == (2, 4)


async def test_replicas_agree_on_the_uuid_but_not_the_token(make_store):
    one, two = [await make_store().acquire(inline(png()), b"salt") for _ in range(2)]
    assert one.uuid == two.uuid
    assert one.token != two.token


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ([], "is empty"),
        ([b""], "is empty"),
        ([b"!!!!"], "base64"),
        (inline(b"hello"), "known format"),
        (inline(png()[:100]), "truncated"),
        (inline(b"x" * 1001), "larger than the limit of 1,000 bytes"),
        (inline(b"x" * 2000), "larger than the limit of 1,000 bytes"),
        (inline(png(size=(14, 14))), "more pixels"),  # than the whole store could hold
    ],
)
async def test_bad_images_are_refused_and_not_kept(make_store, monkeypatch, source, problem):
    monkeypatch.setattr(errors, "MAX_FILE_BYTES", 1000)
    store = make_store(max_bytes=500)
    with pytest.raises(MediaError, match=problem) as caught:
        await store.acquire(source, b"")
    assert (caught.value.status, store.size_bytes, store.counts["failed"]) == (400, 0, 1)


@pytest.fixture(params=["bytes", "count"])
async def store_of_two(request, make_store, monkeypatch):
    if request.param == "bytes":
        return make_store(max_bytes=2 * SIZE)
    monkeypatch.setattr(store_module, "MAX_IMAGES", 2)
    return make_store()


async def test_the_longest_unused_image_goes(store_of_two):
    images = {}
    for seed in (1, 2, 1, 3):
        images[seed] = await store_of_two.acquire(inline(png(seed)), b"")
        store_of_two.release(images[seed])
    assert [seed for seed, image in images.items() if store_of_two.by_token(image.token)] == [1, 3]
    assert store_of_two.size_bytes == 2 * SIZE


async def test_pinned_images_stay(store_of_two):
    one, _, two = [await store_of_two.acquire(inline(png(seed)), b"") for seed in (1, 1, 2)]
    store_of_two.release(one)
    assert await status_of(store_of_two.acquire(inline(png(3)), b"")) == 429
    store_of_two.release(two)
    await store_of_two.acquire(inline(png(3)), b"")
    assert store_of_two.by_token(one.token) is one


async def test_images_that_race_for_the_last_room_never_share_it(make_store):
    store = make_store(max_bytes=2 * SIZE - 1)
    calls = [start(store, inline(png(seed))) for seed in range(8)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    [image] = [one for one in results if not isinstance(one, MediaError)]
    assert (store.by_token(image.token), image.pins, store.size_bytes) == (image, 1, SIZE)


async def test_a_fetch_outlives_the_caller_that_began_it(store, origin):
    origin.may_answer.clear()
    first, second = [start(store, origin.serve(png())) for _ in range(2)]
    await origin.asked.wait()
    first.cancel()
    await asyncio.wait([first])
    origin.may_answer.set()
    assert (await second).pins == 1
    assert len(origin.requests) == 1


async def test_a_fetch_ends_with_its_last_caller(store, origin):
    origin.may_answer.clear()
    only = start(store, origin.serve(png()))
    await origin.asked.wait()
    only.cancel()
    await origin.hung_up.wait()
    origin.may_answer.set()
    assert (await store.acquire(origin.serve(png()), b"")).pins == 1


@pytest.mark.parametrize("path", ["inline", "fetch", "revalidate"])
async def test_cancelling_at_any_step_leaves_no_pin(make_store, origin, monkeypatch, path):
    """Each try is cancelled one turn of the loop later, until one finishes first."""

    async def run_on_the_loop(_, job, *arguments):  # makes the number of turns small and steady
        await asyncio.sleep(0)
        return job(*arguments)

    monkeypatch.setattr(store_module.Workers, "run", run_on_the_loop)
    for turns in itertools.count():
        store = make_store(max_bytes=2 * SIZE - 1)
        source = inline(png()) if path == "inline" else origin.serve(png(), {"ETag": '"a"'})
        if path == "revalidate":
            store.release(await store.acquire(source, b""))
            origin.serve(status=304)
        call = start(store, source)
        for _ in range(turns):
            await asyncio.sleep(0)
        if not call.cancel():
            break
        await asyncio.wait([call])
        assert (await store.acquire(inline(png(2)), b"")).pixels == ppm(2)  # needs all the room
    assert turns > 5
    assert call.result().pins == 1


async def test_a_stale_reply_is_not_shared_with_a_caller_that_came_after_it(
    store, origin, monkeypatch
):
    loop, decoding, may_finish = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    decode = codec.decode

    def slow_decode(*arguments):
        loop.call_soon_threadsafe(decoding.set)
        may_finish.wait()
        return decode(*arguments)

    monkeypatch.setattr(codec, "decode", slow_decode)
    first = start(store, origin.serve(png(1)))
    await decoding.wait()
    second = start(store, origin.serve(png(2)))
    await asyncio.sleep(0)
    may_finish.set()
    assert [(await call).pixels for call in (first, second)] == [ppm(1), ppm(2)]


@pytest.mark.parametrize("limit", ["MAX_DOWNLOADS", "MAX_CALLERS"])
async def test_loads_in_flight_are_bounded(make_store, origin, monkeypatch, limit):
    monkeypatch.setattr(store_module, limit, 1)
    monkeypatch.setattr(concurrency, "QUEUE_TIMEOUT_S", 0.01)
    store = make_store()
    origin.may_answer.clear()
    first = start(store, origin.serve(png()))
    await origin.asked.wait()
    other = origin.serve(png(2), path="/other")
    assert await status_of(store.acquire(other, b"")) == 429
    assert origin.connections == 1
    origin.may_answer.set()
    await first
    assert (await store.acquire(other, b"")).pixels == ppm(2)


async def test_closing_ends_the_loads(store, origin):
    origin.may_answer.clear()
    call = start(store, origin.serve(png()))
    await origin.asked.wait()
    await store.close()
    assert await status_of(call) == 429
