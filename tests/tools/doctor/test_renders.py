"""Render routes, and whether renderers and engines agree."""

import pytest
from aiohttp import web

from tests.support.prompts import MODEL, render
from tests.support.replies import answer


def other_hashes(body):
    rendered = render(body)
    rendered.media = [(kind, f"other-{name}", *place) for kind, name, *place in rendered.media]
    return rendered


def other_template(body):
    return render({**body, "system": "be brief"} if "prompt" not in body else body)


def other_tokenizer(body):
    rendered = render(body)
    rendered.tokens = [token + 1 for token in rendered.tokens]
    return rendered


def other_pixel_limit(body):
    is_large = len(body.get("messages", [{}])[0].get("content", "")) == 1
    return render(body, media_tokens=64) if is_large else render(body)


@pytest.mark.parametrize(("routes", "level"), [(set(), "content"), ({"tokenize"}, "tokenize")])
async def test_an_engine_without_render_is_told_its_level(start_backend, examine, routes, level):
    bare, able = await start_backend(), await start_backend()
    bare.layout_routes = routes
    bare.always["other"] = answer(404)
    alone = await examine(bare)
    assert alone.problems() == {"render": "warning"}
    assert f"(level: {level})" in alone.text("render")
    assert "--enable-scale-out" in alone.text("render")
    assert (await examine(bare, able)).problems() == {"render": "warning"}
    assert (await examine(bare, renderers=[able])).problems() == {}


async def test_an_engine_that_only_tokenizes_is_not_failed_for_its_images(start_backend, examine):
    bare = await start_backend()
    bare.layout_routes = {"tokenize"}
    disabled = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out"
    bare.always["render"] = answer(403, {"error": {"message": disabled}})
    assert (await examine(bare)).problems() == {"render": "warning"}


@pytest.mark.parametrize("tensor", ["AAAA", "A" * (17 << 20)], ids=["small", "over the limit"])
async def test_a_renderer_that_ignores_the_flag_fails(start_backend, examine, tensor):
    backend = await start_backend()

    async def with_tensors(seen):
        assert seen.json["mm_payload"] == "none"
        if b"image_url" not in seen.body:
            return await backend.as_usual(seen)
        reply = render(seen.json).reply()
        reply["features"]["kwargs_data"] = {"image": [tensor]}
        return web.json_response(reply)

    backend.always["render"] = with_tensors
    assert (await examine(backend)).problems() == {"tensors": "failure"}


@pytest.mark.parametrize(
    ("rendering", "check", "flag"),
    [
        (other_hashes, "media-hashes", "--mm-hasher-algorithm"),
        (other_template, "tokens", "--chat-template"),
        (other_tokenizer, "tokens", "--tokenizer-mode"),
        (other_pixel_limit, "tokens", "--mm-processor-kwargs"),
    ],
)
async def test_the_odd_engine_out_gets_the_finding(start_backend, examine, rendering, check, flag):
    odd, *usual = [await start_backend() for _ in range(3)]
    odd.render = rendering
    verdict = await examine(odd, *usual)
    assert verdict.problems(odd)[check] == "failure"
    assert flag in verdict.text(check, odd)
    assert [verdict.problems(one) for one in usual] == [{}, {}]


@pytest.mark.parametrize(
    ("rendering", "check"), [(other_hashes, "media-hashes"), (other_tokenizer, "tokens")]
)
async def test_an_engine_that_cannot_render_is_compared_by_its_events(
    start_backend, examine, rendering, check
):
    engine, renderer = await start_backend(), await start_backend()
    engine.always["render"], renderer.render = answer(403), rendering
    verdict = await examine(engine, renderers=[renderer])
    assert verdict.problems() == {check: "failure", "probe": "failure"}
    assert "warm 0 predicted and 144 cached" in verdict.text("probe")


async def test_a_fingerprint_that_differs_is_named(start_backend, examine):
    engine, renderer = await start_backend(), await start_backend()
    engine.template, renderer.template = "a", "b"
    verdict = await examine(engine, renderers=[renderer])
    assert verdict.problems() == {"version": "warning"}
    assert "in chat_template, so it does not render" in verdict.text("version", renderer)


@pytest.mark.parametrize("difference", [{"version": "0.32.0"}, {"root": "/models/mock"}])
async def test_a_renderer_of_another_version_or_path_fails(start_backend, examine, difference):
    engine, renderer = await start_backend(), await start_backend(**difference)
    renderer.render = other_hashes
    verdict = await examine(engine, renderers=[renderer])
    assert verdict.problems(renderer) == {"version": "failure"}
    assert "vLLM 0.35.0, as: vllm launch render mock" in verdict.text("version", renderer)
    assert verdict.problems(engine) == {"version": "warning", "media-hashes": "failure"}


async def test_with_its_render_servers_down_an_engine_does_not_stand_in(start_backend, examine):
    engine, renderer = await start_backend(), await start_backend()
    await renderer.stop()
    verdict = await examine(engine, renderers=[renderer])
    assert verdict.problems(renderer) == {"reach": "failure"}
    assert verdict.problems(engine) == {"version": "warning"}


async def test_an_engine_that_refuses_the_routers_processor_settings_fails(start_backend, examine):
    wary, trusting = await start_backend(), await start_backend()
    wary.script("generate", answer(400, {"error": {"message": "--trust-request-mm-kwargs"}}))
    models = {MODEL: {"mm_processor_kwargs": {"max_pixels": 65536}}}
    verdict = await examine(wary, trusting, models=models)
    assert verdict.problems() == verdict.problems(wary) == {"trust": "failure"}
    assert (await examine(trusting, models=models)).problems() == {}
    assert trusting.seen()[-1].json["mm_processor_kwargs"] == {"max_pixels": 65536}
