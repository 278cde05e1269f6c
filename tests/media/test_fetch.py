"""Fetching and HTTP caching, through the store, against a listener on loopback."""

import asyncio
import ssl
import time
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from router.media import errors, fetch
from router.media import store as store_module
from router.media.fetch import read_url
from router.media.store import MediaError
from tests.media.samples import inline, png, ppm

FRESH = {"Cache-Control": "max-age=600"}
LAST_YEAR = "Mon, 01 Jan 2024 00:00:00 GMT"


async def pixels_at(store, url, salt=b""):
    image = await store.acquire(url, salt)
    store.release(image)
    return image.pixels


async def problem_of(store, url):
    with pytest.raises(MediaError) as caught:
        await store.acquire(url, b"")
    assert caught.value.status == 400
    assert "127.0.0.1" not in caught.value.problem
    return caught.value.problem


async def test_a_fresh_reply_is_used_until_it_expires(store, origin, monkeypatch):
    url = origin.serve(png(1), FRESH)
    assert await pixels_at(store, url) == ppm(1)
    origin.serve(png(2), FRESH)
    assert await pixels_at(store, url + "#part") == ppm(1)
    assert (origin.connections, store.counts["fresh"]) == (1, 1)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 601)
    monkeypatch.setattr(store_module, "time", later)
    assert await pixels_at(store, url) == ppm(2)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Last-Modified": LAST_YEAR},
        {"Cache-Control": "no-cache, max-age=600"},
        [("Cache-Control", "max-age=600"), ("Cache-Control", "no-store")],
        FRESH | {"Age": "600"},
    ],
)
async def test_new_bytes_under_one_url_get_a_new_uuid(store, origin, headers):
    first = await store.acquire(origin.serve(png(1), headers), b"")
    second = await store.acquire(origin.serve(png(2), headers), b"")
    assert (first.pixels, second.pixels) == (ppm(1), ppm(2))
    assert first.uuid != second.uuid


async def test_a_file_that_is_fetched_again_is_not_decoded_again(store, origin):
    url = origin.serve(png())
    assert await pixels_at(store, url) is await pixels_at(store, url)
    assert (store.counts["fetched"], store.counts["decoded"]) == (2, 1)


@pytest.mark.parametrize(
    ("name", "condition", "value"),
    [("ETag", "If-None-Match", '"a"'), ("Last-Modified", "If-Modified-Since", LAST_YEAR)],
)
async def test_a_304_confirms_and_can_renew(store, origin, name, condition, value):
    url = origin.serve(png(), {name: value})
    await pixels_at(store, url)
    for headers in ({}, FRESH, {}):
        origin.serve(headers=headers, status=304)
        assert await pixels_at(store, url) == ppm()
    assert [request.headers.get(condition) for request in origin.requests] == [None, value, value]
    assert [store.counts[count] for count in ("fetched", "revalidated", "fresh")] == [1, 2, 1]


async def test_a_304_about_another_version_confirms_nothing(store, origin):
    async def careless(request):
        status = 304 if "If-None-Match" in request.headers else 200
        return web.Response(body=png(2), status=status, headers={"ETag": '"b"'})

    await pixels_at(store, origin.serve(png(1), {"ETag": '"a"'}))
    assert await pixels_at(store, origin.serve(careless)) == ppm(2)


async def test_a_failing_host_never_yields_stale_pixels(store, origin):
    await pixels_at(store, origin.serve(png(), {"ETag": '"a"'}))
    assert "status 503" in await problem_of(store, origin.serve(status=503))


async def test_an_evicted_image_is_fetched_whole(make_store, origin):
    store = make_store(max_bytes=2 * len(ppm()) - 1)
    url = origin.serve(png(1), FRESH | {"ETag": '"a"'})
    await pixels_at(store, url)
    await pixels_at(store, origin.serve(png(2), path="/other"))
    assert await pixels_at(store, url) == ppm(1)
    assert "If-None-Match" not in origin.requests[2].headers


async def test_an_image_that_is_evicted_before_its_304_is_fetched_whole(make_store, origin):
    store = make_store(max_bytes=2 * len(ppm()) - 1)

    async def evict_and_confirm(request):
        if "If-None-Match" not in request.headers:
            return web.Response(body=png(1), headers={"ETag": '"a"'})
        store.release(await store.acquire(inline(png(2)), b""))
        return web.Response(status=304)

    url = origin.serve(evict_and_confirm)
    assert [await pixels_at(store, url) for _ in range(2)] == [ppm(1), ppm(1)]
    assert [store.counts[count] for count in ("fetched", "revalidated")] == [2, 0]


async def test_a_download_follows_redirects_and_keeps_nothing(store, origin):
    origin.serve(b"a video", FRESH)
    url = origin.serve(status=302, headers={"Location": "/image"}, path="/go")
    async with store.download(url) as file:
        assert b"".join(file) == b"a video"
    assert (store.size_bytes, store.counts["fetched"]) == (0, 1)


