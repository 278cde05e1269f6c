"""Two engines with KV events, and pages of one token."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.vllm.checks import exact_traffic, wait_for_credit
from tests.vllm.harness.process import fetch, wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES

TOKENIZED = (CHAT, COMPLETIONS)


@pytest.fixture
def router(start_router, engines):
    return start_router(*engines)


@pytest.fixture
def client(connect, router):
    return connect(router)


def running_requests(engine):
    return fetch(f"{engine.url}/v1/loads").json()["loads"][0]["num_running_reqs"]


def test_it_is_recognised_and_asked_to_generate_nothing(start_router, engines):
    probes = [engine.log.read_text().count("GET /health") for engine in engines]
    router = start_router(*engines)
    ready = engines[0].log.read_text().count("GET /ready")

    wait_until(lambda: engines[0].log.read_text().count("GET /ready") >= ready + 3, "probes")

    for engine, before in zip(engines, probes, strict=True):
        assert engine.log.read_text().count("GET /health") <= before + 1
    for backend in router.backends():
        assert (backend["engine_name"], backend["version"]) == ("SGLang", "1.0.1")
        assert not backend["warnings"]


def test_predictions_equal_cached_tokens_while_caches_turn_over(client, prompts):
    answers = exact_traffic(client, prompts, 120, TOKENIZED)

    assert sum(one.prompt_tokens - one.cached for one in answers) > 3 * 4096
    assert len({one.cached % 16 for one in answers}) > 8


def test_a_conversation_with_tools_is_predicted_exactly(client, prompts):
    schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "number"}}}
    tools = [{"function": {"parameters": schema, "name": prompts.words(1)[1:]}, "type": "function"}]
    turns, answers = [prompts.words(100)], []
    for _ in range(4):
        fields = {"tools": tools, "reasoning_effort": "low", "add_generation_prompt": False}
        answers.append(client.ask(CHAT, *turns, **fields).exact())
        turns += [answers[-1].text or "Yes", prompts.words(30)]

    assert len({one.backend for one in answers}) == 1
    assert answers[-1].cached >= answers[-2].prompt_tokens - 1


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("stream", [False, True])
def test_the_apis_that_it_cannot_tokenize_keep_their_engine(client, prompts, api, stream):
    texts = [prompts.words(200) for _ in range(4)]
    first = [client.ask(api, text, stream=stream) for text in texts]

    for text, before in zip(texts, first, strict=True):
        again = client.ask(api, text, stream=stream)
        assert (again.basis, again.cached) == ("estimated", before.prompt_tokens - 1)


def test_a_new_router_knows_the_caches_and_sees_a_flush(start_router, connect, engines, prompts):
    text = prompts.words(200)
    first = connect(engines[1]).ask(COMPLETIONS, text)
    router = start_router(*engines)
    assert router.credit(COMPLETIONS, first.sent)[engines[1].url] == 199

    for engine in engines:
        engine.flush_cache()

    wait_for_credit(router, COMPLETIONS, first.sent, {engine.url: 0 for engine in engines})


@pytest.mark.parametrize("api", APIS)
def test_tenants_share_no_cache(start_router, connect, engines, prompts, api):
    tenants = {
        f"{name}-{APIS.index(api)}": {"api_key": f"{name}-0123456789abcdef"} for name in "ab"
    }
    router = start_router(engines[0], WARMROUTE_TENANTS=json.dumps(tenants))
    ann, bob = (connect(router, api_key=one["api_key"]) for one in tenants.values())
    text = prompts.words(200)
    connect(engines[0]).ask(api, text)

    answers = [client.ask(api, text) for client in (ann, bob, ann, bob)]

    whole = answers[0].prompt_tokens - 1
    assert [one.cached for one in answers] == [0, 0, whole, whole]
    assert [one.predicted for one in answers[:2]] == [0, 0]
    assert api not in TOKENIZED or all(one.exact() for one in answers)


def test_a_client_that_leaves_ends_its_request(client, router, engines, prompts):
    with client.openai.completions.create(
        model=client.model,
        prompt=prompts.words(20),
        max_tokens=4000,
        stream=True,
        extra_body={"ignore_eos": True},
    ) as stream:
        next(stream)
        wait_until(lambda: any(one["engine"]["running"] for one in router.backends()), "its load")

    wait_until(lambda: not any(map(running_requests, engines)), "the abort", timeout_s=10)
    router.wait_idle()


@pytest.mark.parametrize("api", TOKENIZED)
def test_a_request_that_an_engine_aborts_goes_to_another(client, engines, prompts, api):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(client.ask, api, prompts.words(20), max_tokens=500, ignore_eos=True)
        (first,) = wait_until(lambda: list(filter(running_requests, engines)), "the request")
        first.command("/abort_request", {"abort_all": True})

    assert asked.result().finish == "length"
    assert asked.result().backend != first.url


def test_a_stream_that_an_engine_aborts_ends_in_an_error(client, engines, prompts):
    fields = {"prompt": prompts.words(20), "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    with client.openai.completions.create(model=client.model, stream=True, **fields) as stream:
        next(stream)
        for engine in engines:
            engine.command("/abort_request", {"abort_all": True})

        with pytest.raises(openai.APIError):
            list(stream)


def test_a_clients_error_comes_back_as_the_engine_gave_it(router, engines, model, prompts):
    body = {"model": model.name, "prompt": prompts.words(5000)}

    routed, direct = (fetch(server.url + COMPLETIONS, body) for server in (router, engines[0]))

    assert (routed.status, routed.body) == (400, direct.body)


def test_a_paused_engine_gets_no_requests(router, client, engines, prompts):
    def healthy():
        return {one["url"] for one in router.backends() if one["healthy"]}

    engines[0].command("/pause_generation")
    try:
        wait_until(lambda: healthy() == {engines[1].url}, "the pause to show")
        assert client.ask(CHAT, prompts.words(20)).backend == engines[1].url
    finally:
        engines[0].command("/continue_generation")
    wait_until(lambda: len(healthy()) == 2, "its return")


def test_doctor_finds_nothing_wrong(engines):
    command = [sys.executable, "-m", "router", "doctor", *(f"--backend={e.url}" for e in engines)]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout
    assert "runs SGLang 1.0.1" in done.stdout
    assert "vLLM" not in done.stdout
    # The tests before it may have made the engines evict, and these have no tier.
    warned = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("warning")]
    assert set(warned) <= {"tier"}
