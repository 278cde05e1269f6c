"""Pulls between real engines: on each API, with a frozen source, and for a drain."""

import json
import signal

import pytest

from tests.vllm.checks import wait_for_credit, whole_blocks
from tests.vllm.harness.engines import TieredEngine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS


@pytest.fixture(scope="module")
def pair(logs):
    engines = [TieredEngine(TEXT, logs / f"pulls-{name}.log") for name in "ab"]
    with running(*engines):
        yield engines


@pytest.fixture
def router(pair, start_router, tmp_path):
    backends = [{"url": one.url, "kv_source": one.kv_source} for one in pair]
    (config := tmp_path / "router.yaml").write_text(json.dumps({"backends": backends}))
    router = start_router(known=pair, WARMROUTE_CONFIG=str(config))
    wait_for_sources(router)
    return router


def wait_for_sources(router):
    wait_until(lambda: router.metric("warmroute_pull_sources") == 2, "both probes", 120)


def drain(router, engine):
    return fetch(f"{router.admin_url}/drain", {"url": engine.url}).json()


def leave_on(source, router, puller, connect, api, text):
    """A prompt that the router has not seen, so that it is not moved before it comes again."""
    first = connect(source).ask(api, text)
    wait_for_credit(router, api, first.sent, {puller.url: whole_blocks(first.prompt_tokens)})
    return first


def pulled_tokens(engine):
    return engine.metric("vllm:prompt_tokens_cached_by_source_total", source="p2p")


def check_pull(pair, router, door, connect, api, text, stream):
    """`door` is the router, or a gateway that asks it."""
    source, puller = pair
    drain(router, source)
    before = pulled_tokens(puller)
    first = leave_on(source, router, puller, connect, api, text)
    answer = connect(door).ask(api, text, stream=stream).exact()
    assert (answer.backend, answer.text) == (puller.url, first.text)
    assert pulled_tokens(puller) - before == answer.cached > 1850


@pytest.mark.parametrize(("api", "stream"), list(zip(APIS, (True, False) * 2, strict=True)))
def test_each_api_pulls_what_was_predicted(pair, router, connect, prompts, api, stream):
    check_pull(pair, router, router, connect, api, prompts.words(1891), stream)


def test_requests_that_the_engine_splits_do_it_no_harm(pair, router, connect, prompts):
    source, puller = pair
    drain(router, source)
    texts, before = [prompts.words(1891) for _ in range(4)], pulled_tokens(puller)
    for text in texts:
        leave_on(source, router, puller, connect, COMPLETIONS, text)
    body = {"model": TEXT.name, "max_tokens": 2}
    for fields in (
        {"prompt": texts[:2]},
        {"prompt": texts[2], "n": 3},
        {"prompt": texts[3], "n": 2, "use_beam_search": True},
    ):
        assert fetch(router.url + COMPLETIONS, body | fields).json()["choices"]
    assert pulled_tokens(puller) == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_frozen_source_costs_no_answer(pair, router, connect, prompts, stream):
    source, puller = pair
    drain(router, source)
    text = prompts.words(1891)
    first = leave_on(source, router, puller, connect, CHAT, text)
    source.send_signal(signal.SIGSTOP)
    try:
        answer = connect(router).ask(CHAT, text, stream=stream)
    finally:
        source.send_signal(signal.SIGCONT)
    assert (answer.text, answer.cached) == (first.text, 0)
    assert router.metric("warmroute_pulls_total", outcome="stalled") == 1
    assert router.metric("warmroute_retries_total", reason="pull") == 1
    wait_until(lambda: router.metric("warmroute_pull_sources", backend=puller.url), "a probe", 120)


def test_conversations_outlive_their_engine(pair, router, connect, prompts):
    client, talks = connect(router), [[prompts.words(500)] for _ in range(4)]

    def next_turns():
        for turns in talks:
            turns += [prompts.words(10), prompts.words(60)]
        return [client.ask(CHAT, *turns).exact() for turns in talks]

    next_turns()
    earlier = next_turns()
    leaving = next(one for one in pair if one.url == earlier[0].backend)
    assert drain(router, leaving)["unmoved_tokens"] == 0
    leaving.kill()
    for before, answer in zip(earlier, next_turns(), strict=True):
        assert answer.cached >= whole_blocks(before.prompt_tokens) - 32
    assert router.metric("warmroute_warmed_tokens_total", by="pull") > 500

    leaving.start()
    leaving.wait_ready()
    router.wait_live()
    wait_for_sources(router)
    next_turns()
