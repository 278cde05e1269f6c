"""The status page in headless Chromium. A test fails on any script error or outside request."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner
from playwright.async_api import async_playwright, expect

from router.cli.analyze import analyze
from tests.deploy.tools import program
from tests.routing.test_recorder import time_to_analyze  # noqa: F401
from tests.support.prompts import API_PATHS, MODEL, chat, words
from tests.support.replies import answer
from tests.support.tiers import TieredBackend, drain, proven
from tests.support.waiting import abandon, eventually, in_background

P = chat(words(400), max_tokens=1)
MARKUP = "<img src=x onerror=alert(1)></script><i>"
expect.set_options(timeout=15_000)


@pytest.fixture
async def open_page(stack):
    """`await open_page(url)` gives the page once it has drawn the router's state."""
    problems = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))

        async def open_at(url, table="#backends", **options):
            page = await browser.new_page(**options)
            page.on("pageerror", problems.append)
            page.on("request", lambda one: one.url.startswith(url) or problems.append(one.url))
            page.on("console", lambda one: "Failed to load" in one.text or problems.append(one))
            await page.goto(url)
            await expect(page.locator(f"{table} th").first).to_be_visible()
            return page

        yield open_at
        await browser.close()
    assert not problems


def row(page, table, text):
    return page.locator(f"{table} tbody tr", has_text=text)


def cells(page, table, text):
    return row(page, table, text).first.locator("td")


async def explain(page, body):
    await page.get_by_label("Request body").fill(
        body if isinstance(body, str) else json.dumps(body)
    )
    await page.get_by_role("button", name="Explain").click()
    return page.locator("#answer")


async def test_figures_follow_the_traffic(start_engine, start_router, open_page):
    router = await start_router(await start_engine(), await start_engine(), mode="always")
    first = await router.post(P)
    page = await open_page(router.admin_url)
    await expect(page.locator("#health")).to_have_text("2 of 2 backends up")
    await expect(page.locator("#period")).to_have_text("since the router started")
    await expect(page.locator("#hit-rate .figure")).to_have_text("0.0%")

    await router.post(P, headers={"X-Request-Id": "again"})

    # Only the second request is recent, so this is twice the rate since the start.
    tokens = first.json["usage"]["prompt_tokens"]
    hit = (tokens - 1) // 16 * 16
    await expect(page.locator("#hit-rate .figure")).to_have_text(f"{hit / tokens:.1%}")
    await expect(page.locator("#period")).to_contain_text("in the last")
    await expect(page.locator("#accuracy")).to_contain_text("100.0%1 of 1")
    await expect(page.locator("#chart .actual")).to_have_attribute("d", re.compile(r"^M.*L"))
    decision = [first.backend, "holds the longest prefix", "exact · rendered"]
    decision += [str(tokens), str(hit), f"✓ {hit}", "ok"]
    await expect(cells(page, "#decisions", "again")).to_contain_text(decision)
    await expect(cells(page, "#backends", first.backend)).to_have_text(
        [
            *(first.backend, "up", "render · events · replies", "live"),
            *("0", "0", "0", "0%", str(hit), "1", f"{hit / tokens:.0%}"),
        ]
    )


async def test_it_opens_with_the_three_changes_that_save_the_most(
    start_engine, start_router, open_page
):
    tenants = {name: {"api_key": f"key-{name}"} for name in ("stamps", "reads", "salts")}
    router = await start_router(await start_engine(num_gpu_blocks=256), tenants=tenants)
    page = await open_page(router.admin_url)
    await expect(page.locator("#advice")).to_have_text("No request yet.")
    traffic = {
        "stamps": [chat(f"{words(160, 'top')} at {n:04} {words(1000)}") for n in range(9)],
        "reads": [chat(words(600, f"d{number}x")) for number in [*range(8)] * 2],
        "salts": [chat(words(400), cache_salt=salt) for salt in "abc"],
    }
    for name, bodies in traffic.items():
        for body in bodies:
            await router.post(body | {"max_tokens": 1}, headers={"x-api-key": f"key-{name}"})

    cards = page.locator("main section").first.locator("li")
    await expect(cards.locator("code")).to_have_text(
        ["first_message", "--kv-cache-dtype fp8", "cache_salt"]
    )
    await expect(cards.last).to_contain_text("800 tokens")
    await expect(cards.first).to_contain_text("tenant stamps")
    evicted = await router.metric("recomputed_tokens_total", cause="evicted")
    await expect(row(page, "#causes", "Evicted")).to_contain_text(f"{evicted:,.0f}")
    await expect(page.locator("#evicted")).to_contain_text("Evicted how long ago")
    await expect(page.locator("#breaking")).to_be_hidden()
    await expect(page.locator("#tenants tbody tr")).to_have_count(3)
    await expect(page.locator(".marks li")).to_contain_text(
        ["today", "twice the replicas", "an fp8 cache", "a CPU tier of 1.1 GB"]
    )
    today, doubled = [await dot.bounding_box() for dot in await page.locator(".canvas .dot").all()]
    assert doubled["x"] > today["x"] and doubled["y"] < today["y"]

    await page.get_by_label("API key").fill("key-stamps")
    await expect(cards.locator("code")).to_have_text(["messages[0] (user)"])
    await expect(cells(page, "#changes", "stamps")).to_contain_text(["messages[0] (user)", "160"])
    await page.get_by_label("API key").fill("key-salts")
    await expect(cards.locator("code")).to_have_text(["cache_salt"])
    await expect(page.locator("main")).not_to_contain_text("stamps")


