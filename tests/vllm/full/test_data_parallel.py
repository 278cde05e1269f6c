"""One server with two data-parallel ranks, each with a cache of its own."""

import pytest

from tests.vllm.checks import exact_traffic, whole_blocks
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running
from tests.vllm.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES

# vLLM 0.32 ignores the rank header on Responses.
PINNED_APIS = (CHAT, COMPLETIONS, MESSAGES)


@pytest.fixture(scope="module")
def engine(logs):
    ranks = ("--data-parallel-size", "2", "--api-server-count", "1")
    engine = Engine(TEXT, logs / "data-parallel.log", *ranks)
    with running(engine):
        yield engine


def tokens_by_rank(engine):
    return [engine.metric("vllm:prompt_tokens_total", engine=str(rank)) for rank in range(2)]


def test_each_rank_is_a_target_of_its_own(start_router, connect, engine, prompts):
    router = start_router(engine)
    client = connect(router)
    assert sorted(backend["rank"] for backend in router.backends()) == [0, 1]
    before = tokens_by_rank(engine)
    questions = [(api, prompts.words(150)) for api in PINNED_APIS * 4]

    first = {question: client.ask(*question).exact() for question in questions}

    assert all(now > then for now, then in zip(tokens_by_rank(engine), before, strict=True))
    for question in prompts.rng.sample(questions, len(questions)):
        assert client.ask(*question).exact().cached == whole_blocks(first[question].prompt_tokens)
    exact_traffic(client, prompts, 60, PINNED_APIS)


def test_responses_that_land_on_any_rank_leave_the_index_exact(
    start_router, connect, engine, prompts
):
    client = connect(start_router(engine))
    texts = [prompts.words(150) for _ in range(8)]

    for text in texts * 2:
        answer = client.ask(RESPONSES, text)
        assert answer.basis != "exact" or answer.exact()

    for text in texts:
        assert client.ask(CHAT, text).exact().cached > 0
