"""A request names a source when that pays, and a pull never costs it its answer."""

import dataclasses
import json
import logging

import pytest

from router.protocol.jsontext import MAX_SETTING_BYTES
from router.tasks import every
from tests.conftest import QUICK
from tests.support.prompts import API_PATHS, CHAT, COMPLETIONS, RESPONSES, body_for, chat, words
from tests.support.replies import answer, hang, reset
from tests.support.tiers import TieredBackend, drain, proven, source_of
from tests.support.waiting import abandon, eventually, in_background, more_probes

LONG = words(2001)  # the mock never takes a prompt's last block from a tier, as vLLM may
HELD_TOKENS = 2000
IMPATIENT = dataclasses.replace(QUICK, pull_s=0.05)
TENANTS = {"one": {"api_key": "key-1"}, "two": {"api_key": "key-2"}}


@pytest.fixture
def start_tiered(stack):
    network = {}

    async def start(**options):
        backend = TieredBackend(network, **options)
        await backend.start()
        stack.push_async_callback(backend.stop)
        return backend

    return start


@pytest.fixture
def start_pair(start_tiered, start_router):
    """The source drains, so what another router's caller has left there must be pulled."""

    async def start(*bodies, **settings):
        source, puller = await start_tiered(), await start_tiered()
        router = await start_router(source, puller, mode="always", **settings)
        for backend in (source, puller):
            await proven(router, backend)
        assert (await drain(router, source))[0] == 200
        for body in bodies:
            source.store(body)
        await router.applied(source)
        return router, source, puller

    return start


@pytest.mark.parametrize("path", API_PATHS)
async def test_a_request_pulls_what_only_another_engine_holds(start_pair, path):
    body = body_for(path, f"{LONG} and")
    router, source, puller = await start_pair(body)
    (offer,) = (await router.explain(body, path))["backends"]
    assert (offer["source"], offer["pulled_tokens"]) == (source.url, 2000)

    reply = await router.post(body, path)
    assert (reply.backend, reply.predicted, reply.basis) == (puller.url, 2000, "exact")
    assert puller.pulls() == [source.kv_source]
    assert puller.seen()[0].body.startswith(json.dumps(body).encode()[:-1] + b",")
    await eventually(lambda: router.metric("pulls_total", outcome="done"), 1)
    assert await router.metric("pulled_tokens_total") == 2000
    assert await router.metric("predictions_matched_total") == 1
    assert (await router.admin("/state")).json["decisions"][0]["source"] == source.url


async def test_each_pull_has_an_id_of_its_own(start_pair):
    bodies = [chat(words(2001, seed)) for seed in "ab"]
    router, _, puller = await start_pair(*bodies)
    for body in bodies:
        await router.post(body)
    sources = [seen.json["kv_transfer_params"]["remote_kv_source"] for seen in puller.seen()]
    assert len({source["kv_request_id"] for source in sources}) == 2


SPLIT = {
    "prompts": (COMPLETIONS, body_for(COMPLETIONS, [LONG, "another"])),
    "prompts as ids": (COMPLETIONS, body_for(COMPLETIONS, [[*range(2000)], [1, 2]])),
    "embeddings beside": (COMPLETIONS, body_for(COMPLETIONS, LONG, prompt_embeds=["AA=="])),
    "samples": (CHAT, chat(LONG, n=2)),
    "samples as text": (CHAT, chat(LONG, n="2")),
    "samples as a long text": (CHAT, chat(LONG, n=" " * MAX_SETTING_BYTES + "2")),
    "beams": (CHAT, chat(LONG, use_beam_search=True)),
    "a tool loop": (RESPONSES, body_for(RESPONSES, LONG, tools=[{"type": "code_interpreter"}])),
    "in the background": (RESPONSES, body_for(RESPONSES, LONG, background=True)),
}


@pytest.mark.parametrize("name", SPLIT)
async def test_no_source_is_named_for_what_is_split_or_cannot_be_sent_again(start_pair, name):
    path, body = SPLIT[name]
    router, _, puller = await start_pair(body)
    assert (await router.post(body, path)).status == 200
    assert puller.seen()[0].json == body