async def test_the_report_of_a_file_stands_alone_and_keeps_markup_as_text(tmp_path, open_page):
    file, out = tmp_path / "<i>.jsonl", tmp_path / "report.html"
    bodies = [chat(f"at {number:04} {words(400)}", model=MARKUP) for number in range(5)]
    file.write_text("\n".join(map(json.dumps, bodies)))
    result = await asyncio.to_thread(CliRunner().invoke, analyze, [str(file), "--html", str(out)])
    assert result.exit_code == 0

    page = await open_page(out.as_uri(), "#causes", viewport={"width": 360, "height": 700})

    await expect(page.locator("#summary")).to_contain_text("<i>.jsonl · 5 requests")
    await expect(page.locator("#advice li")).to_contain_text([f"{MARKUP}"])
    await expect(page.locator("#curves .rate")).to_have_attribute("d", re.compile(r"^M0 .*L100 "))
    await expect(page.locator("img, i")).to_have_count(0)
    assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_load_and_trouble_show(start_backend, start_router, open_page):
    busy, renderer = await start_backend(ranks=(0, 1)), await start_backend()
    down = [await start_backend() for _ in range(2)]
    for backend in down:
        await backend.stop()
    busy.reports_cached_tokens = False
    router = await start_router(busy, *down, renderers=[renderer], mode="always")
    for _ in range(2):
        await router.post(P)
    busy.hold("generate")
    requests = in_background([router.post(P)])
    await eventually(busy.open)
    busy.waiting = 7

    page = await open_page(router.admin_url)

    await expect(page.locator("#health")).to_have_text("2 of 4 backends up")
    await expect(page.locator("#warnings li")).to_contain_text(
        ["--enable-prompt-tokens-details", "Each of 2 servers gets no traffic"]
    )
    await expect(page.locator("#hit-rate")).to_contain_text(
        "48.0%of 1,600 prompt tokens, by the engines' counters"
    )
    await expect(page.locator("#traffic")).to_contain_text("1 in flight")
    await expect(cells(page, "#backends", f"{busy.url} rank 1").nth(5)).to_have_text("7")
    await expect(row(page, "#backends", down[0].url)).to_contain_text("down")
    await expect(row(page, "#renderers", renderer.url)).to_contain_text("up")
    await abandon(requests)


async def test_a_drain_and_the_sources_of_pulls_show(stack, start_router, open_page):
    network = {}
    leaving, staying = backends = [TieredBackend(network) for _ in range(2)]
    for backend in backends:
        await backend.start()
        stack.push_async_callback(backend.stop)
    router = await start_router(*backends)
    await proven(router, staying)
    await drain(router, leaving)

    page = await open_page(router.admin_url)

    await expect(page.locator("#health")).to_have_text("1 of 2 backends up, 1 draining")
    await expect(cells(page, "#backends", leaving.url).nth(1)).to_have_text("draining")
    await expect(page.locator("#backends th").nth(2)).to_have_text("Sources")
    await expect(cells(page, "#backends", staying.url).nth(2)).to_have_text("1")


async def test_an_unknown_figure_is_not_shown_as_zero(start_backend, start_router, open_page):
    plain = await start_backend(events=False)
    plain.reports_cached_tokens = False
    plain.always["render"] = plain.always["metrics"] = answer(404)
    router = await start_router(plain)
    await router.post(P, headers={"X-Request-Id": "blind"})

    page = await open_page(router.admin_url)

    await expect(page.locator("#hit-rate")).to_contain_text("unknownno prompt was rendered")
    await expect(page.locator("#accuracy")).to_contain_text("unknownnone was checked")
    await expect(page.locator("#legend")).not_to_contain_text("%")
    await expect(cells(page, "#backends", plain.url)).to_have_text(
        [
            *(plain.url, "up", "… · history · …", "off"),
            *("0", "unknown", "0", "unknown", "unknown", "1", "unknown"),
        ]
    )
    await expect(cells(page, "#decisions", "blind")).to_contain_text(["400", "unknown", "unknown"])


async def test_a_pasted_request_is_explained(start_backend, start_router, open_page):
    a, b = await start_backend(api_key="key"), await start_backend(api_key="key")
    b.store(P)
    page = await open_page((await start_router(a, b)).admin_url)

    await expect(await explain(page, P)).to_contain_text("401: Unauthorized")
    await page.get_by_label("API key").fill("kéy")
    await expect(await explain(page, P)).to_contain_text("only ASCII")
    await page.get_by_label("API key").fill("key")
    await expect(await explain(page, P)).to_contain_text(
        f"It would go to {b.url}, which holds 384 of its 400 tokens."
    )
    await expect(page.locator("#answer .chosen")).to_contain_text(b.url)
    await expect(row(page, "#answer", a.url)).to_contain_text("prefill")
    await expect(await explain(page, "{")).to_contain_text(re.compile("400: .*JSON"))
    for backend in (a, b):
        backend.always["render"] = answer(500)
    await expect(await explain(page, P)).to_contain_text("it could not be rendered (error)")
    assert a.count() + b.count() == 0


