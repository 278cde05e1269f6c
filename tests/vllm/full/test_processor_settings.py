"""`mm_processor_kwargs` from the router's settings, against the same by the engine's own flag."""

import json

import pytest

from tests.vllm.checks import whole_blocks
from tests.vllm.full.imagery import data_url, painting, question, saved, score
from tests.vllm.full.topologies import TRUST, configured_router
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import fetch, running
from tests.vllm.prompts import CHAT, MESSAGES, RESPONSES

# For Qwen3-VL an "edge" is an area in pixels, and a token covers 1,024 of them.
DEFAULTS = {
    "size": {"shortest_edge": 16_384, "longest_edge": 102_400},
    "images_kwargs": {"size": {"longest_edge": 65_536}},
}
# What a request sets, and then the tokens of a small image and of a large one.
OVERRIDES = {
    "none": ({}, 16, 64),
    "flat": ({"size": {"shortest_edge": 36_864}}, 36, 64),
    "flat over scoped": ({"size": {"longest_edge": 147_456}}, 16, 144),
    "scoped": ({"images_kwargs": {"size": {"shortest_edge": 25_600}}}, 25, 64),
    "scoped over flat": (
        {"size": {"longest_edge": 147_456}, "images_kwargs": {"size": {"longest_edge": 36_864}}},
        16,
        36,
    ),
}
OTHER_TOKENS = 17  # the template, the images' delimiters and the question


@pytest.fixture(scope="module")
def model():
    return VISION


@pytest.fixture(scope="module")
def servers(logs, plain_vision):
    by_flag = ("--mm-processor-kwargs", json.dumps(DEFAULTS))
    engines = {
        "flagged": Engine(VISION, logs / "flagged.log", TRUST, *by_flag),
        "wary": Engine(VISION, logs / "wary.log"),
    }
    with running(*engines.values()):
        yield engines | {"trusting": plain_vision}


def settings(engine, **more):
    models = {VISION.name: {"mm_processor_kwargs": DEFAULTS}}
    return {"backends": [{"url": engine.url}], "models": models, **more}


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "decoded"])
def router(request, tmp_path_factory, servers):
    given = settings(servers["trusting"], frontend_decoding=request.param)
    with configured_router(tmp_path_factory.mktemp("router"), given) as router:
        yield router


@pytest.fixture
def body(prompts):
    images = [painting(prompts.rng, size=(side, side)) for side in (64, 512)]
    return question([data_url(saved(image)) for image in images], "What is it?")


def test_overrides_work_as_with_the_engines_own_flag(router, servers, body):
    """The same images throughout, so that a cache that ignored the settings would show."""
    earlier = [score(servers["trusting"], body)]

    for name, (override, small, large) in OVERRIDES.items():
        asked = body | {"mm_processor_kwargs": override} if override else body
        cold, repeat = (score(router, asked).exact() for _ in range(2))

        assert cold.agrees_with(score(servers["flagged"], asked)), name
        assert cold.prompt_tokens == small + large + OTHER_TOKENS, name
        assert repeat.cached == whole_blocks(cold.prompt_tokens), name
        assert not any(map(cold.agrees_with, earlier)), name
        earlier.append(cold)


def test_responses_get_the_defaults(router, servers, connect, prompts):
    turn = [prompts.picture(), prompts.words(10)]
    override = {"mm_processor_kwargs": {"size": {"longest_edge": 36_864}}}
    routed, flagged = (
        connect(server).ask(RESPONSES, turn, **override) for server in (router, servers["flagged"])
    )

    assert (routed.exact().text, routed.prompt_tokens) == (flagged.text, flagged.prompt_tokens)
    unchanged = connect(servers["trusting"]).ask(RESPONSES, turn)
    assert unchanged.prompt_tokens - routed.prompt_tokens == 64 - 36


def test_messages_are_answered_with_a_warning(router, connect, prompts):
    connect(router).ask(MESSAGES, [prompts.picture(), prompts.words(10)]).exact()

    assert "cannot apply mm_processor_kwargs to /v1/messages" in router.log.read_text()


def test_an_engine_that_lacks_the_trust_flag_is_named_once(tmp_path, servers, body):
    with configured_router(tmp_path, settings(servers["wary"])) as router:
        replies = [fetch(router.url + CHAT, body) for _ in range(2)]
        score(router, question([], "Text needs no processor."))

    assert [(reply.status, TRUST.encode() in reply.body) for reply in replies] == [(400, True)] * 2
    (warning,) = [line for line in router.log.read_text().splitlines() if TRUST in line]
    assert servers["wary"].url in warning
