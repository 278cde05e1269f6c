"""Qwen3-VL: the default render mode, and a renderer of another version."""

import pytest

from tests.vllm.checks import wait_for_credit, whole_blocks
from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.install import NEWER
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import fetch, running
from tests.vllm.prompts import CHAT, IMAGE_APIS, prompt_fields


@pytest.fixture(scope="module")
def model():
    return VISION


@pytest.fixture(scope="module")
def servers(logs):
    engines = [Engine(VISION, logs / f"vision-{name}.log") for name in "ab"]
    newer = Renderer(VISION, logs / "vision-render.log", NEWER)
    with running(*engines, newer):
        yield engines, newer


@pytest.fixture
def engines(servers):
    return servers[0]


def image_hashes(server, body):
    reply = fetch(f"{server.url}{CHAT}/render", body | {"mm_payload": "none"})
    return reply.json()["features"]["mm_hashes"]["image"]


def test_a_renderer_of_another_version_is_not_used(start_router, connect, servers, prompts):
    engines, newer = servers
    probe = {"model": VISION.name, **prompt_fields(CHAT, [[prompts.picture()]])}
    assert image_hashes(newer, probe) != image_hashes(engines[0], probe)
    renders = newer.log.read_text().count("/render HTTP")
    assert renders == 1
    client = connect(start_router(*engines, render=[newer]))

    for api in IMAGE_APIS:
        question = [prompts.picture(), prompts.words(60)]
        cold, repeat = (client.ask(api, question).exact() for _ in range(2))
        assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))

    assert newer.log.read_text().count("/render HTTP") == renders


def test_several_images_are_credited_up_to_the_first_that_differs(
    start_router, connect, engines, prompts
):
    client = connect(start_router(engines[0]))
    one, two, three = (prompts.picture() for _ in range(3))
    text = prompts.words(40)
    orders = [(one, two), (one, three), (two, one), (one, two)]

    hits = [client.ask(CHAT, [text, *pair, text]).exact().cached for pair in orders]

    # 44 tokens, then 64 for each image with two between them.
    assert hits == [0, 96, 32, 192]


def test_a_clients_uuid_names_the_image(start_router, connect, engines, prompts):
    client = connect(start_router(engines[0]))
    question = [prompts.picture(), prompts.words(60)]

    def ask(uuid):
        fields = prompt_fields(CHAT, [question])
        fields["messages"][0]["content"][0]["uuid"] = uuid
        return client.ask(CHAT, **fields).exact().cached

    assert [ask(uuid) for uuid in ("first", "second", "first")] == [0, 0, 128]


@pytest.mark.parametrize("api", IMAGE_APIS)
def test_by_default_repeats_and_follow_ups_reach_the_holder(
    start_router, connect, engines, prompts, api
):
    client = connect(start_router(*engines, mode=None))
    talks = [[[prompts.picture(), prompts.words(80)]] for _ in range(6)]
    latest = [client.ask(api, *talk) for talk in talks]
    assert {answer.backend for answer in latest} == {engine.url for engine in engines}

    for follow_up in (None, [prompts.words(60)], [prompts.picture(), " and this"], None):
        for number in prompts.rng.sample(range(len(talks)), len(talks)):
            before = latest[number]
            if follow_up:
                talks[number] += [["I see."], follow_up]
            answer = latest[number] = client.ask(api, *talks[number], stream=number % 2 == 0)
            assert answer.backend == before.backend
            assert answer.cached >= whole_blocks(before.prompt_tokens)
            assert answer.basis == "estimated" or answer.exact()


def test_by_default_an_image_finds_a_holder_that_this_router_never_chose(
    start_router, connect, engines, prompts
):
    """As when another replica, or this one before a restart, sent the first request."""
    client = connect(start_router(*engines, mode=None))
    # Asking the router under test to explain would teach it the prompt.
    watcher = start_router(*engines)

    for holder in prompts.rng.sample(engines * 4, 8):
        question = [prompts.picture(), prompts.words(400)]
        seeded = connect(holder).ask(CHAT, question)
        credit = {engine.url: 0 for engine in engines}
        credit[holder.url] = whole_blocks(seeded.prompt_tokens)
        wait_for_credit(watcher, CHAT, seeded.sent, credit)
        assert client.ask(CHAT, question).backend == holder.url