async def test_a_tenant_pulls_only_its_own_groups_prompts(start_pair):
    router, source, puller = await start_pair(tenants=TENANTS)
    one, two = ({"Authorization": f"Bearer key-{number}"} for number in (1, 2))
    await router.post(chat("hi"), headers=one)
    source.store(chat(LONG, cache_salt=puller.seen()[0].json["cache_salt"]))
    await router.applied(source)
    # Only explained, since the time of another reply could make the pull look not worth it.
    (offer,) = (await router.explain(chat(LONG), headers=two))["backends"]
    assert (offer["source"], offer["pulled_tokens"]) == (None, 0)
    assert (await router.post(chat(LONG), headers=one)).predicted >= HELD_TOKENS
    assert puller.pulls() == [source.kv_source]


@pytest.mark.parametrize(("stream", "workers"), [(False, 1), (True, 1), (True, 2)])
async def test_a_request_whose_pull_stalls_is_sent_again_without_it(start_pair, stream, workers):
    router, source, puller = await start_pair(chat(LONG), intervals=IMPATIENT, workers=workers)
    source.serves_pulls.clear()
    reply = await router.post(chat(LONG, stream=stream))
    assert (reply.status, reply.predicted) == (200, 0)
    assert [source_of(seen.json) for seen in puller.seen()] == [source.kv_source, None]
    await eventually(lambda: puller.seen()[0].outcome, "aborted")
    assert await router.metric("pulls_total", outcome="stalled") == 1
    assert await router.metric("retries_total", reason="pull") == 1
    assert await router.metric("pull_sources", backend=puller.url) == 0
    assert await router.state(puller, "healthy")

    source.serves_pulls.set()
    await proven(router, puller)
    await router.drained()


async def test_a_slow_reply_is_not_taken_for_a_stalled_pull(start_pair):
    router, _, puller = await start_pair(chat(LONG), intervals=IMPATIENT)
    gate = puller.hold("generate")
    (client,) = in_background([router.post(chat(LONG))])
    await eventually(puller.open)
    await more_probes(puller, 15)
    gate.set()
    assert (await client).predicted >= HELD_TOKENS
    assert puller.count() == 1


@pytest.mark.parametrize("failure", [answer(500), answer(400), reset], ids=["500", "400", "reset"])
async def test_a_request_that_fails_with_a_source_goes_without(start_pair, failure):
    router, source, puller = await start_pair(chat(LONG))
    puller.script("generate", failure)
    assert (await router.post(chat(LONG))).status == 200
    assert [source_of(seen.json) for seen in puller.seen()] == [source.kv_source, None]


async def test_a_pull_that_brings_nothing_has_the_pair_probed_again(start_pair):
    router, source, puller = await start_pair(chat(LONG))
    probes = len(puller.pulls("canary"))
    source.tier.clear()
    assert (await router.post(chat(LONG))).status == 200
    await eventually(lambda: router.metric("pulls_total", outcome="missed"), 1)
    await eventually(lambda: len(puller.pulls("canary")) > probes)


def other_weights(source, puller):
    puller.weights = 0.5


def wrong_port(source, puller):
    source.settings = {"kv_source": "127.0.0.1:9"}


def one_address(source, puller):
    source.settings = puller.settings


def no_tier(source, puller):
    source.offloads = False


def frozen(source, puller):
    source.serves_pulls.clear()


def busy(source, puller):
    puller.waiting = 5
    puller.always["generate"] = lambda seen: (hang if source_of(seen.json) else puller.as_usual)(
        seen
    )


