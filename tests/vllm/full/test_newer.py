"""The newest vLLM behind each of its frontends, with everything real but the model."""

import pytest

from router.engines.base import Failure
from router.engines.vllm import diagnose
from tests.vllm.checks import exact_traffic
from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.install import NEWER
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.prompts import CHAT

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def servers(logs):
    def engine(name, uses_rust):
        flags = "--num-gpu-blocks-override", "96"
        variables = {"VLLM_USE_RUST_FRONTEND": uses_rust}
        return Engine(TEXT, logs / f"newer-{name}.log", *flags, variables=variables, release=NEWER)

    found = {
        "python": engine("python", "0"),
        "rust": engine("rust", "auto"),
        "alike": Renderer(TEXT, logs / "newer-alike.log", NEWER),
        "odd": Renderer(TEXT, logs / "newer-odd.log", NEWER, ["--chat-template", TEMPLATE]),
    }
    with running(*found.values()):
        yield found


def renders(server):
    return server.log.read_text().count("/render HTTP")


@pytest.mark.parametrize("frontend", ["python", "rust"])
def test_predictions_are_exact(start_router, connect, servers, prompts, frontend):
    router = start_router(servers[frontend])
    assert router.backends()[0]["version"] == NEWER.version + "-rust" * (frontend == "rust")
    client = connect(router)
    exact_traffic(client, prompts, 80)

    text = prompts.words(100)
    assert client.ask(CHAT, text).exact().cached == 0
    assert client.ask(CHAT, text, mm_payload="tensors").exact().cached > 0
    assert client.ask(CHAT, text, prompt_logprobs=0).exact().cached == 0
    assert "WARNING" not in router.log.read_text()


def test_only_the_renderer_with_the_engines_fingerprint_is_used(
    start_router, connect, servers, prompts
):
    router = start_router(servers["python"], render=[servers["alike"], servers["odd"]])
    exact_traffic(connect(router), prompts, 20)
    assert (renders(servers["alike"]), renders(servers["odd"])) == (20, 0)
    wait_until(lambda: "usual engines in chat_template" in router.log.read_text(), "a warning")


def test_the_two_frontends_serve_one_model_side_by_side(start_router, connect, servers, prompts):
    answers = exact_traffic(connect(start_router(servers["python"], servers["rust"])), prompts, 40)
    assert len({answer.backend for answer in answers}) == 2


def test_a_501_from_the_rust_frontend_names_a_missing_route(servers):
    reply = fetch(f"{servers['rust'].url}{CHAT}/derender", {})
    assert diagnose(reply.status, reply.body) == Failure.NO_ROUTE
