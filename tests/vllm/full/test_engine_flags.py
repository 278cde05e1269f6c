"""Engines started with `--api-key`, or without `--enable-scale-out`."""

import openai
import pytest

from tests.vllm.checks import exact_traffic, whole_blocks
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running
from tests.vllm.prompts import APIS, CHAT

KEY = "the-engines-key"


@pytest.fixture(scope="module")
def servers(logs):
    keyed = Engine(TEXT, logs / "keyed.log", "--api-key", KEY)
    no_render = Engine(TEXT, logs / "no-render.log", scale_out=False)
    with running(keyed, no_render):
        yield keyed, no_render


@pytest.fixture
def keyed(servers):
    return servers[0]


@pytest.fixture
def no_render(servers):
    return servers[1]


def test_a_clients_key_opens_both_render_and_engine(start_router, connect, keyed, prompts):
    router = start_router(keyed)
    client, stranger = connect(router, api_key=KEY), connect(router, api_key="wrong")
    text = prompts.words(100)
    cold = client.ask(CHAT, text).exact()

    for _ in range(10):
        with pytest.raises(openai.AuthenticationError):
            stranger.ask(CHAT, text)

    assert client.ask(CHAT, text).exact().cached == whole_blocks(cold.prompt_tokens)
    exact_traffic(client, prompts, 30)
    assert KEY not in router.log.read_text()


def test_the_router_can_hold_the_engines_key(start_router, connect, keyed, prompts):
    tenants = "{app: {api_key: outer}}"
    router = start_router(keyed, WARMROUTE_BACKEND_API_KEY=KEY, WARMROUTE_TENANTS=tenants)
    client = connect(router, api_key="outer")

    assert [model.id for model in client.openai.models.list()] == [TEXT.name]
    exact_traffic(client, prompts, 30)
    assert KEY not in router.log.read_text()


def test_without_render_routes_requests_succeed_and_one_warning_names_the_flag(
    start_router, connect, no_render, prompts
):
    router = start_router(no_render)
    client = connect(router)

    answers = [client.ask(api, prompts.words(100)) for api in APIS * 3]

    # The tokenize route describes only chat and completions.
    assert {answer.basis for answer in answers} == {"exact", "estimated"}
    assert router.log.read_text().count("--enable-scale-out") == 1


def test_a_render_server_makes_up_for_missing_render_routes(
    start_router, connect, no_render, renderer, prompts
):
    exact_traffic(connect(start_router(no_render, render=[renderer])), prompts, 30)


def test_a_like_engine_renders_for_one_that_cannot(
    start_router, connect, no_render, engines, prompts
):
    answers = exact_traffic(connect(start_router(no_render, engines[0])), prompts, 40)

    assert {answer.backend for answer in answers} == {no_render.url, engines[0].url}