async def test_the_url_table_is_bounded(make_store, origin, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_URLS", 2)
    store = make_store()
    for path in ("/a", "/b", "/a", "/c", "/a", "/b"):
        await pixels_at(store, origin.serve(png(), FRESH, path=path))
    assert [request.path for request in origin.requests] == ["/a", "/b", "/c", "/b"]


async def test_a_bad_file_is_not_cached(store, origin):
    assert await problem_of(store, origin.serve(b"", FRESH)) == "is empty"
    assert "damaged" in await problem_of(store, origin.serve(png()[:100], FRESH))
    assert await pixels_at(store, origin.serve(png(), FRESH)) == ppm()


async def test_salts_share_no_reply(store, origin):
    await pixels_at(store, origin.serve(png(1), FRESH | {"ETag": '"a"'}), b"one")
    assert await pixels_at(store, origin.serve(png(2)), b"two") == ppm(2)
    assert "If-None-Match" not in origin.requests[1].headers


async def test_each_hop_is_cached_on_its_own_terms(store, origin):
    for seed in (1, 2):
        origin.serve(png(seed), FRESH, path=f"/{seed}")
    for seed, headers in ((1, {}), (2, {}), (1, FRESH)):
        url = origin.serve(status=302, headers={"Location": str(seed), **headers}, path="/go")
        assert await pixels_at(store, url) == ppm(seed)
    assert await pixels_at(store, url) == ppm(1)
    assert [request.path for request in origin.requests] == ["/go", "/1", "/go", "/2", "/go"]


async def test_redirects_are_limited(store, origin):
    url = origin.serve(status=307, headers={"Location": "/image"})
    assert "redirects more than 5" in await problem_of(store, url)
    assert len(origin.requests) == 6


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "127.1"]
)
async def test_loopback_is_refused_with_no_connection(make_store, origin, host):
    store = make_store(allowed_hosts=[])
    assert "--allow-media-host" in await problem_of(store, origin.serve(png(), host=host))
    assert (origin.connections, store.counts["refused"]) == (0, 1)


async def test_an_allowed_name_cannot_redirect_to_a_refused_address(make_store, origin):
    store = make_store(allowed_hosts=["localhost"])
    hop = {"Location": origin.serve(png())}
    url = origin.serve(status=302, headers=hop, path="/go", host="localhost")
    assert "--allow-media-host" in await problem_of(store, url)
    assert (origin.connections, store.counts["refused"]) == (1, 1)


async def test_an_allowed_range_admits_names_that_resolve_into_it(make_store, origin):
    store = make_store(allowed_hosts=["127.0.0.0/8"])
    assert await pixels_at(store, origin.serve(png(), host="localhost")) == ppm()


async def test_a_dead_host_and_a_refused_one_look_alike(make_store, origin):
    url = origin.serve(png())
    await origin.stop()
    assert await problem_of(make_store(), url) == await problem_of(make_store([]), url)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("file:///a.png", "neither http nor https"),
        ("", "neither http nor https"),
        ("http://", "malformed"),
        ("http://[::1/a", "malformed"),
        ("http://host.invalid:99999/", "malformed"),
        ("http://user:secret@host.invalid/", "password"),
        pytest.param("http://host.invalid/" + "a" * 20_000, "longer than", id="long"),
    ],
)
def test_bad_urls(url, problem):
    with pytest.raises(MediaError, match=f"has a URL .*{problem}"):
        read_url(url)


async def test_a_redirect_cannot_leave_http(store, origin):
    url = origin.serve(status=302, headers={"Location": "file:///a.png"})
    assert await problem_of(store, url) == "redirects to a URL that is neither http nor https"


async def test_a_signed_url_goes_as_spelled(store, origin):
    assert await pixels_at(store, origin.serve(png(), path="/a%7Eb?key=x%2Fy%3d")) == ppm()
    assert str(read_url("http://Host.invalid/a b/é")) == "http://host.invalid/a%20b/%C3%A9"


async def test_no_cookie_and_no_proxy(make_store, origin, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{origin.port}")
    monkeypatch.setenv("no_proxy", "")
    store = make_store(["localhost"])
    url = origin.serve(png(), {"Set-Cookie": "a=b"}, host="localhost")
    await pixels_at(store, url)
    await pixels_at(store, url)
    assert "Cookie" not in origin.requests[1].headers
    assert origin.requests[1].raw_path == "/image"  # a proxy is sent the whole URL


async def test_certificates_are_checked(store):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    loop = asyncio.get_running_loop()
    async with await loop.create_server(asyncio.Protocol, "127.0.0.1", 0, ssl=context) as server:
        port = server.sockets[0].getsockname()[1]
        assert "TLS" in await problem_of(store, f"https://127.0.0.1:{port}/")


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1001\r\n\r\n", "larger than the limit"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 1001, "larger than the limit"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n" + png(), "cut short"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nx", "compressed"),
        (b"HTTP/1.1 304 Not Modified\r\n\r\n", "status 304"),
        (b"HTTP/1.1 302 Found\r\n\r\n", "status 302"),
        (b"hello\r\n\r\n", "malformed"),
    ],
    ids=["stated size", "size", "short", "gzip", "unasked 304", "no location", "not http"],
)
async def test_bad_replies(store, origin, monkeypatch, reply, problem):
    async def write_raw(request):
        request.transport.write(reply)
        request.transport.close()
        return web.Response()

    monkeypatch.setattr(errors, "MAX_FILE_BYTES", 1000)
    assert problem in await problem_of(store, origin.serve(write_raw))


async def test_a_silent_host_is_given_up(store, origin, monkeypatch):
    for module in (store_module, fetch):
        monkeypatch.setattr(module, "FETCH_TIMEOUT_S", 0.05)
    origin.may_answer.clear()
    assert "within 0.05 seconds" in await problem_of(store, origin.serve(png()))
