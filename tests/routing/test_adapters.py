"""LoRA adapters: engines' slots for them, and those that an engine loads on first use."""

import random

import pytest

from router.cache.index import CacheIndex
from router.engines.identity import Identity, ModelCard
from router.engines.vllm import parse_metrics
from router.fleet.adapters import CROWDED_REQUESTS, KEEP_S, with_a_slot
from router.fleet.backend import Backend
from router.routing.core import MAX_UNLISTED_TRIES
from router.settings import BackendSettings
from tests.support.prompts import chat, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background

NAMES = "abcd"


def ranks_of(count, slots, names):
    cards = {name: ModelCard(name, parent="base") for name in names}
    backends = [
        Backend(BackendSettings(url="http://a"), CacheIndex(), lambda: None) for _ in range(count)
    ]
    for backend in backends:
        backend.set_identity(Identity(cards=cards))
        backend.ranks[0].slots.limit = slots
    return [backend.ranks[0] for backend in backends]


@pytest.mark.parametrize(("engines", "slots", "adapters"), [(4, 1, 4), (2, 2, 4), (3, 2, 5)])
@pytest.mark.parametrize("seed", range(5))
def test_no_request_waits_whatever_the_policy_picks(engines, slots, adapters, seed):
    names, rng = "abcde"[:adapters], random.Random(seed)
    ranks, running = ranks_of(engines, slots, names), []
    for step in range(2000):  # twelve clients, for five times KEEP_S
        now = step * KEEP_S / 400
        if len(running) == 12:
            rank, name = running.pop(rng.randrange(12))
            rank.slots.leave(name, True, now)
        name = names[0] if step < 6 else rng.choice(names)
        rank = rng.choice(with_a_slot(name, ranks, now))
        rank.slots.enter(name, now)
        running.append((rank, name))
        assert len(rank.slots.active) <= slots


def test_an_adapter_spreads_once_the_others_prove_idle_or_its_engine_is_crowded():
    ranks = ranks_of(4, 1, NAMES)
    ranks[0].slots.enter("a", 0)
    assert with_a_slot("a", ranks, 1) == ranks[:1]
    assert with_a_slot("a", ranks, KEEP_S) == ranks
    ranks[0].sequences = CROWDED_REQUESTS
    assert with_a_slot("a", ranks, 1) == ranks


def test_an_adapter_that_has_spread_gives_a_slot_up():
    ranks = ranks_of(3, 1, "abc")
    for rank, name in zip(ranks, "aab", strict=True):
        rank.slots.enter(name, 0)
    assert with_a_slot("c", ranks, 1) == ranks[:2]
    ranks[1].slots.enter("c", 1)
    assert [with_a_slot(name, ranks, 2) for name in "ac"] == [ranks[:1], ranks[1:2]]


def test_the_latest_series_of_the_metric_counts():
    line = 'vllm:lora_requests_info{{max_lora="2",running_lora_adapters="{}"}} {}\n'
    fresh = 'vllm:num_requests_running{engine="0"} 0\n'
    used = fresh + 'vllm:prompt_tokens_total{engine="0"} 5\n'
    metrics = parse_metrics((used + line.format("a,b", 9.5) + line.format("c", 3)).encode())
    assert (metrics.max_adapters, metrics.adapters) == (2, {"a", "b"})
    assert [parse_metrics(page.encode()).max_adapters for page in (fresh, used)] == [1, None]


@pytest.mark.parametrize("max_loras", [1, None], ids=["told", "before any request"])
async def test_twelve_clients_of_four_adapters_get_an_engine_for_each(
    start_backend, start_router, max_loras
):
    backends = [await start_backend(max_loras=max_loras) for _ in NAMES]
    for backend in backends:
        backend.adapters, backend.always["generate"] = list(NAMES), hang
    router, clients = await start_router(*backends), []
    for number, name in enumerate(sorted(NAMES * 3), 1):
        clients += in_background([router.post(chat(words(40, number), model=name))])
        await eventually(lambda: sum(backend.open() for backend in backends), number)
    running = sorted("".join(seen.json["model"] for seen in one.seen()) for one in backends)
    assert running == ["aaa", "bbb", "ccc", "ddd"]
    await abandon(clients)
    await router.drained()
    assert not any(rank.slots.active for rank in router.inside.proxy.fleet.ranks)


