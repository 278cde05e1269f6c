"""Engines drain, pause and freeze under load, behind a router with default settings."""

import itertools
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running, wait_until
from tests.vllm.prompts import APIS, Prompts

USERS = 4


@pytest.fixture(scope="module")
def pair(logs):
    engines = [Engine(TEXT, logs / f"sick-{name}.log", "--shutdown-timeout=60") for name in "ab"]
    with running(*engines):
        yield engines


class Load:
    def __init__(self):
        self.answers, self.errors = [], []

    def wait_for(self, engine, count=8):
        start = len(self.answers)
        wait_until(
            lambda: sum(one.backend == engine.url for one in self.answers[start:]) >= count,
            f"{count} more answers from {engine.url}",
            timeout_s=120,
        )


@contextmanager
def load_from(client, max_tokens):
    """All four APIs, streamed and not."""
    load, done = Load(), threading.Event()

    def keep_asking(user):
        prompts = Prompts(f"user {user}")
        for api, stream in itertools.cycle(itertools.product(APIS, (user % 2 == 0, user % 2 == 1))):
            try:
                text = prompts.words(60)
                load.answers.append(client.ask(api, text, stream=stream, max_tokens=max_tokens))
            except Exception as error:
                load.errors.append(error)
            if done.wait(0.1):  # which leaves a starting engine some of the CPU
                return

    with ThreadPoolExecutor(USERS) as pool:
        for user in range(USERS):
            pool.submit(keep_asking, user)
        try:
            yield load
        finally:
            done.set()


def row_of(router, engine):
    return next(row for row in router.backends() if row["url"] == engine.url)


def test_a_rolling_restart_of_every_engine_loses_no_request(start_router, connect, pair):
    router = start_router(*pair, mode=None)
    with load_from(connect(router), max_tokens=16) as load:
        for engine in pair:
            load.wait_for(engine)
            engine.terminate()
            engine.start()
            engine.wait_ready()
        load.wait_for(pair[-1])
    assert not load.errors
    assert {one.finish for one in load.answers}.isdisjoint({"abort", None})
    print(len(load.answers), "answers;", router.metric("warmroute_retries_total"), "retries")


def core_of(engine):
    return int(re.findall(r"\(EngineCore\w* pid=(\d+)\)", engine.log.read_text())[-1])


ILLNESSES = {
    "paused": (
        lambda engine: engine.command("/pause?mode=keep&clear_cache=false"),
        lambda engine: engine.command("/resume"),
    ),
    "a hung core": (
        lambda engine: engine.send_signal(signal.SIGSTOP, core_of(engine)),
        lambda engine: engine.send_signal(signal.SIGCONT),
    ),
    "frozen": (
        lambda engine: engine.send_signal(signal.SIGSTOP),
        lambda engine: engine.send_signal(signal.SIGCONT),
    ),
}


@pytest.mark.parametrize("illness", ILLNESSES)
def test_a_sick_engine_loses_its_traffic_and_returns_by_itself(
    start_router, connect, pair, illness
):
    (sicken, cure), (sick, well) = ILLNESSES[illness], pair
    router = start_router(*pair, mode=None)
    with load_from(connect(router), max_tokens=1) as load:
        load.wait_for(sick)
        try:
            sicken(sick)
            wait_until(lambda: not row_of(router, sick)["healthy"], "its ejection")
            wait_until(lambda: not row_of(router, sick)["in_flight"], "its requests to leave")
            assert row_of(router, sick)["warnings"]
            load.wait_for(well)
        finally:
            cure(sick)
        load.wait_for(sick)
    # Only a stream that was frozen between its token and its end cannot move.
    assert all("makes no progress" in str(error) for error in load.errors)
    assert len(load.errors) <= 1
    wait_until(lambda: not row_of(router, sick)["warnings"], "its warnings to clear")
