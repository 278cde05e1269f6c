"""Engines and the router are killed under traffic, and predictions become exact again."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.vllm.checks import exact_traffic, wait_for_credit
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running, wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS, Prompts

REPLAY_BATCHES = 4


@pytest.fixture(scope="module")
def forgetful(logs):
    """Replays next to nothing, and keeps its event addresses over a restart."""
    sockets = {name: f"ipc://{logs}/{name}" for name in ("endpoint", "replay_endpoint")}
    events = sockets | {"buffer_steps": REPLAY_BATCHES}
    engine = Engine(TEXT, logs / "forgetful.log", events=events)
    with running(engine):
        yield engine


class Traffic:
    """What two users, who keep asking, have got so far."""

    def __init__(self):
        self.answers = []
        self.errors = []

    def wait_for(self, count, backend=None):
        start = len(self.answers)
        wait_until(
            lambda: sum(backend in (None, a.backend) for a in self.answers[start:]) >= count,
            f"{count} more answers from {backend or 'anywhere'}",
            timeout_s=120,
        )


@contextmanager
def traffic_from(client, seed):
    traffic, done = Traffic(), threading.Event()

    def keep_asking(user):
        for text in Prompts(f"{seed}/{user}").branching():
            try:
                traffic.answers.append(client.ask(COMPLETIONS, text))
            except openai.APIError as error:
                traffic.errors.append(error)
            # The pace leaves a starting engine some of the CPU.
            if done.wait(0.1):
                return

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(keep_asking, user) for user in range(2)]
        try:
            yield traffic
        finally:
            done.set()
        for user in users:
            user.result()


def restart(server):
    server.kill()
    server.start()
    server.wait_ready()


def test_an_engine_and_then_the_router_restart_under_traffic(
    start_router, connect, engines, prompts
):
    victim = engines[0]
    router = start_router(*engines)
    client = connect(router)

    with traffic_from(client, "engine") as traffic:
        traffic.wait_for(10, victim.url)
        restart(victim)
        traffic.wait_for(10, victim.url)
    assert not traffic.errors
    router.wait_idle()
    assert victim.url in {answer.backend for answer in exact_traffic(client, prompts, 60)}

    with traffic_from(client, "router") as traffic:
        traffic.wait_for(20)
        restart(router)
        traffic.wait_for(10)
    assert all(map(is_router_down, traffic.errors))
    router.wait_live()
    router.wait_idle()
    # The first prompts were stored before the router died, so only a replay can have told of them.
    earlier = [client.ask(COMPLETIONS, **prompt_of(a)).exact() for a in traffic.answers[15:20]]
    assert any(answer.cached for answer in earlier)
    exact_traffic(client, prompts, 60)


def test_requests_move_on_when_an_engines_core_dies_under_its_frontend(
    start_router, connect, engines, prompts, logs
):
    """As in an out-of-memory crash: the frontend lives on for a moment, and answers with errors."""
    doomed, spare = Engine(TEXT, logs / "doomed.log"), engines[1]
    with running(doomed), ThreadPoolExecutor(16) as pool:
        router = start_router(doomed, spare, WARMROUTE_POLICY="round-robin")
        client = connect(router)
        core = int(re.search(r"\(EngineCore\w* pid=(\d+)\)", doomed.log.read_text())[1])
        for api in APIS * 2:
            client.ask(api, prompts.words(40))
        os.kill(core, signal.SIGSTOP)

        def ask_until_one_waits(api, **options):
            """Round-robin gives one of any two requests to the stopped core."""

            def waiting():
                return {one["url"]: one["in_flight"] for one in router.backends()}[doomed.url]

            before = waiting()
            replies = [pool.submit(client.ask, api, prompts.words(40), **options) for _ in range(2)]
            wait_until(lambda: waiting() > before, "a request to reach the engine")
            return replies

        whole = [reply for api in APIS for reply in ask_until_one_waits(api)]
        streamed = ask_until_one_waits(CHAT, stream=True)
        os.kill(core, signal.SIGKILL)

        assert {reply.result().backend for reply in whole + streamed} == {spare.url}
        assert router.metric("warmroute_retries_total") >= len(APIS)
        router.wait_idle()


def is_router_down(error):
    return isinstance(error, openai.APIConnectionError) or error.status_code == 503


def prompt_of(answer):
    return {"prompt": json.loads(answer.sent)["prompt"]}


def outlast_replay(client, prompts):
    for _ in range(2 * REPLAY_BATCHES):
        client.ask(COMPLETIONS, prompts.words(40))


def test_one_request_teaches_a_restarted_router_a_prefix_that_replay_has_lost(
    start_router, connect, forgetful, prompts
):
    router = start_router(forgetful)
    client = connect(router)
    prefixes = [prompts.words(320) for _ in range(4)]
    for prefix in prefixes:
        client.ask(COMPLETIONS, prefix + prompts.words(70))

    with traffic_from(client, "adoption") as traffic:
        traffic.wait_for(4 * REPLAY_BATCHES)
        restart(router)
        traffic.wait_for(5)
    router.wait_live()

    for number, prefix in enumerate(prefixes):
        lesson = prefix + prompts.words(70)
        if number % 2:
            # With no usage in the reply, only the events can teach it.
            stream = client.openai.completions.create(
                model=TEXT.name, prompt=lesson, max_tokens=4, stream=True
            )
            assert list(stream)
        else:
            first = client.ask(COMPLETIONS, lesson)
            assert (first.predicted, first.cached) == (0, 320)
        for text, tokens in ((prefix + prompts.words(70), 320), (lesson, 384)):
            answer = client.ask(COMPLETIONS, text)
            assert (answer.predicted, answer.cached) == (tokens, tokens)
    # Nothing is called exact until the cache has turned over since the lost events.
    exact_traffic(client, prompts, 60, basis="estimated")


def test_a_reply_teaches_a_prompt_that_stores_no_new_block(
    start_router, connect, forgetful, prompts
):
    text = prompts.words(330)
    direct = connect(forgetful)
    direct.ask(COMPLETIONS, text)
    outlast_replay(direct, prompts)
    client = connect(start_router(forgetful))

    first, second = (client.ask(COMPLETIONS, text) for _ in range(2))

    assert (first.predicted, first.cached) == (0, 320)
    assert (second.basis, second.predicted, second.cached) == ("estimated", 320, 320)


def test_an_engine_that_restarts_silently_on_the_same_sockets_loses_its_credit(
    start_router, connect, forgetful, prompts
):
    router = start_router(forgetful)
    client = connect(router)
    text = prompts.words(330)
    sent = client.ask(COMPLETIONS, text).sent
    wait_for_credit(router, COMPLETIONS, sent, {forgetful.url: 320})

    restart(forgetful)
    router.wait_ready()
    router.wait_live()

    assert router.credit(COMPLETIONS, sent) == {forgetful.url: 0}
    assert [client.ask(COMPLETIONS, text).exact().cached for _ in range(2)] == [0, 320]
    exact_traffic(client, prompts, 30)
