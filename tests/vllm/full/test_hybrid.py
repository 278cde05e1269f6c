"""Models whose window or Mamba layers keep less than their full-attention layers do."""

import pytest

from tests.vllm.checks import exact_traffic
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import MAMBA, WINDOW
from tests.vllm.harness.process import fetch, running
from tests.vllm.prompts import CHAT, COMPLETIONS

POOL_BLOCKS = 160
each_model = pytest.mark.parametrize("hybrid", [WINDOW, MAMBA], ids=["window", "mamba"])


@pytest.fixture(scope="module")
def engines(logs):
    pool = ("--num-gpu-blocks-override", str(POOL_BLOCKS))
    engines = {m: Engine(m, logs / f"{m.name}.log", *pool) for m in (WINDOW, MAMBA)}
    with running(*engines.values()):
        yield engines


@pytest.fixture
def router(start_router, engines):
    return start_router(*engines.values())


def test_one_router_serves_both_models(router, connect, engines):
    listed = {entry["id"] for entry in fetch(f"{router.url}/v1/models").json()["data"]}

    assert listed == {WINDOW.name, MAMBA.name}
    for model, engine in engines.items():
        assert connect(router, model.name).ask(CHAT, "Hello").backend == engine.url


@each_model
def test_a_shared_prefix_hits_only_once_its_junction_is_stored(router, connect, prompts, hybrid):
    """Full attention holds the prefix after one request, yet the second still misses."""
    client = connect(router, hybrid.name)
    shared = prompts.words(400)

    hits = [client.ask(COMPLETIONS, shared + prompts.words(400)).exact().cached for _ in range(3)]

    assert hits == [0, 0, 384]


@each_model
def test_mixed_traffic_is_exact_while_the_pool_evicts(router, connect, prompts, hybrid):
    answers = exact_traffic(connect(router, hybrid.name), prompts, 200)

    assert sum(answer.prompt_tokens - answer.cached for answer in answers) > 2 * 32 * POOL_BLOCKS
