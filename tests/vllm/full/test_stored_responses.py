"""A stored response lives in one engine's memory, so whatever names it must go there."""

import openai
import pytest

from tests.vllm.harness.process import wait_until
from tests.vllm.prompts import RESPONSES


@pytest.fixture(params=["same-router", "other-replica"])
def clients(request, start_router, connect, engines):
    """The client that makes responses, and the one that refers to them."""
    first = connect(start_router(*engines))
    return first, first if request.param == "same-router" else connect(start_router(*engines))


def one_on_each_engine(make):
    """Call `make`, which returns a backend and a result, until both engines have served it."""
    made = {}
    for _ in range(20):
        backend, result = make()
        made[backend] = result
        if len(made) == 2:
            return made
    raise AssertionError(f"cold requests all went to {list(made)}")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_follow_ups_and_reads_reach_the_owner(clients, prompts, stream):
    maker, reader = clients

    def make():
        answer = maker.ask(RESPONSES, prompts.words(150), stream=stream, store=True)
        return answer.backend, answer

    for owner, first in one_on_each_engine(make).items():
        second = reader.ask(RESPONSES, " and then", stream=stream, previous_response_id=first.id)
        assert second.backend == owner
        assert second.prompt_tokens > first.prompt_tokens
        assert second.cached >= 128

        for made in (first, second):
            stored = reader.openai.responses.retrieve(made.id)
            assert (stored.id, stored.output_text) == (made.id, made.text)


def test_cancel_reaches_the_owner(clients, engines, prompts):
    maker, canceller = clients

    def make_and_cancel():
        raw = maker.openai.responses.with_raw_response.create(
            model=maker.model,
            input=prompts.words(40),
            background=True,
            max_output_tokens=1900,
            extra_body={"ignore_eos": True},
        )
        response_id = raw.parse().id
        assert canceller.openai.responses.cancel(response_id).status == "cancelled"
        return raw.headers["x-warmroute-backend"], response_id

    for response_id in one_on_each_engine(make_and_cancel).values():
        assert maker.openai.responses.retrieve(response_id).status == "cancelled"
    wait_until(
        lambda: not any(engine.metric("vllm:num_requests_running") for engine in engines),
        "both engines to stop",
    )


def test_an_unknown_response_is_not_found(start_router, connect, engines):
    client = connect(start_router(*engines))

    with pytest.raises(openai.NotFoundError):
        client.openai.responses.retrieve("resp_unknown")
    with pytest.raises(openai.NotFoundError):
        client.openai.responses.cancel("resp_unknown")
    with pytest.raises(openai.NotFoundError):
        client.ask(RESPONSES, "Hello", previous_response_id="resp_unknown")
