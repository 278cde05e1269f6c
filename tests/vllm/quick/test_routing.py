"""Repeats reach the holder, predictions are exact, and answers are the engine's own."""

import json

import pytest

from tests.vllm.checks import wait_for_credit, whole_blocks
from tests.vllm.harness.process import fetch
from tests.vllm.prompts import APIS, CHAT, IMAGE_APIS

COLOUR = " What colour is the image? Answer with one word."
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def other_than(url, engines):
    (other,) = [engine for engine in engines if engine.url != url]
    return other


def image_offset(engine, api, body):
    rendered = fetch(f"{engine.url}{api}/render", json.loads(body) | {"mm_payload": "none"})
    return rendered.json()["features"]["mm_placeholders"]["image"][0]["offset"]


@streamed_or_not
@pytest.mark.parametrize("api", APIS)
def test_text(client, connect, engines, prompts, api, stream):
    question = prompts.words(120) + ". The capital of France is"

    cold = client.ask(api, question, stream=stream).exact()
    assert cold.cached == 0
    assert cold.text.strip()

    for _ in range(2):
        repeat = client.ask(api, question, stream=stream).exact()
        assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))
        assert repeat.text == cold.text

    direct = connect(other_than(cold.backend, engines)).ask(api, question, stream=stream)
    assert (direct.cached, direct.text, direct.finish) == (0, cold.text, cold.finish)


@streamed_or_not
@pytest.mark.parametrize("api", IMAGE_APIS)
def test_images(client, connect, engines, prompts, api, stream):
    preamble = prompts.words(100)
    red, blue = ([preamble, prompts.picture(colour), COLOUR] for colour in ("red", "blue"))

    cold = client.ask(api, red, stream=stream).exact()
    assert cold.cached == 0
    assert "red" in cold.text.lower()

    repeat = client.ask(api, red, stream=stream).exact()
    assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))
    assert repeat.text == cold.text

    # The same tokens throughout: only the image's hash tells these two apart.
    swapped = client.ask(api, blue, stream=stream).exact()
    before_image = image_offset(engines[0], api, swapped.sent) // 32 * 32
    assert swapped.prompt_tokens == cold.prompt_tokens
    assert (swapped.backend, swapped.cached) == (cold.backend, before_image)
    assert 0 < before_image < repeat.cached
    assert "blue" in swapped.text.lower()

    direct = connect(other_than(cold.backend, engines)).ask(api, red, stream=stream)
    assert (direct.cached, direct.text, direct.finish) == (0, cold.text, cold.finish)


@pytest.mark.parametrize("api", APIS)
def test_text_finds_a_holder_that_the_router_never_chose(
    router, client, connect, engines, prompts, api
):
    for holder in engines:
        question = prompts.words(120)
        seeded = connect(holder).ask(api, question)
        held = whole_blocks(seeded.prompt_tokens)
        credit = {holder.url: held, other_than(holder.url, engines).url: 0}
        wait_for_credit(router, api, seeded.sent, credit)

        routed = client.ask(api, question).exact()
        assert (routed.backend, routed.cached) == (holder.url, held)


def test_each_image_finds_its_own_holder_on_every_api(router, client, connect, engines, prompts):
    preamble = prompts.words(40)
    questions = {engine: [preamble, prompts.picture(), COLOUR] for engine in engines}
    seeded = {engine: connect(engine).ask(CHAT, questions[engine]) for engine in engines}

    for holder, answer in seeded.items():
        held = whole_blocks(answer.prompt_tokens)
        before_image = image_offset(holder, CHAT, answer.sent) // 32 * 32
        credit = {holder.url: held, other_than(holder.url, engines).url: before_image}
        wait_for_credit(router, CHAT, answer.sent, credit)
        for api in IMAGE_APIS:
            routed = client.ask(api, questions[holder]).exact()
            assert (routed.backend, routed.cached) == (holder.url, held)


def test_default_settings_send_repeats_to_the_holder(start_router, connect, engines, prompts):
    client = connect(start_router(*engines, mode=None))
    questions = [(api, prompts.words(120)) for api in APIS]
    questions.append((CHAT, [prompts.picture(), prompts.words(40)]))
    first = [client.ask(*question) for question in questions]

    # Backwards, so that taking turns would not pass.
    for question, cold in reversed(list(zip(questions, first, strict=True))):
        repeat = client.ask(*question)
        assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))
