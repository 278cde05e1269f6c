"""A prefiller and a decoder, whose roles no setting names."""

import subprocess
import sys

import pytest

from tests.sglang.harness import stage
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.harness.router import Router
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS


@pytest.fixture(scope="module")
def pair(logs):
    engines = [stage(role, logs / f"{role}.log") for role in ("prefill", "decode")]
    with running(*engines):
        yield engines


@pytest.fixture
def router(pair, tmp_path):
    router = Router(pair, tmp_path / "router.log", variables={"WARMROUTE_RENDER_MODE": "always"})
    with running(router):
        wait_until(lambda: all(one["healthy"] for one in router.backends()), "both engines")
        yield router
    assert "Traceback" not in router.log.read_text()


def computed_tokens(engine):
    return fetch(f"{engine.url}/v1/loads").json()["loads"][0]["total_prefill_uncached_tokens"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_answer_is_that_of_one_engine(router, connect, pair, engines, prompts, api, stream):
    text, before = prompts.words(200), computed_tokens(pair[1])

    answer = connect(router).ask(api, text, stream=stream, max_tokens=8)

    assert answer.backend == pair[1].url
    assert answer.text == connect(engines[0]).ask(api, text, max_tokens=8).text != ""
    assert computed_tokens(pair[1]) == before
    router.wait_idle()
    assert router.metric("warmroute_stages_total", stage="prefill", outcome="done") == 1


def test_the_prefillers_hit_is_predicted(router, connect, prompts):
    client, text = connect(router), prompts.words(200)
    first = client.ask(CHAT, text)

    assert client.ask(CHAT, text).exact().cached == first.prompt_tokens - 1


def test_a_batch_passes_and_an_error_comes_back(router, model, prompts):
    body = {"model": model.name, "max_tokens": 2}

    batch = fetch(router.url + COMPLETIONS, {**body, "prompt": [prompts.words(9), "Hi"]})
    too_long = fetch(router.url + COMPLETIONS, {**body, "prompt": prompts.words(5000)})

    assert len(batch.json()["choices"]) == 2
    assert too_long.status == 400
    assert b"exceeds the maximum" in too_long.body
    router.wait_idle()


def test_doctor_makes_a_transfer(pair):
    command = [sys.executable, "-m", "router", "doctor", *(f"--backend={e.url}" for e in pair)]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout
    assert f"takes over the cache of {pair[0].url}" in " ".join(done.stdout.split())
