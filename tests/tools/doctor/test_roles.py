"""Encoders, prefillers and decoders. tests/vllm/full/test_doctor.py has real ones."""

import pytest
from aiohttp import web

from tests.support.prompts import render
from tests.support.replies import answer


@pytest.fixture
def start(start_backend):
    async def start_with(role, **settings):
        backend = await start_backend()
        backend.settings = {"role": role, **settings}
        return backend

    return start_with


def hand_on_caches(prefiller):
    async def generate(seen):
        if "kv_transfer_params" in seen.json:
            return web.json_response({"kv_transfer_params": {"remote_block_ids": [1]}})
        return await prefiller.as_usual(seen)

    prefiller.always["generate"] = generate


def count_transfers(decoder, tokens_each):
    async def metrics(seen):
        tokens = tokens_each * sum("kv_transfer_params" in one.json for one in decoder.seen())
        line = f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {tokens}.0\n'
        return web.Response(text=(await decoder.as_usual(seen)).text + line)

    decoder.always["metrics"] = metrics


@pytest.mark.parametrize(("tokens", "problems"), [(128, {}), (0, {"role": "failure"})])
async def test_a_decoder_must_receive_the_cache(start, examine, tokens, problems):
    prefiller, decoder = await start("prefill"), await start("decode")
    hand_on_caches(prefiller)
    count_transfers(decoder, tokens)
    verdict = await examine(prefiller, decoder, waits={"events_s": 1.0})
    assert (verdict.problems(prefiller), verdict.problems(decoder)) == ({}, problems)
    assert ("role" in verdict.passed(decoder)) == bool(tokens)


async def test_a_prefiller_must_hand_its_cache_on(start, examine):
    prefiller = await start("prefill")
    verdict = await examine(prefiller, await start("decode"))
    assert verdict.problems() == verdict.problems(prefiller) == {"role": "failure"}
    assert "--kv-transfer-config" in verdict.text("role")


async def test_a_role_needs_its_partner(start, examine):
    verdict = await examine(await start("prefill"), await start("combined"))
    assert "no decode backend" in verdict.text("role")


@pytest.mark.parametrize(
    ("prefix", "cure"), [("", None), ("other-", "--mm-hasher-algorithm"), (None, "ec_producer")]
)
async def test_an_encoder_must_save_under_the_name_that_others_use(start, examine, prefix, cure):
    encoder = await start("encode")

    async def encode(seen):
        [(_, name, _, _)] = render(seen.json).media
        saved = None if prefix is None else {prefix + name: {}}
        return await answer(200, {"ec_transfer_params": saved})(seen)

    encoder.always["generate"] = encode
    verdict = await examine(encoder, await start("combined"))
    assert verdict.problems() == ({"role": "failure"} if cure else {})
    assert (cure or "hands the embedding on") in verdict.text("role", encoder)


async def test_encoder_events_must_be_where_the_settings_say(start, start_backend, examine):
    publisher = (await start_backend()).publisher
    backend = await start("combined", ec_events=publisher.source["endpoint"])
    assert (await examine(backend)).problems() == {}
    await publisher.stop()
    assert "--ec-events-config" in (await examine(backend, waits={"events_s": 0.2})).text("events")
