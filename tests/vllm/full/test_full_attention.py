"""Block sizes, salts, eviction, resets and sleep."""

import pytest

from tests.vllm.checks import exact_traffic, wait_for_credit, whole_blocks
from tests.vllm.full.conftest import POOL_TOKENS
from tests.vllm.harness.process import wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS


def test_each_backend_is_credited_in_its_own_block_size(start_router, connect, engines, prompts):
    router = start_router(*engines)
    text = prompts.words(100)

    seeded = [connect(engine).ask(COMPLETIONS, text) for engine in engines]

    assert seeded[0].prompt_tokens == 100
    wait_for_credit(router, COMPLETIONS, seeded[0].sent, {engines[0].url: 96, engines[1].url: 64})
    assert connect(router).ask(COMPLETIONS, text).exact().cached in (96, 64)


@pytest.mark.parametrize("separate_renderer", [False, True], ids=["own-render", "render-server"])
def test_mixed_traffic_is_exact_while_both_pools_evict(
    start_router, connect, engines, renderer, prompts, separate_renderer
):
    router = start_router(*engines, render=[renderer] if separate_renderer else [])

    answers = exact_traffic(connect(router), prompts, 200)

    for engine in engines:
        stored = sum(a.prompt_tokens - a.cached for a in answers if a.backend == engine.url)
        assert stored > POOL_TOKENS


def test_an_evicted_prompt_loses_its_credit_tail_first(start_router, connect, engines, prompts):
    router = start_router(engines[0])
    client = connect(router)
    text = prompts.words(1000)
    sent = client.ask(COMPLETIONS, text).exact().sent

    for _ in range(7):
        client.ask(COMPLETIONS, prompts.words(512)).exact()
    assert 0 < client.ask(COMPLETIONS, text).exact().cached < whole_blocks(1000)

    for _ in range(9):
        client.ask(COMPLETIONS, prompts.words(512)).exact()
    assert router.credit(COMPLETIONS, sent) == {engines[0].url: 0}
    assert client.ask(COMPLETIONS, text).exact().cached == 0


def test_a_prompt_that_ends_on_a_block_edge_loses_that_block(
    start_router, connect, engines, prompts
):
    client = connect(start_router(engines[0]))
    text = prompts.words(128)

    hits = [client.ask(COMPLETIONS, text).exact().cached for _ in range(3)]

    assert hits == [0, 96, 96]


@pytest.mark.parametrize("api", APIS)
def test_a_salt_separates_equal_prompts(start_router, connect, engines, prompts, api):
    client = connect(start_router(engines[0]))
    text = prompts.words(150)
    salts = [{"cache_salt": "one"}, {"cache_salt": "two"}, {}]

    first = [client.ask(api, text, **salt).exact() for salt in salts]
    again = [client.ask(api, text, **salt).exact() for salt in salts]

    assert [answer.cached for answer in first] == [0, 0, 0]
    assert [answer.cached for answer in again] == [whole_blocks(first[0].prompt_tokens)] * 3


@pytest.mark.parametrize(
    ("api", "fields"), [(CHAT, {"echo": True}), (COMPLETIONS, {"prompt_logprobs": 0})]
)
def test_a_request_that_skips_the_cache_gets_no_credit(
    start_router, connect, engines, prompts, api, fields
):
    client = connect(start_router(engines[0]))
    text = prompts.words(100)

    hits = [client.ask(api, text, **extra).exact().cached for extra in (fields, fields, {})]

    assert hits == [0, 0, 96]


def test_a_reset_drops_the_credit(start_router, connect, engines, prompts):
    engine = engines[0]
    router = start_router(engine)
    client = connect(router)
    text = prompts.words(100)
    sent = client.ask(COMPLETIONS, text).sent
    wait_for_credit(router, COMPLETIONS, sent, {engine.url: 96})

    engine.reset_prefix_cache()
    # An idle engine announces a reset only with its next step.
    client.ask(COMPLETIONS, prompts.words(10))

    wait_for_credit(router, COMPLETIONS, sent, {engine.url: 0})
    assert [client.ask(COMPLETIONS, text).exact().cached for _ in range(2)] == [0, 96]


def test_a_sleeping_engine_loses_its_credit_and_its_traffic(
    start_router, connect, engines, prompts
):
    sleeper, other = engines
    router = start_router(*engines)
    client = connect(router)
    text = prompts.words(100)
    sent = connect(sleeper).ask(COMPLETIONS, text).sent
    wait_for_credit(router, COMPLETIONS, sent, {sleeper.url: 96, other.url: 0})

    sleeper.command("/sleep")
    try:
        wait_until(lambda: not router.credit(COMPLETIONS, sent).get(sleeper.url), "no credit")
        served = {client.ask(COMPLETIONS, prompts.words(100)).backend for _ in range(6)}
    finally:
        sleeper.command("/wake_up")

    assert served == {other.url}
    router.wait_live()
    wait_for_credit(router, COMPLETIONS, sent, {sleeper.url: 0, other.url: 0})
    assert connect(sleeper).ask(COMPLETIONS, text).cached == 0
    wait_for_credit(router, COMPLETIONS, sent, {sleeper.url: 96, other.url: 0})
    exact_traffic(client, prompts, 30)
