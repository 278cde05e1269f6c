"""Rendering is for routing only: engines get the client's bytes, and answer as without it."""

import openai
import pytest

from tests.vllm.harness.process import fetch
from tests.vllm.prompts import APIS, CHAT, IMAGE_APIS, prompt_fields

DESCRIBE = "What colour is the image?"


def posts_since(engines, marks):
    return [
        post
        for engine, mark in zip(engines, marks, strict=True)
        for post in engine.posts_received()[mark:]
    ]


def test_engines_generate_only_from_the_bytes_that_clients_sent(client, engines, prompts):
    marks = [len(engine.posts_received()) for engine in engines]
    picture = [prompts.picture(), DESCRIBE]
    questions = [(api, prompts.words(40)) for api in APIS] + [(api, picture) for api in IMAGE_APIS]

    sent = [
        (api, client.ask(api, question, stream=stream).exact().sent)
        for api, question in questions
        for stream in (False, True)
    ]

    received = posts_since(engines, marks)
    renders = [post for post in received if post[0].endswith("/render")]
    assert {path for path, _ in renders} == {f"{api}/render" for api in APIS}
    assert sorted(post for post in received if post not in renders) == sorted(sent)


@pytest.mark.parametrize(
    "path", ["/inference/v1/generate", "/v1/chat/completions/render", "/reset_prefix_cache"]
)
def test_engine_only_routes_are_out_of_a_clients_reach(router, engines, model, path):
    marks = [len(engine.posts_received()) for engine in engines]

    reply = fetch(router.url + path, {"model": model.name, "token_ids": [1, 2, 3]})

    assert reply.status == 404
    assert path not in dict(posts_since(engines, marks))


@pytest.mark.parametrize("api", IMAGE_APIS)
def test_rendering_an_image_first_does_not_change_the_answer(
    start_router, connect, engines, prompts, api
):
    rendering, untouched = engines
    question = [prompts.picture("green"), DESCRIBE]
    expected = connect(untouched).ask(api, question, max_tokens=8)
    router = start_router(rendering)
    mark = len(rendering.posts_received())

    router.explain(api, expected.sent)
    answer = connect(router).ask(api, question, max_tokens=8).exact()

    paths = [path for path, _ in rendering.posts_received()[mark:]]
    assert paths.index(f"{api}/render") < paths.index(api)
    assert (answer.cached, answer.text, answer.finish) == (0, expected.text, expected.finish)
    assert "green" in answer.text.lower()


@pytest.mark.parametrize(
    ("refused", "api", "stream"),
    [(False, CHAT, False), (True, CHAT, False), *((True, api, True) for api in IMAGE_APIS)],
)
def test_an_image_that_was_rendered_or_refused_but_never_served_works_on_both_engines(
    start_router, connect, engines, model, prompts, refused, api, stream
):
    """vLLM 0.32 counts a refused request's image as sent to its core, and fails its next use."""
    picture = prompts.picture("yellow")
    router = start_router(engines[0])
    if refused:
        with pytest.raises(openai.BadRequestError, match="length"):
            connect(router).ask(CHAT, [picture, prompts.words(2020)])
    else:
        router.explain(CHAT, {"model": model.name, **prompt_fields(CHAT, [[picture, DESCRIBE]])})

    for server in (router, engines[1]):
        answer = connect(server).ask(api, [picture, DESCRIBE], max_tokens=8, stream=stream)
        assert answer.finish in ("stop", "end_turn", "completed")
        assert "yellow" in answer.text.lower()
