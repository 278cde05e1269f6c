"""LoRA adapters have blocks of their own, whether or not the renderer knows them."""

import pytest

from tests.vllm.checks import whole_blocks
from tests.vllm.harness.models import text_adapter
from tests.vllm.harness.process import fetch, wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS


@pytest.fixture(params=["own-render", "render-server"])
def render(request, renderer):
    return [renderer] if request.param == "render-server" else []


def listed_models(router):
    return {entry["id"] for entry in fetch(f"{router.url}/v1/models").json()["data"]}


@pytest.mark.parametrize("api", APIS)
def test_an_adapter_and_its_base_model_share_no_blocks(
    start_router, connect, engines, prompts, render, api
):
    router = start_router(engines[0], render=render)
    clients = [connect(router), connect(router, "from-start")]
    text = prompts.words(150)

    first = [client.ask(api, text).exact() for client in clients]
    again = [client.ask(api, text).exact() for client in clients]

    assert [answer.cached for answer in first] == [0, 0]
    assert [answer.cached for answer in again] == [whole_blocks(first[0].prompt_tokens)] * 2


def test_a_salt_spelled_like_the_adapter_is_still_a_salt(start_router, connect, engines, prompts):
    router = start_router(engines[0])
    base, adapter = connect(router), connect(router, "from-start")
    salt = {"cache_salt": "from-start"}
    requests = [(base, salt), (adapter, {}), (adapter, salt)]
    text = prompts.words(100)

    hits = [c.ask(COMPLETIONS, text, **fields).exact().cached for c, fields in requests * 2]

    assert hits == [0, 0, 0, 96, 96, 96]


def test_an_adapter_loaded_at_run_time_is_served_where_it_was_loaded(
    start_router, connect, engines, prompts, render
):
    router = start_router(*engines, render=render)
    host, name = engines[1], "loaded-later"
    client = connect(router, name)
    assert name not in listed_models(router)

    host.command("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(text_adapter())})
    try:
        # No wait: an operator who has just loaded an adapter uses it at once.
        for text in [prompts.words(150) for _ in range(4)]:
            cold, repeat = (client.ask(CHAT, text).exact() for _ in range(2))
            assert (cold.backend, cold.cached) == (host.url, 0)
            assert (repeat.backend, repeat.cached) == (host.url, 128)
        assert name in listed_models(router)
    finally:
        host.command("/v1/unload_lora_adapter", {"lora_name": name})

    wait_until(lambda: name not in listed_models(router), "the adapter to leave the list", 90)
