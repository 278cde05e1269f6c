"""One router, with one model on SGLang and another on vLLM."""

from tests.vllm.checks import exact_traffic
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import running
from tests.vllm.prompts import CHAT, COMPLETIONS


def test_each_model_is_predicted_on_its_own_engines(start_router, connect, engines, logs, prompts):
    vllm = Engine(VISION, logs / "vllm.log")
    with running(vllm):
        router = start_router(*engines, vllm)

        for client, servers in ((connect(router), engines), (connect(router, VISION.name), [vllm])):
            answers = exact_traffic(client, prompts, 20, (CHAT, COMPLETIONS))

            assert {one.backend for one in answers} <= {one.url for one in servers}
            assert any(one.cached for one in answers)
        assert [one["engine_name"] for one in router.backends()] == ["SGLang", "SGLang", "vLLM"]
