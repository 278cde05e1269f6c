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


def until_both_engines_served(make):
    """Call `make`, which returns a backend and a result, and list what it returned."""
    made = []
    while len(dict(made)) < 2:
        assert len(made) < 20, "cold requests all went to one engine"
        made.append(make())
    return made


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_follow_ups_and_reads_reach_the_owner(clients, prompts, stream):
    maker, reader = clients

    def make():
        answer = maker.ask(RESPONSES, prompts.words(150), stream=stream, store=True)
        return answer.backend, answer

    for owner, first in until_both_engines_served(make):
        second = reader.ask(RESPONSES, " and then", stream=stream, previous_response_id=first.id)
        assert second.backend == owner
        assert second.prompt_tokens > first.prompt_tokens
        assert second.cached >= 128

        for made in (first, second):
            stored = reader.openai.responses.retrieve(made.id)
            assert (stored.id, stored.output_text) == (made.id, made.text)


def test_cancel_reaches_the_owner(clients, engines, prompts):
    maker, canceller = clients

    def start_job():
        raw = maker.openai.responses.with_raw_response.create(
            model=maker.model,
            input=prompts.words(40),
            background=True,
            max_output_tokens=1900,
            extra_body={"ignore_eos": True},
        )
        return raw.headers["x-warmroute-backend"], raw.parse().id

    for _, response_id in until_both_engines_served(start_job):
        assert canceller.openai.responses.cancel(response_id).status == "cancelled"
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
