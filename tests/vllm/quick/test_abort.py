"""A client that leaves stops the engine's work."""

import http.client
import json
from contextlib import closing

import pytest

from tests.vllm.harness.process import wait_until
from tests.vllm.prompts import CHAT, COMPLETIONS, RESPONSES, prompt_fields

LONG_ANSWER = 1900


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", [CHAT, COMPLETIONS, RESPONSES])
def test_leaving_aborts_the_engines_request(router, engines, model, prompts, api, stream):
    def total(metric):
        return sum(engine.metric(metric) for engine in engines)

    limit = "max_output_tokens" if api == RESPONSES else "max_tokens"
    body = {"model": model.name, limit: LONG_ANSWER, "ignore_eos": True, "stream": stream}
    body |= prompt_fields(api, [[prompts.words(10)]])
    before = total("vllm:generation_tokens_total")

    with closing(http.client.HTTPConnection(router.url.removeprefix("http://"))) as connection:
        connection.request("POST", api, json.dumps(body), {"content-type": "application/json"})
        wait_until(lambda: total("vllm:generation_tokens_total") > before, "the first token")
        assert total("vllm:num_requests_running") == 1
        assert sum(backend["in_flight"] for backend in router.backends()) == 1

    wait_until(lambda: total("vllm:num_requests_running") == 0, "the engine to stop")
    assert total("vllm:generation_tokens_total") - before < LONG_ANSWER
    router.wait_idle()