def no_probabilities(source, puller):
    reply = {"choices": [{"logprobs": {"top_logprobs": [{}, {"a": 0}]}}], "usage": {}}
    source.always["generate"] = answer(200, json.dumps(reply).encode())


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (other_weights, "the same weights"),
        (wrong_port, "check the port in kv_source"),
        (one_address, "its own"),
        (no_tier, "no CPU tier"),
        (frozen, "Spell kv_source exactly"),
        (busy, "too busy"),
        (no_probabilities, "without log-probabilities"),
    ],
)
async def test_a_pair_that_fails_its_probe_is_not_used(start_tiered, start_router, spoil, cure):
    source, puller = await start_tiered(), await start_tiered()
    spoil(source, puller)
    # A probe that times out before the step in question is repeated.
    patience_s = 1.0 if spoil in (no_tier, frozen, busy) else QUICK.probe_pull_s
    intervals = dataclasses.replace(QUICK, probe_pull_s=patience_s)
    router = await start_router(source, puller, mode="always", intervals=intervals)

    async def warns():
        return any(cure in warning for warning in await router.state(puller, "warnings"))

    await eventually(warns)
    await drain(router, source)
    source.store(chat(LONG))
    await router.applied(source)
    assert (await router.post(chat(LONG))).predicted == 0
    assert not puller.pulls()


def take_errors(caplog):
    """So that they do not fail the test."""
    errors = [one.getMessage() for one in caplog.records if one.levelno >= logging.ERROR]
    caplog.clear()
    return errors


async def test_a_probe_that_meets_a_bug_is_repeated(
    start_tiered, start_router, monkeypatch, caplog
):
    bugs = [KeyError(), KeyError()]

    async def probe(*arguments):
        if bugs:
            raise bugs.pop()

    monkeypatch.setattr("router.fleet.pulls.probe_pull", probe)
    backends = [await start_tiered() for _ in range(2)]
    router = await start_router(*backends)
    for backend in backends:
        await proven(router, backend)
    assert len(take_errors(caplog)) == 2


async def test_a_bug_in_one_step_stops_no_step_and_is_logged_once(caplog):
    turns = []

    def broken():
        turns.append("broken")
        raise KeyError("a prompt")

    (task,) = in_background([every(0, broken, lambda: turns.append("sound"))])
    await eventually(lambda: len(turns) >= 4)
    await abandon([task])
    assert turns[:4] == ["broken", "sound"] * 2
    (error,) = take_errors(caplog)
    assert error.startswith("A background task failed with KeyError")


@pytest.mark.parametrize("other", [{"root": "another/model"}, {"version": "0.36.0"}])
async def test_engines_that_differ_are_not_even_probed(start_tiered, start_router, other):
    alike, unlike = [await start_tiered() for _ in range(2)], await start_tiered(**other)
    router = await start_router(*alike, unlike)
    for backend in alike:
        await proven(router, backend)
    await more_probes(unlike, 5)
    assert not unlike.count("canary")
    assert await router.metric("pull_sources") == 2


async def test_a_restarted_engine_must_prove_itself_again(start_tiered, start_router):
    source, puller = await start_tiered(), await start_tiered()
    router = await start_router(source, puller)
    await proven(router, puller)
    source.weights = 1.0
    await source.restart()
    await eventually(lambda: router.state(puller, "warnings"))
    assert await router.metric("pull_sources") == 0


async def test_an_adapter_with_other_files_on_each_engine_is_not_pulled(start_pair):
    router, source, puller = await start_pair()
    await drain(router, source, "DELETE")
    fleet = router.inside.proxy.fleet
    source.adapters, puller.adapters = ["sql"], ["sql"]
    await eventually(lambda: len(fleet.by_model.get("sql", ())), 2)
    assert fleet.routes["sql"].has_equal_weights

    async def with_other_files(seen):
        listing = (await puller.as_usual(seen)).text.replace('"/sql"', '"/sql-v2"')
        return await answer(200, listing.encode())(seen)

    puller.always["models"] = with_other_files
    await eventually(lambda: not fleet.routes["sql"].has_equal_weights)
    await drain(router, source)
    source.store(chat(LONG, model="sql"))
    await router.applied(source)
    assert (await router.post(chat(LONG, model="sql"))).predicted == 0
    assert not puller.pulls()
