"""The dashboards' queries, on a real Prometheus that scrapes routers and their engines."""

import functools
import json
import math
import re
import time
from itertools import combinations
from pathlib import Path

import pytest

from router.fleet.monitor import Intervals
from tests.deploy.prometheus import running_prometheus
from tests.routing.test_recorder import time_to_analyze  # noqa: F401
from tests.support.images import image_file, image_part
from tests.support.prompts import chat, text_part, words
from tests.support.replies import answer
from tests.support.waiting import abandon, eventually, in_background

FILES = Path(__file__).parents[2] / "charts/warmroute/files"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in FILES.glob("dashboards/*.json")}
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for dashboard in DASHBOARDS.values()
    for panel in dashboard["panels"]
    for target in panel.get("targets", ())
}
pytestmark = pytest.mark.timeout(120)


def filled(query, **chosen):
    """As Grafana sends it. A variable that is not chosen is at All."""
    values = dict.fromkeys(("namespace", "job", "engine_job", "backend"), ".*")
    values |= {"__rate_interval": "5m", **chosen}
    return re.sub(r"\$(\w+)", lambda name: values[name[1]], query)


@pytest.fixture
def start_prometheus(stack, tmp_path):
    async def start(**jobs):
        running = running_prometheus(tmp_path, jobs, FILES / "alerts.yaml")
        return await stack.enter_async_context(running)

    return start


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_are_distinct_described_and_do_not_overlap(name):
    panels = DASHBOARDS[name]["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24
        if panel["type"] != "row":
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
            assert panel["datasource"]["uid"] == "${datasource}"
    for a, b in combinations((panel["gridPos"] for panel in panels), 2):
        assert any(
            a[edge] + a[size] <= b[edge] or b[edge] + b[size] <= a[edge]
            for edge, size in ("xw", "yh")
        )


def test_no_query_hides_behind_anothers_name():
    panels = [panel for dashboard in DASHBOARDS.values() for panel in dashboard["panels"]]
    assert len(QUERIES) == sum(len(panel.get("targets", ())) for panel in panels) > 0


async def serve_usual_traffic(routers):
    for number, router in enumerate(routers):
        document, picture = words(3000, f"d{number}"), image_part(image_file(number))
        for body in (
            chat(document),
            chat(document),
            chat(document, "An answer.", words(600, "more")),
            chat([picture, text_part("What is this?")]),
            chat([picture, text_part("And now?")]),
            chat(words(100), stream=True),
            chat(f"At noon: {document}"),
            chat(f"At dusk: {document}"),
        ):
            assert (await router.post(body | {"max_tokens": 4})).status == 200


async def overload(router, prometheus):
    """Long replies fill the engines' caches, so that the next requests wait, and then are held."""
    requests = []
    while not await router.metric("queued_requests"):
        assert len(requests) < 100
        prompts = [words(3000, f"big{len(requests) + number}") for number in range(4)]
        bodies = [chat(prompt, max_tokens=4000, stream=True) for prompt in prompts]
        requests += in_background(map(router.post, bodies))
        await prometheus.scraped()
    await prometheus.scraped()
    await abandon(requests[:-4])
    await eventually(lambda: router.metric("queue_wait_seconds_count"))
    await abandon(requests)


async def break_things(router, mocks):
    """Mocks, since the local engine never fails and never loses an event."""
    for mock in mocks:
        mock.store(chat(words(400, "unannounced")), announce=False)
    await router.post(chat(words(400, "unannounced")))
    for mock in mocks:
        mock.reports_cached_tokens = False  # so that only adoption can teach the lost prefix
        mock.store(chat(words(400, "lost")), announce=False)
        mock.publisher.publish(drop=True)
    await router.post(chat(words(600, "lost")))
    await eventually(lambda: router.metric("adoptions_total"))
    await router.post(b"{")
    for mock in mocks:
        mock.script("generate", answer(503))
        mock.always["render"] = answer(500)
    await router.post(chat())
    await mocks[0].restart()
    await eventually(lambda: router.metric("event_restarts_total"))


async def test_every_query_gives_figures(
    start_engine, start_backend, start_router, start_prometheus, tmp_path
):
    start_router = functools.partial(start_router, intervals=Intervals(probe_s=0.5))
    engines = [await start_engine(speed=1, num_gpu_blocks=1000) for _ in range(2)]
    listing = tmp_path / "backends.yaml"
    listing.write_text(json.dumps([engine.url for engine in engines]))
    replicas = [
        await start_router(discovery={"file": listing}),
        await start_router(discovery={"file": listing}, frontend_decoding=True),
    ]
    mocks = [await start_backend(replay=None) for _ in range(2)]
    encoder = await start_backend()
    encoder.settings = {"role": "encode"}
    troubled = await start_router(*mocks, encoder, mode="always", policy="round-robin")
    prometheus = await start_prometheus(
        routers=[router.admin_url for router in replicas],
        troubled=[troubled.admin_url],
        engines=[engine.url for engine in engines],
    )
    start = time.time()

    await serve_usual_traffic([*replicas, troubled])
    await overload(replicas[0], prometheus)
    await replicas[0].post(chat(words(3000, "d0"), max_tokens=1))  # which was evicted meanwhile
    await break_things(troubled, mocks)
    listing.write_text("[")
    await eventually(lambda: replicas[0].metric("discovery_errors_total"))
    await prometheus.scraped()

    # Every series exists from the start, so a result of zeros would prove little.
    figures = {name: await prometheus.since(start, filled(one)) for name, one in QUERIES.items()}
    assert not [
        name
        for name, values in figures.items()
        if not any(map(math.isfinite, filter(None, values)))
    ]
    for name, query in QUERIES.items():
        assert not await prometheus.since(start, filled(query, namespace="elsewhere")), name
    groups = (await prometheus.get("rules"))["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


async def test_hit_rates_are_those_that_clients_saw(start_engine, start_router, start_prometheus):
    """Round-robin sends a prompt to both engines before it hits: the best is then a hit too."""
    engines = [await start_engine() for _ in range(2)]
    router = await start_router(*engines, mode="always", policy="round-robin")
    prometheus = await start_prometheus(
        routers=[router.admin_url], engines=[engine.url for engine in engines]
    )
    usages = []
    for _ in range(4):
        usages.append((await router.post(chat(words(400), max_tokens=1))).json["usage"])
    await prometheus.scraped()

    hit = usages[-1]["prompt_tokens_details"]["cached_tokens"] / usages[-1]["prompt_tokens"]
    assert hit > 0.9
    expected = {
        "Hit rate of verified requests: best available": 3 / 4 * hit,
        "Hit rate of verified requests: predicted": 2 / 4 * hit,
        "Hit rate of verified requests: actual": 2 / 4 * hit,
        "Hit rate of all requests, beside the engines': engines": 2 / 4 * hit,
        "Where hits are lost: policy": 1 / 4 * hit,
        "Where hits are lost: index": 0,
        "Hit rate with more cache: {{model}} {{multiple}}x": [2 / 4 * hit] * 6,
        "Verified: Verified": 1,
        "Exact predictions right: Exact predictions right": 1,
        "Backends up: Backends up": 2,
    }
    for name, value in expected.items():
        query = filled(QUERIES[name], job="routers", engine_job="engines")
        values = value if isinstance(value, list) else [value]
        assert await prometheus.now(query) == pytest.approx(values, abs=0.001), name

    choices = {"job": ["routers"], "engine_job": ["engines"], "namespace": []}
    choices["backend"] = sorted(engine.url for engine in engines)
    for dashboard in DASHBOARDS.values():
        variables = [one for one in dashboard["templating"]["list"] if one["type"] == "query"]
        assert {one["name"]: await offered(prometheus, one) for one in variables} == choices


async def offered(prometheus, variable):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
    return await prometheus.get(f"label/{label}/values", **{"match[]": series})
