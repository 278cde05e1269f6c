"""The four generation APIs: what is predicted, and what the engine and the renderer get."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.support.prompts import (
    API_PATHS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    MODEL,
    RESPONSES,
    body_for,
    chat,
    media_part,
    text_part,
    words,
)
from tests.support.replies import answer
from tests.support.waiting import eventually, in_background

P = words(100)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", API_PATHS)
async def test_a_repeat_reaches_the_holder_and_its_hit_is_predicted_exactly(
    start_engine, start_router, path, streamed
):
    router = await start_router(await start_engine(), await start_engine())
    body = body_for(path, words(200), stream=streamed)
    if streamed and path in (CHAT, COMPLETIONS):
        body["stream_options"] = {"include_usage": True}

    first, second = await router.post(body, path), await router.post(body, path)

    assert (first.status, first.predicted, first.basis) == (200, 0, "exact")
    assert (second.status, second.backend, second.basis) == (200, first.backend, "exact")
    assert second.predicted >= 192
    assert await router.metric("verified_actual_cached_tokens_total") == second.predicted
    assert await router.metric("predictions_matched_total", basis="exact") == 2
    await router.drained()


async def test_the_same_text_with_another_image_is_credited_up_to_the_image(
    start_engine, start_router
):
    def ask(colour):
        file = io.BytesIO()
        Image.new("RGB", (256, 256), colour).save(file, "PNG")
        image = media_part(base64.b64encode(file.getvalue()).decode())
        return chat([text_part(P), image, text_part(P)], max_tokens=1)

    router = await start_router(await start_engine(), await start_engine(), mode="always")

    replies = [await router.post(ask(colour)) for colour in ("red", "red", "blue")]

    actual = [reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert [reply.predicted for reply in replies] == actual
    assert actual[1] > 256
    assert actual[2] == 96


async def test_predictions_stay_exact_while_the_engine_evicts(start_engine, start_router):
    engine = await start_engine(num_gpu_blocks=20)
    router = await start_router(engine, mode="always")
    hits = []
    for seed in "abacabdcda":
        reply = await router.post(chat(words(100, seed), max_tokens=1))
        hits.append(reply.json["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert reply.predicted == hits[-1]
        await eventually(lambda: router.metric("event_batches_total"), engine.publisher._sequence)
    assert hits[2] == 96
    assert hits[-1] < 96


@pytest.mark.parametrize("path", API_PATHS)
async def test_the_engine_gets_the_clients_bytes_and_the_renderer_their_key_order(
    start_backend, start_router, path
):
    backend, renderer = await start_backend(), await start_backend()
    router = await start_router(backend, renderers=[renderer], mode="always")
    tools = [{"name": "f", "parameters": {"z": {"type": "string"}, "a": {"type": "number"}}}]
    body = {"tools": tools, "mm_payload": "full", **body_for(path, "caf\u00e9 \U0001f600")}
    sent = b" " + json.dumps(body, indent=3, ensure_ascii=False).encode() + b"\n"

    await router.post(sent, path, {"Authorization": "Bearer theirs", "X-Session-ID": "s"})

    (generated,), (rendered,) = backend.seen(), renderer.seen("render")
    assert (generated.path, generated.body) == (path, sent)
    assert rendered.path == f"{path}/render"
    assert rendered.json == {**body, "return_mm_kwargs": False, "mm_payload": "none"}
    assert list(rendered.json["tools"][0]["parameters"]) == ["z", "a"]
    for seen in (generated, rendered):
        assert seen.headers["Authorization"] == "Bearer theirs"
        assert seen.headers["X-Session-ID"] == "s"
    assert (backend.count("render"), renderer.count(), backend.count("other")) == (0, 0, 0)


async def test_render_servers_share_the_renders(start_backend, start_router):
    renderers = [await start_backend(), await start_backend()]
    router = await start_router(await start_backend(), renderers=renderers, mode="always")
    for number in range(10):
        await router.post(chat(f"question {number}"))
    assert [renderer.count("render") for renderer in renderers] == [5, 5]


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_a_messages_conversation_stays_put_though_its_billing_header_changes(
    start_backend, start_router, mode
):
    def turn(number, *contents):
        billing = text_part(f"x-anthropic-billing-header: cch={number}")
        tools = [{"name": "look", "input_schema": {"type": "object"}}]
        return chat(
            *contents,
            system=[billing, text_part(words(200, "rule"))],
            tools=tools,
            output_config={"effort": "high"},
            max_tokens=2,
        )

    router = await start_router(*[await start_backend() for _ in range(3)], mode=mode)

    first = await router.post(turn(1, P), MESSAGES)
    second = await router.post(turn(2, P, "Yes.", "Why?"), MESSAGES)

    assert second.backend == first.backend
    assert second.json["usage"]["cache_read_input_tokens"] >= second.predicted >= 256


@pytest.mark.parametrize("given", [P, [{"role": "user", "content": P}]], ids=["string", "items"])
async def test_responses_input_is_credited_in_either_form(start_engine, start_router, given):
    router = await start_router(await start_engine(), await start_engine())
    first = await router.post(body_for(RESPONSES, given), RESPONSES)
    second = await router.post(body_for(RESPONSES, given), RESPONSES)
    assert (second.backend, second.predicted) == (first.backend, 96)


@pytest.mark.parametrize(
    "prompt",
    [P, [P, "short"], list(range(10, 110)), [list(range(10, 110)), [7, 8]]],
    ids=["string", "strings", "tokens", "token lists"],
)
async def test_every_form_of_prompt_is_answered_and_credited(start_engine, start_router, prompt):
    router = await start_router(await start_engine(), await start_engine())
    first = await router.post(body_for(COMPLETIONS, prompt), COMPLETIONS)
    second = await router.post(body_for(COMPLETIONS, prompt), COMPLETIONS)
    assert (first.status, second.status) == (200, 200)
    assert (second.backend, second.predicted) == (first.backend, 96)


async def test_a_salt_is_credited_only_with_its_own_blocks(start_backend, start_router):
    backend = await start_backend()
    backend.store(chat(P, cache_salt="s1"))
    router = await start_router(backend)
    salts = {"s1": 96, "s2": 0, None: 0}
    assert {salt: await router.credit(backend, chat(P, cache_salt=salt)) for salt in salts} == salts


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
async def test_media_goes_to_the_backend_that_holds_that_very_item(
    start_backend, start_router, modality
):
    def ask(content):
        return chat([text_part(words(40)), media_part(content, modality), text_part(words(200))])

    a, b = await start_backend(), await start_backend()
    a.store(ask("XXXX"))
    b.store(ask("YYYY"))
    router = await start_router(a, b, mode="always")

    x, y, z = [await router.post(ask(content)) for content in ("XXXX", "YYYY", "ZZZZ")]

    assert (x.backend, x.predicted, y.backend, y.predicted) == (a.url, 256, b.url, 256)
    assert z.predicted == 32


async def test_two_items_in_one_block_are_both_part_of_its_key(start_backend, start_router):
    def ask(first, second):
        parts = [text_part(words(8)), media_part(first), media_part(second, "audio"), text_part(P)]
        return chat(parts)

    backend = await start_backend()
    backend.store(ask("XXXX", "YYYY"))
    router = await start_router(backend)
    assert await router.credit(backend, ask("XXXX", "YYYY")) == 160
    assert await router.credit(backend, ask("XXXX", "ZZZZ")) == 32
    assert await router.credit(backend, ask("ZZZZ", "YYYY")) == 0


async def test_the_last_token_is_never_credited(start_backend, start_router):
    backend = await start_backend()
    backend.store(chat(P))
    router = await start_router(backend)
    assert [await router.credit(backend, chat(words(n))) for n in (64, 65)] == [48, 64]


async def test_a_request_that_skips_the_cache_gets_no_credit(start_backend, start_router):
    backend = await start_backend()
    backend.store(chat(P))
    router = await start_router(backend)
    skipping = {"sampling_params": {"skip_reading_prefix_cache": True}}
    backend.script("render", answer(200, {**backend.render(chat(P)).reply(), **skipping}))
    assert [await router.credit(backend, chat(P)) for _ in range(2)] == [0, 96]


async def test_a_prompt_just_dispatched_counts_as_held_until_its_request_fails(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    gate = backend.hold("generate")
    backend.script("generate", answer(400))
    (reply,) = in_background([router.post(chat(P))])
    await eventually(backend.open)
    assert await router.credit(backend, chat(P)) == 96
    gate.set()
    assert (await reply).status == 400
    assert await router.credit(backend, chat(P)) == 0


async def test_a_request_without_a_model_goes_to_any_backend(start_backend, start_router):
    router = await start_router(await start_backend())
    body = {name: value for name, value in chat().items() if value != MODEL}
    assert (await router.post(body)).status == 200


async def test_one_setting_turns_the_reply_headers_off(start_backend, start_router):
    router = await start_router(await start_backend(), reply_headers=False)
    reply = await router.post(chat())
    assert reply.status == 200
    assert not [name for name in reply.headers if "warmroute" in name.lower()]


async def test_requests_with_one_request_id_share_no_state(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    gates = [a.hold("generate"), b.hold("generate")]
    headers = {"X-Request-Id": "same"}
    replies = in_background(router.post(chat(f"question {n}"), CHAT, headers) for n in range(6))
    await eventually(lambda: a.open() + b.open(), 6)
    assert await router.metric("in_flight") == 6
    assert {seen.headers["X-Request-Id"] for seen in a.seen() + b.seen()} == {"same"}
    for gate in gates:
        gate.set()
    assert [(await reply).status for reply in replies] == [200] * 6
    await router.drained()
