"""Encoders, prefillers and decoders."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.images import forms_of, image_file, image_part, parts_of, remember_images
from tests.support.prompts import (
    API_PATHS,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    chat,
    media_part,
    render,
    text_part,
    words,
)
from tests.support.replies import answer, hang, reset, stream
from tests.support.waiting import abandon, eventually, in_background

LONG = words(400)
TICKET = {"do_remote_prefill": True, "remote_block_ids": [[4, 5]], "remote_host": "p"}
GRID = {"image_grid_thw": [1, 2, 2]}
RED, BLUE = image_part(image_file(200)), image_part(image_file(10))


def adding(backend, fields_for):
    async def handler(seen):
        reply = await backend.as_usual(seen)
        if not isinstance(reply, web.Response) or reply.status != 200:
            return reply
        return web.json_response({**json.loads(reply.body), **fields_for(seen)})

    backend.always["generate"] = handler


@pytest.fixture
def start(start_backend, start_router):
    """`await start("encode", "combined")` gives the router, and then each backend."""

    async def start(*roles, entry=None, **settings):
        def embeddings(seen):
            [(_, identifier, _, _)] = render(seen.json).media
            return {"ec_transfer_params": {identifier: entry or {"metadata": GRID}}}

        backends = [await start_backend(events=role != "encode") for role in roles]
        for role, backend in zip(roles, backends, strict=True):
            backend.settings = {"role": role}
            if role == "encode":
                backend.caches = False
                adding(backend, embeddings)
            elif role == "prefill":
                adding(backend, lambda seen: {"kv_transfer_params": TICKET})
        return await start_router(*backends, mode="always", **settings), *backends

    return start


def asking(*parts, text="what"):
    return chat([*parts, text_part(words(20, text))])


@pytest.mark.parametrize("path", API_PATHS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_prefiller_computes_and_a_decoder_answers(start, path, streamed):
    router, prefiller, decoder = await start("prefill", "decode")
    body = body_for(
        path, LONG, stream=streamed, min_tokens=2, stream_options={"include_usage": True}
    )
    reply = await router.post(body, path)
    assert (reply.status, reply.backend) == (200, decoder.url)
    [first], [second] = prefiller.seen(), decoder.seen()
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    assert (first.json[limit], first.json["stream"]) == (1, False)
    assert first.json["kv_transfer_params"] == {"do_remote_decode": True}
    assert not {"min_tokens", "stream_options"} & first.json.keys()
    assert list(second.json.items()) == [*body.items(), ("kv_transfer_params", TICKET)]
    await router.drained()


async def test_stages_pair_up_although_their_fingerprints_differ(start):
    router, encoder, prefiller, decoder = await start("encode", "prefill", "decode")
    prefiller.template, decoder.template = "a", "b"
    ranks = router.inside.proxy.fleet.ranks
    await eventually(lambda: [rank.group.fingerprint for rank in ranks], [None, "rf1:a", "rf1:b"])
    reply = await router.post(chat([RED, text_part(LONG)]))
    assert (reply.backend, encoder.count(), prefiller.count()) == (decoder.url, 1, 1)


async def test_the_prefiller_is_chosen_by_cache_and_the_decoder_by_load(start):
    router, *backends = await start("prefill", "prefill", "decode", "decode")
    _, holder, *decoders = backends
    holder.store(chat(words(4000)))
    await router.applied(holder)
    gates = [decoder.hold("generate") for decoder in decoders]
    replies = []
    for number in range(4):
        body = chat(f"{words(4000)} {words(300, f'q{number}-')}")
        replies.append(asyncio.create_task(router.post(body)))
        await eventually(lambda: sum(one.count() for one in decoders), number + 1)
    assert [backend.count() for backend in backends] == [0, 4, 2, 2]
    for gate in gates:
        gate.set()
    assert {reply.predicted for reply in await asyncio.gather(*replies)} == {4000}


async def test_a_decoder_that_holds_nearly_all_needs_no_prefiller(start):
    router, prefiller, _, decoder = await start("prefill", "decode", "decode")
    decoder.store(chat(LONG))
    await router.applied(decoder)
    reply = await router.post(chat(LONG, "yes", "and"))
    assert (reply.backend, reply.predicted, prefiller.count()) == (decoder.url, 400, 0)
    await router.post(chat(LONG, "yes", words(300, "q")))
    assert prefiller.count() == 1


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (chat(LONG, n=2), "/v1/chat/completions"),
        (chat(LONG, prompt_logprobs=0), "/v1/chat/completions"),
        (chat(LONG, truncate_prompt_tokens=-1), "/v1/chat/completions"),
        ({"input": LONG, "truncation": "auto"}, RESPONSES),
        ({"prompt": [LONG, "two"]}, COMPLETIONS),
        ({"input": LONG, "background": True}, RESPONSES),
        ({"input": LONG, "tools": [{"type": "code_interpreter"}]}, RESPONSES),
        ({"input": LONG}, "/v1/embeddings"),
    ],
)
async def test_what_cannot_be_handed_over_goes_whole_to_a_decoder(start, body, path):
    router, prefiller, decoder = await start("prefill", "decode")
    assert (await router.post(body, path)).backend == decoder.url
    assert prefiller.count() == 0


@pytest.mark.parametrize("failure", [answer(500), reset, answer(200, {}), answer(200, b"?")])
async def test_a_failed_prefill_falls_back_to_the_whole_job(start, failure):
    router, prefiller, decoder = await start("prefill", "decode")
    prefiller.script("generate", failure)
    assert (await router.post(chat(LONG))).status == 200
    assert [seen.json for seen in decoder.seen()] == [chat(LONG)]
    assert await router.metric("stages_total", stage="prefill", outcome="failed") == 1
    await router.drained()


@pytest.mark.parametrize("failure", [answer(500), stream(b'data: {"error": {}}\n\n')])
async def test_a_failed_transfer_falls_back_to_the_whole_job(start, failure):
    router, _, decoder = await start("prefill", "decode")
    decoder.script("generate", failure)
    assert b"error" not in (await router.post(chat(LONG, stream=True))).body
    assert ["kv_transfer_params" in seen.json for seen in decoder.seen()] == [True, False]


@pytest.mark.parametrize("dead", [0, 1])
async def test_either_role_does_the_whole_job_when_the_other_is_gone(start, dead):
    router, *backends = await start("prefill", "decode")
    await backends[dead].stop()
    reply = await router.post(chat(LONG, max_tokens=9))
    assert (reply.status, reply.backend) == (200, backends[1 - dead].url)
    assert backends[1 - dead].seen()[-1].json == chat(LONG, max_tokens=9)


@pytest.mark.parametrize("stage", [0, 1, 2])
async def test_a_client_that_leaves_aborts_whichever_stage_it_is_in(start, stage):
    router, *backends = await start("encode", "prefill", "decode")
    backends[stage].script("generate", hang)
    client = asyncio.create_task(router.post(asking(RED)))
    await eventually(backends[stage].open)
    client.cancel()
    await eventually(lambda: backends[stage].seen()[0].outcome, "aborted")
    await router.drained()
    assert [backend.count() for backend in backends[stage + 1 :]] == [0] * (2 - stage)


async def test_items_are_encoded_in_parallel_and_video_stays_downstream(start):
    router, first, second, engine = await start("encode", "encode", "combined")
    gates = [encoder.hold("generate") for encoder in (first, second)]
    audio, video = media_part("AAAA", "audio"), media_part("BBBB", "video")
    body = {**asking(RED, video, audio, RED), "mm_processor_kwargs": {"z": 1, "a": 2}}
    reply = asyncio.create_task(router.post(body))
    await eventually(lambda: [one.count() for one in (first, second, engine)], [1, 1, 0])
    for gate in gates:
        gate.set()
    assert (await reply).backend == engine.url
    asked = first.seen() + second.seen()
    assert sorted(str(parts_of(seen)) for seen in asked) == sorted([str([RED]), str([audio])])
    assert {str(seen.json["mm_processor_kwargs"]) for seen in asked} == {"{'z': 1, 'a': 2}"}
    assert engine.seen()[0].json == body
    assert first.count("render") + second.count("render") == 0


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_images_of_the_other_apis_are_encoded_too(start, path):
    router, encoder, _ = await start("encode", "combined")
    url = RED["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    part = (
        {"type": "image", "source": source}
        if path == MESSAGES
        else {"type": "input_image", "image_url": url}
    )
    body = chat([part]) if path == MESSAGES else {"input": chat([part])["messages"]}
    assert (await router.post(body, path)).status == 200
    assert [parts_of(seen) for seen in encoder.seen()] == [[RED]]


async def test_a_hit_downstream_skips_the_encoder(start):
    router, encoder, _ = await start("encode", "combined")
    await router.post(asking(RED))
    await router.post(asking(RED, BLUE))
    await router.post(asking(text_part("other words first"), BLUE))
    assert [parts_of(seen) for seen in encoder.seen()] == [[RED], [BLUE]]


async def test_with_frontend_decoding_pixels_reach_only_the_encoder_and_only_once(start):
    router, *encoders, engine = await start("encode", "encode", "combined", frontend_decoding=True)
    for encoder in encoders:
        remember_images(encoder)
    for _ in range(2):
        await router.post(asking(RED))
    await engine.restart()
    await eventually(lambda: router.credit(engine, asking(RED)), 0)
    await router.post(asking(RED))
    assert sorted([forms_of(seen) for seen in one.seen()] for one in encoders) == [
        [],
        [["inline"], ["uuid"]],
    ]
    uuid = parts_of((encoders[0].seen() + encoders[1].seen())[0])[0]["uuid"]
    embeds = {"type": "image_embeds", "image_embeds": GRID, "uuid": uuid}
    assert [parts_of(seen) for seen in engine.seen()] == [[embeds]] * 3


async def test_every_item_that_an_encoder_has_lost_is_sent_again(start):
    router, encoder, engine = await start("encode", "combined", frontend_decoding=True)
    caches = remember_images(encoder)
    await router.post(asking(RED, BLUE))
    caches["generate"].clear()
    await engine.restart()
    await eventually(lambda: router.credit(engine, asking(RED, BLUE)), 0)
    await router.post(asking(RED, BLUE))
    assert sorted(map(forms_of, encoder.seen()[2:])) == [["inline"]] * 2 + [["uuid"]] * 2
    assert [part["type"] for part in parts_of(engine.seen()[-1])] == ["image_embeds"] * 2


async def test_a_grid_outlasts_an_encoder_hit_that_leaves_it_out(start):
    entry = {"metadata": GRID}
    router, _, engine = await start("encode", "combined", entry=entry, frontend_decoding=True)
    await router.post(asking(RED))
    entry["metadata"] = {}
    await engine.restart()
    await eventually(lambda: router.credit(engine, asking(RED)), 0)
    await router.post(asking(RED))
    assert parts_of(engine.seen()[-1])[0]["image_embeds"] == GRID


async def test_each_model_gets_its_own_grid_for_an_image(start_backend, start_router):
    engines, encoders = {}, []
    for model, side in (("one", 2), ("two", 4)):
        engines[model] = await start_backend(model=model)
        encoder = await start_backend(model=model, events=False)
        encoder.settings, encoder.caches = {"role": "encode"}, False
        entry = {"metadata": {"image_grid_thw": [1, side, side]}}
        adding(encoder, lambda seen, entry=entry: {"ec_transfer_params": {"name": entry}})
        encoders.append(encoder)
    router = await start_router(*engines.values(), *encoders, mode="always", frontend_decoding=True)
    for model in ("one", "two", "one"):
        await router.post(asking(RED) | {"model": model})
    assert [one.count() for one in encoders] == [1, 1]
    assert [parts_of(seen)[0]["image_embeds"] for seen in engines["one"].seen()] == [GRID] * 2


@pytest.mark.parametrize("roles", [("encode", "combined"), ("prefill", "decode")])
async def test_a_clients_own_embeddings_are_refused(start, roles):
    body = asking({"type": "image_embeds", "image_embeds": GRID, "uuid": "u"})
    router, *backends = await start(*roles)
    reply = await router.post(body)
    assert (reply.status, reply.json["error"]["param"]) == (400, "messages[0].content[0]")
    assert not any(one.count() + one.count("render") for one in backends)
    trusting, *_ = await start(*roles, allow_engine_fields=True)
    assert (await trusting.post(body)).status == 200


async def test_an_embeddings_address_is_passed_on_and_never_kept(start):
    entry = {"metadata": GRID, "peer_host": "e", "peer_port": 1}
    router, _, engine = await start("encode", "combined", entry=entry, frontend_decoding=True)
    for _ in range(2):
        await router.post(asking(RED))
    first, second = engine.seen()
    assert list(first.json["ec_transfer_params"].values()) == [entry]
    assert "ec_transfer_params" not in second.json
    assert forms_of(second) == ["inline"]


@pytest.mark.parametrize("failure", [answer(500), reset, answer(200, {})])
async def test_when_an_encoder_fails_the_engine_gets_all_the_pixels(start, failure):
    router, encoder, engine = await start("encode", "combined", frontend_decoding=True)
    encoder.script("generate", failure)
    assert (await router.post(asking(RED, BLUE))).status == 200
    assert [forms_of(seen) for seen in engine.seen()] == [["inline", "inline"]]


async def test_an_engine_that_takes_no_embeddings_gets_pixels(start, caplog):
    router, _, engine = await start("encode", "combined", frontend_decoding=True)
    engine.script(
        "generate", answer(400, {"error": {"message": "You must set `--enable-mm-embeds`"}})
    )
    assert (await router.post(asking(RED))).status == 200
    assert forms_of(engine.seen()[1]) == ["inline"]
    assert "--ec-transfer-config" in caplog.text


async def test_a_clients_uuid_never_becomes_a_path(start):
    router, encoder, engine = await start("encode", "combined")
    await router.post(asking({**RED, "uuid": "../../etc"}))
    names = {parts_of(one.seen()[0])[0]["uuid"] for one in (encoder, engine)}
    assert [name.isalnum() for name in names] == [True]


async def test_three_stages(start):
    router, encoder, prefiller, decoder = await start(
        "encode", "prefill", "decode", frontend_decoding=True
    )
    assert (await router.post(asking(RED))).backend == decoder.url
    assert forms_of(encoder.seen()[0]) == ["inline"]
    for engine in (prefiller, decoder):
        assert parts_of(engine.seen()[0])[0]["image_embeds"] == GRID
    assert decoder.seen()[0].json["kv_transfer_params"] == TICKET


async def test_encoders_alone_are_not_ready(start):
    router, encoder, engine = await start("encode", "combined")
    await engine.stop()
    assert (await router.post(chat())).status == 503
    assert (await router.get("/ready")).status == 503
    assert encoder.count() == 0


async def test_a_prompt_that_is_too_long_is_not_the_prefillers_fault(start):
    router, prefiller, decoder = await start("prefill", "decode")
    prefiller.always["generate"] = decoder.always["generate"] = answer(400)
    assert [(await router.post(chat(LONG))).status for _ in range(5)] == [400] * 5
    assert await router.metric("replies_total", outcome="backend_error") == 0
    assert await router.state(prefiller, "healthy")


async def test_a_burst_is_shared_by_decoders_of_nearly_equal_load(start):
    router, _, *decoders = await start("prefill", "decode", "decode")
    for decoder, usage in zip(decoders, (0.30, 0.33), strict=True):
        decoder.kv_usage = usage
        decoder.hold("generate")
        await eventually(lambda one=decoder: router.state(one, "engine"), _idle_at(usage))
    burst = in_background(router.post(chat(words(2000, f"p{n}-"))) for n in range(32))
    await eventually(lambda: sum(one.open() for one in decoders), 32)
    assert min(one.open() for one in decoders) >= 10
    await abandon(burst)


def _idle_at(kv_usage):
    return {"running": 0, "waiting": 0, "kv_usage": kv_usage}


async def test_the_warning_of_a_wrong_role_clears_when_it_is_cured(start):
    router, prefiller, _ = await start("prefill", "decode")
    working = prefiller.always.pop("generate")
    await router.post(chat(LONG))
    assert "hands no cache on" in " ".join(await router.state(prefiller, "warnings"))
    prefiller.always["generate"] = working
    await router.post(chat(words(400, "other")))
    assert await router.state(prefiller, "warnings") == []
