"""A form can steer an engine as a JSON body can."""

import json

import pytest

from router.protocol.errors import ApiError
from router.protocol.request import Caller
from router.routing.form import read_form
from tests.support.prompts import MODEL

PATH = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
STEERS = json.dumps({"kv_cache_report_mode": "full"})


def form(*fields):
    part = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    parts = [part.format(*field) for field in [("model", MODEL), *fields]]
    return "".join([*parts, "--edge--\r\n"]).encode()


@pytest.mark.parametrize("file_bytes", [10, 2 << 20])
async def test_fields_that_steer_engines_are_refused_in_a_form_too(
    start_backend, start_router, file_bytes
):
    backend = await start_backend()
    router = await start_router(backend)
    file = ("file", "x" * file_bytes)

    for extras in (STEERS, STEERS.replace("k", "\\u006b")):
        reply = await router.post(form(file, ("vllm_xargs", extras), file), PATH, FORM)
        assert reply.status == 400
        assert "kv_cache_report_mode" in reply.error
    assert backend.count("other") == 0

    for extras in ('{"other": 1}', ""):
        sent = form(file, ("vllm_xargs", extras), file)
        assert (await router.post(sent, PATH, FORM)).status == 200
        assert backend.seen("other")[-1].body == sent


async def test_the_field_is_found_once_wherever_the_body_is_cut():
    harmless, steering = (form(("vllm_xargs", extras)) for extras in ('{"a": 1}', STEERS))
    for cut in range(1, len(harmless)):
        for step in (1, 4, 40):
            spans = slice(cut), slice(cut, cut + step), slice(cut + step, None)
            await read_form(PATH, [harmless[span] for span in spans], Caller(0))
            with pytest.raises(ApiError, match="kv_cache_report_mode"):
                await read_form(PATH, [steering[span] for span in spans], Caller(0))


@pytest.mark.parametrize("values", [["{}", STEERS], [" " * 20_000 + STEERS]], ids=["twice", "long"])
async def test_a_field_that_cannot_be_checked_is_refused_unless_steering_is_allowed(values):
    body = form(*(("vllm_xargs", value) for value in values))
    with pytest.raises(ApiError, match="Send `vllm_xargs` once"):
        await read_form(PATH, [body], Caller(0))
    assert (await read_form(PATH, [body], Caller(0, may_steer_engines=True))).model == MODEL