async def test_the_sample_suits_each_route(start_engine, start_router, open_page):
    router = await start_router(await start_engine(), policy="round-robin")
    page = await open_page(router.admin_url)
    await expect(page.get_by_label("Request body")).to_have_value(re.compile(MODEL))
    for path in API_PATHS:
        await page.get_by_label("Route").select_option(path)
        async with page.expect_response(f"**/explain{path}") as reply:
            await page.get_by_role("button", name="Explain").click()
        assert (await reply.value).status == 200
    await expect(page.locator("#answer th")).to_have_text(["Backend", "Cached tokens", "In flight"])


async def test_markup_stays_text(start_backend, start_router, open_page):
    router = await start_router(await start_backend(model=MARKUP, version=MARKUP))
    page = await open_page(router.admin_url)
    await expect(page.locator("#models")).to_have_text(f"{MARKUP} · version {MARKUP}")
    await expect(await explain(page, chat(model=f"no {MARKUP}"))).to_contain_text(f"no {MARKUP}")
    await expect(page.locator("img, i")).to_have_count(0)


async def test_it_pauses_and_keeps_a_selection(start_backend, start_router, open_page):
    router = await start_router(await start_backend())
    page = await open_page(router.admin_url)
    await page.get_by_role("button", name="Pause").click()
    await router.post(P, headers={"X-Request-Id": "meanwhile"})
    await expect(page.locator("#health")).to_have_text("Paused")
    await expect(page.locator("#decisions")).to_contain_text("No request has finished yet.")
    await page.get_by_role("button", name="Resume").click()
    await page.get_by_text("meanwhile").dblclick()
    await expect(page.locator("#health")).to_have_text("Paused while text is selected")
    assert (await page.evaluate("getSelection().toString()")).strip() == "meanwhile"


async def test_behind_a_proxy_it_outlives_its_router(stack, start_backend, start_router, open_page):
    backend = await start_backend()
    routers = [await start_router(backend, mode="always") for _ in range(2)]
    for _ in range(4):
        await routers[0].post(P)
    await routers[1].post(chat(words(400, "other")))
    serving = routers[0]

    async def forward(request):
        if not serving:
            raise web.HTTPBadGateway
        reply = await serving.admin(f"/{request.match_info['rest']}")
        return web.Response(body=reply.body, headers=reply.headers)

    app = web.Application()
    app.router.add_get("/prefix/{rest:.*}", forward)
    proxy = await stack.enter_async_context(TestServer(app))
    page = await open_page(str(proxy.make_url("/prefix/")))
    await expect(page.locator("#hit-rate")).to_contain_text("72.0%of 1,600 prompt tokens")
    serving = None
    await expect(page.locator("#health")).to_contain_text("No answer from the router since")
    serving = routers[1]
    await expect(page.locator("#hit-rate")).to_contain_text("0.0%of 400 prompt tokens")


async def test_it_fits_a_phone(start_backend, start_router, open_page):
    router = await start_router(await start_backend(model="m" * 200))
    await router.post(chat(model="m" * 200), headers={"X-Request-Id": "x" * 128})
    page = await open_page(router.admin_url, viewport={"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_a_key_shows_its_tenants_decisions(start_backend, start_router, open_page):
    tenants = {name: {"api_key": f"key-{name}"} for name in ("ours", "theirs")}
    router = await start_router(await start_backend(), tenants=tenants)
    for name in tenants:
        await router.post(P, headers={"x-api-key": f"key-{name}", "X-Request-Id": name})
    page = await open_page(router.admin_url)
    decisions = page.locator("#decisions")
    await expect(decisions).to_contain_text("Enter a tenant's API key")
    await page.get_by_label("API key").fill("ключ")
    await expect(decisions).to_contain_text("is no tenant's")

    await page.get_by_label("API key").fill("key-ours")

    await expect(decisions).to_contain_text("ours")
    await expect(decisions).not_to_contain_text("theirs")
    await expect(await explain(page, P)).to_contain_text("It would go to")


async def test_another_sites_page_cannot_make_it_render(stack, start_backend, start_router):
    async def blank(request):
        return web.Response(text="<p>", content_type="text/html")

    backend = await start_backend()
    router = await start_router(backend)
    site = web.Application()
    site.router.add_get("/", blank)
    other = await stack.enter_async_context(TestServer(site))
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => 0)"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page = await browser.new_page()
        for url, renders in ((str(other.make_url("/")), 0), (router.admin_url, 1)):
            await page.goto(url)
            await page.evaluate(post, [f"{router.admin_url}/explain{API_PATHS[0]}", json.dumps(P)])
            assert backend.count("render") == renders
        await browser.close()
