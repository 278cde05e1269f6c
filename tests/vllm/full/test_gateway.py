"""The endpoint picker behind a real Envoy: its hits, failing open, salts and pulls."""

import json

import pytest

from tests.vllm.checks import exact_traffic, wait_for_credit, whole_blocks
from tests.vllm.full.test_pulls import check_pull, wait_for_sources
from tests.vllm.harness.engines import TieredEngine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running
from tests.vllm.prompts import APIS, CHAT, RESPONSES, Prompts


@pytest.fixture(scope="module")
def pair(logs):
    engines = [TieredEngine(TEXT, logs / f"gateway-{name}.log") for name in "ab"]
    with running(*engines):
        yield engines


def converse(client, salt, starts):
    """The same five conversations each time. `starts` has each begin on an engine of its choice."""
    prompts, answers = Prompts("conversations"), []
    talks = [[prompts.words(250)] for _ in range(5)]
    for number, turns in enumerate(talks):
        starts(number, turns[0], salt)
    for _ in range(3):
        for turns in talks:
            turns += [prompts.words(10), prompts.words(60)]
            answers.append(client.ask(CHAT, *turns, stream=len(answers) % 3 == 0, cache_salt=salt))
    return answers, sum(one.cached for one in answers) / sum(one.prompt_tokens for one in answers)


def test_it_hits_as_the_proxy_does_and_a_stop_costs_only_hits(pair, start_gateway, connect):
    router, envoy = start_gateway(*pair, fail_open=True)

    def start(number, text, salt):
        return connect(pair[number // 3]).ask(CHAT, text, cache_salt=salt)

    def start_and_wait(number, text, salt):
        first = start(number, text, salt)
        held = {pair[number // 3].url: whole_blocks(first.prompt_tokens)}
        wait_for_credit(router, CHAT, first.sent, {one.url: 0 for one in pair} | held)

    by_proxy, proxy_rate = converse(connect(router), "proxy", start_and_wait)
    picked, picker_rate = converse(connect(envoy), "picker", start_and_wait)
    router.terminate()
    envoy.wait_for_picker(False)
    unpicked, open_rate = converse(connect(envoy), "failed open", start)
    print(f"hit rates: proxy {proxy_rate:.1%}, picker {picker_rate:.1%}, open {open_rate:.1%}")

    assert {one.exact().backend for one in picked} == {one.url for one in pair}
    assert picker_rate == proxy_rate > open_rate
    assert {one.backend for one in unpicked} == {None}
    assert [one.text for one in unpicked] == [one.text for one in by_proxy]


def test_predictions_are_exact_on_every_api(pair, start_gateway, connect, prompts):
    router, envoy = start_gateway(*pair)
    exact_traffic(connect(envoy), prompts, 60)
    router.wait_idle()
    assert router.metric("warmroute_replies_total", outcome="ok") == 60
    assert router.metric("warmroute_predictions_matched_total") == 60


def test_tenants_have_caches_of_their_own(pair, start_gateway, connect, prompts):
    tenants = "{a: {api_key: ka}, b: {api_key: kb}}"
    _, envoy = start_gateway(pair[0], WARMROUTE_TENANTS=tenants)
    for api in APIS:
        text = prompts.words(200)
        hits = [
            connect(envoy, api_key=key).ask(api, text).exact().cached for key in ("ka", "kb") * 2
        ]
        assert [hit > 150 for hit in hits] == [False, False, True, True]


@pytest.mark.parametrize(("api", "stream"), [(CHAT, True), (RESPONSES, False)])
def test_a_request_pulls_kv(pair, start_gateway, connect, prompts, tmp_path, api, stream):
    backends = [{"url": one.url, "kv_source": one.kv_source} for one in pair]
    (config := tmp_path / "router.yaml").write_text(json.dumps({"backends": backends}))
    router, envoy = start_gateway(known=pair, WARMROUTE_CONFIG=str(config))
    wait_for_sources(router)
    check_pull(pair, router, envoy, connect, api, prompts.words(1891), stream)