async def test_a_slot_that_another_router_fills_is_respected(start_backend, start_router):
    backends = [await start_backend(max_loras=1) for _ in range(2)]
    for backend in backends:
        backend.adapters = ["a", "b"]
    taken, body = backends[0], chat(words(400), model="b")
    taken.store(body)
    taken.always["generate"] = hang
    router = await start_router(*backends, mode="always")
    direct = in_background(
        [router.http.post(f"{taken.url}/v1/chat/completions", json=chat(model="a"))]
    )
    await eventually(lambda: router.inside.proxy.fleet.ranks[0].slots.active, {"a"})
    told = await router.explain(body)
    cheapest = min(told["backends"], key=lambda offer: offer["cost"])
    assert (cheapest["url"], told["chosen"]) == (taken.url, backends[1].url)
    await abandon(direct)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings"])
async def test_an_unlisted_adapter_is_found_on_the_one_engine_that_loads_it(
    start_backend, start_router, path
):
    backends = [await start_backend(model=name) for name in ("other", "mock", "mock", "mock")]
    backends[-1].resolvable = ["lazy"]
    router = await start_router(*backends)
    for _ in range(6):
        reply = await router.post(chat(model="lazy"), path)
        assert (reply.status, reply.backend) == (200, backends[-1].url)
    assert all(one.count() + one.count("other") <= 1 for one in backends[:-1])


async def test_an_unlisted_adapter_is_not_tied_to_its_first_engine(start_backend, start_router):
    backends = [await start_backend(max_loras=2) for _ in range(2)]
    for backend in backends:
        backend.resolvable = ["lazy"]
    router = await start_router(*backends, mode="always")
    bodies = [chat(words(100, seed), model="lazy") for seed in "abcd"]
    assert len({(await router.post(body)).backend for body in bodies}) == 2
    again = [await router.post(body) for body in bodies]
    assert [(reply.predicted, reply.basis) for reply in again] == [(96, "exact")] * 4


async def test_an_adapter_whose_only_engine_is_down_is_tried_elsewhere(start_backend, start_router):
    gone, other = await start_backend(), await start_backend()
    gone.adapters, other.resolvable = ["lazy", "static"], ["lazy"]
    router = await start_router(gone, other)
    await gone.stop()
    await eventually(lambda: router.state(gone, "healthy"), False)
    assert (await router.post(chat(model="lazy"))).status == 200
    assert (await router.post(chat(model="static"))).status == 503


async def test_a_misspelt_name_costs_a_few_tries_and_harms_no_engine(start_backend, start_router):
    backends = [await start_backend(events=False) for _ in range(MAX_UNLISTED_TRIES + 3)]
    rare = await start_backend(model="rare", events=False)
    router = await start_router(*backends, rare)
    reply = await router.post(chat(model="mokc"))
    assert (reply.status, reply.error) == (
        404,
        "The model `mokc` does not exist. Served here: mock, rare.",
    )
    assert (sum(one.count() for one in backends), rare.count()) == (MAX_UNLISTED_TRIES - 1, 1)
    assert not any(one.count("render") for one in backends)
    assert await router.metric("replies_total", outcome="backend_error") == 0
    await router.drained()


async def test_an_adapter_is_found_among_engines_that_check_keys(start_backend, start_router):
    backends = [await start_backend(api_key="key") for _ in range(3)]
    backends[1].adapters = ["a"]
    router, key = await start_router(*backends), {"Authorization": "Bearer key"}

    replies = [await router.post(chat(words(40, n), model="a"), headers=key) for n in range(8)]

    assert {(reply.status, reply.backend) for reply in replies} == {(200, backends[1].url)}
    assert (await router.post(chat(model="misspelt"), headers=key)).status == 404
