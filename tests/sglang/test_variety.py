"""Engines that are set up otherwise. Each test starts its own."""

from tests.sglang.harness import Engine
from tests.vllm.checks import exact_traffic
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.harness.router import Router
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS, IMAGE_APIS

KEY = "engine-key-0123456789"


def test_each_data_parallel_rank_is_a_target(start_router, connect, logs, prompts):
    """With pages of 16 tokens, too."""
    engine = Engine(logs / "ranks.log", "--page-size", "16", "--max-total-tokens", "4096", ranks=2)
    with running(engine):
        router = start_router(engine)
        client = connect(router)
        assert sorted(one["rank"] for one in router.backends()) == [0, 1]

        exact_traffic(client, prompts, 100, (CHAT, COMPLETIONS))

        loads = fetch(f"{engine.url}/v1/loads").json()["loads"]
        assert all(load["total_prefill_uncached_tokens"] > 1000 for load in loads)
        for api in APIS:
            texts = [prompts.words(100) for _ in range(3)]
            hits = [client.ask(api, text).cached for text in texts * 2]
            assert min(hits[3:]) >= 96


def test_an_engine_with_a_key_and_no_other_flag(connect, logs, prompts, tmp_path):
    engine = Engine(logs / "plain.log", "--api-key", KEY, plain=True)
    router = Router(
        [engine], tmp_path / "router.log", variables={"WARMROUTE_RENDER_MODE": "always"}
    )
    with running(engine), running(router):
        client, text = connect(router, api_key=KEY), prompts.words(200)
        assert router.backends()[0]["engine_name"] == "SGLang"
        assert fetch(router.url + CHAT, {"messages": []}, "wrong").status == 401

        def complete():
            return client.openai.completions.with_raw_response.create(
                model=client.model, prompt=text, max_tokens=2
            )

        complete()
        wait_until(lambda: router.backends()[0]["capacity_blocks"] == 16384, "its cache size")
        complete()
        assert complete().headers["x-warmroute-cached-tokens"] == "199"
    assert "Traceback" not in router.log.read_text()


def test_images_hit_on_every_api_and_through_frontend_decoding(
    start_router, connect, logs, prompts
):
    engine = Engine(logs / "vision.log", model=VISION.name)
    with running(engine):
        for decodes in ("false", "true"):
            router = start_router(engine, WARMROUTE_FRONTEND_DECODING=decodes)
            client = connect(router, VISION.name)
            for api in IMAGE_APIS:
                turn = [prompts.picture(), prompts.words(50)]
                cold, warm = (client.ask(api, turn) for _ in range(2))

                assert cold.predicted == 0 < warm.predicted
                assert (warm.basis, warm.cached) == ("estimated", cold.prompt_tokens - 1)
