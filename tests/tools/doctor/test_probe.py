"""Events, replay, usage, and the cold and warm probe."""

from collections import deque

import pytest

from tests.support.events import Publisher
from tests.support.prompts import chat, words
from tests.support.replies import answer

BRIEFLY = {"events_s": 1.0}


async def test_the_probe_gives_predicted_and_actual_and_asks_for_one_token(start_backend, examine):
    backend = await start_backend()
    verdict = await examine(backend)
    assert "cold 0 predicted and 0 cached, warm 112 predicted and 112 cached" in verdict.text(
        "probe"
    )
    assert "an image, 160 tokens" in verdict.text("probe")
    assert [seen.json["max_tokens"] for seen in backend.seen()] == [1] * 4


async def test_an_engine_with_history_is_asked_to_replay_one_batch(start_backend, examine):
    backend = await start_backend()
    for number in range(50):
        backend.store(chat(words(40, f"old{number}-")))
    assert (await examine(backend)).problems() == {}
    assert backend.publisher.replays == [backend.publisher.sequence - 1]


async def test_each_rank_is_probed(start_backend, examine):
    backend = await start_backend(ranks=(2, 3))
    verdict = await examine(backend)
    probed = {one["subject"] for one in verdict.findings if one["check"] == "probe"}
    assert verdict.problems() == {}
    assert probed == {f"{backend.url} rank 2", f"{backend.url} rank 3"}


async def test_without_events_the_flag_is_given_and_history_predicts(start_backend, examine):
    verdict = await examine(await start_backend(events=False))
    assert verdict.problems() == {"events": "warning"}
    assert """--kv-events-config '{"enable_kv_cache_events": true""" in verdict.text("events")
    assert "warm 112 predicted and 112 cached" in verdict.text("probe")


async def test_event_ports_where_nothing_answers_fail(start_backend, examine):
    backend = await start_backend()
    await backend.publisher.stop()
    backend.publisher.send_frames = lambda frames: None
    verdict = await examine(backend, waits=BRIEFLY)
    assert verdict.problems() == {"events": "failure", "replay": "failure"}
    assert '"endpoint": "tcp://*:PORT"' in verdict.text("events")


async def test_another_engines_events_do_not_pass(start_backend, stack, examine):
    backend, other = await start_backend(), Publisher()
    other.start()
    stack.push_async_callback(other.stop)
    backend.always["sources"] = answer(200, {"0": other.source})
    verdict = await examine(backend, waits=BRIEFLY)
    assert verdict.problems() == {"events": "failure"}
    assert "announced none of its blocks" in verdict.text("events")


async def test_no_replay_is_a_warning(start_backend, examine):
    verdict = await examine(await start_backend(replay=None))
    assert verdict.problems() == {"replay": "warning"}
    assert '"replay_endpoint"' in verdict.text("replay")


async def test_a_replay_that_keeps_nothing_fails(start_backend, examine):
    backend = await start_backend()
    backend.publisher.history = deque(maxlen=0)
    assert (await examine(backend)).problems() == {"replay": "failure"}


async def test_replies_without_cached_tokens_are_a_warning(start_backend, examine):
    backend = await start_backend()
    backend.reports_cached_tokens = False
    verdict = await examine(backend)
    assert verdict.problems() == {"usage": "warning"}
    assert "--enable-prompt-tokens-details" in verdict.text("usage")
    assert "probe" not in verdict.passed(backend)


async def test_a_load_balancer_in_front_of_engines_fails_the_probe(start_backend, examine):
    front, behind = await start_backend(), await start_backend()
    front.script("generate", *[front.as_usual, behind.as_usual] * 2)
    verdict = await examine(front)
    assert verdict.problems() == {"probe": "failure"}
    assert "warm 112 predicted and 0 cached" in verdict.text("probe")
    assert "load balancer" in verdict.text("probe")


@pytest.mark.parametrize(
    ("refusal", "problems"),
    [("mock is not a multimodal model", {}), ("out of memory", {"probe": "failure"})],
)
async def test_only_a_text_model_may_refuse_the_image(start_backend, examine, refusal, problems):
    backend = await start_backend()
    refuse = answer(400, {"error": {"message": refusal}})

    async def text_only(seen):
        return await (refuse if b"image_url" in seen.body else backend.as_usual)(seen)

    backend.always.update(generate=text_only, render=text_only)
    assert (await examine(backend)).problems() == problems


async def test_a_base_model_is_probed_with_a_completion(start_backend, examine):
    backend = await start_backend()
    refuse = answer(400, {"error": {"message": "you must provide a chat template"}})

    async def completions_only(seen):
        return await (backend.as_usual if "prompt" in seen.json else refuse)(seen)

    backend.always.update(generate=completions_only, render=completions_only)
    verdict = await examine(backend)
    assert verdict.problems() == {"render": "warning"}
    assert "--chat-template" in verdict.text("render")
    assert "probe" in verdict.passed(backend)
