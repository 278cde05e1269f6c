"""When a request waits for a render, and when it does not."""

import asyncio

import pytest

from router.layout import resolver
from tests.support.prompts import (
    API_PATHS,
    COMPLETIONS,
    MODEL,
    body_for,
    chat,
    media_part,
    render,
    text_part,
    words,
)
from tests.support.waiting import eventually

LONG = words(400)


def by_url(name):
    return {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:9/{name}"}}


@pytest.mark.parametrize("path", API_PATHS)
async def test_a_repeat_needs_no_render_whatever_its_sampling(start_fleet, path):
    router, renderer, _ = await start_fleet()
    first = await router.post(body_for(path, LONG), path)
    again = await router.post(body_for(path, LONG, temperature=0.2, top_p=0.5), path)
    assert (again.backend, again.predicted, again.basis) == (first.backend, 384, "exact")
    assert renderer.count("render") == 1


async def test_always_renders_every_request(start_fleet):
    router, renderer, _ = await start_fleet(mode="always")
    bodies = [chat(LONG), chat(LONG), chat(LONG, "yes", "more")]
    assert [(await router.post(body)).basis for body in bodies] == ["exact"] * 3
    assert renderer.count("render") == 3


async def test_render_gets_the_clients_bytes_and_no_tensors_are_asked_for(start_fleet):
    router, renderer, backends = await start_fleet()
    body = b'{"tools":[{"z":1,"a":2}], "mm_payload":"tensors","messages":[{"content":"hi"}] }\n'
    await router.post(body)
    [rendered] = renderer.seen("render")
    assert rendered.body == (
        b'{"tools":[{"z":1,"a":2}],"mm_payload":"none","messages":[{"content":"hi"}],'
        b'"return_mm_kwargs":false}'
    )
    assert [seen.body for backend in backends for seen in backend.seen()] == [body]


async def test_identical_renders_in_flight_are_shared(start_fleet):
    router, renderer, _ = await start_fleet()
    gate = renderer.hold("render")
    replies = asyncio.gather(*(router.post(chat(LONG, seed=seed)) for seed in range(5)))
    await eventually(lambda: router.metric("open_requests"), 5)
    gate.set()
    assert {reply.basis for reply in await replies} == {"exact"}
    assert renderer.count("render") == 1


async def test_a_shared_render_outlives_the_client_that_began_it(start_fleet):
    router, renderer, _ = await start_fleet()
    gate = renderer.hold("render")
    leaver = asyncio.create_task(router.post(chat(LONG)))
    await eventually(lambda: renderer.count("render"))
    stayer = asyncio.create_task(router.post(chat(LONG)))
    await eventually(lambda: router.metric("open_requests"), 2)
    leaver.cancel()
    await eventually(lambda: router.metric("open_requests"), 1)
    gate.set()
    assert (await stayer).basis == "exact"


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (chat(LONG), chat(LONG, words(60, "a"), words(40, "q")), 400),
        (chat(f"{LONG} why"), chat(f"{LONG} {words(40, 'q')}"), 400),
        (
            chat([media_part("AAAA"), media_part("BBBB"), text_part("what")]),
            chat([media_part("AAAA"), media_part("BBBB"), text_part(words(12, "q"))]),
            64,
        ),
    ],
    ids=["next turn", "same document", "same images"],
)
async def test_an_extension_is_routed_at_once_and_rendered_behind(
    start_fleet, first, second, shared
):
    router, renderer, _ = await start_fleet()
    holder = (await router.post(first)).backend
    gate = renderer.hold("render")
    reply = await router.post(second)
    assert (reply.backend, reply.basis) == (holder, "estimated")
    assert 0.85 * shared <= reply.predicted <= shared
    gate.set()
    await eventually(lambda: router.metric("background_renders_total", outcome="done"), 1)
    assert (await router.post(second)).basis == "exact"


async def test_a_small_addition_is_not_rendered(start_fleet):
    router, renderer, _ = await start_fleet()
    await router.post(chat(words(4000)))
    assert (await router.post(chat(words(4000), "yes", "and"))).basis == "estimated"
    await router.drained()
    assert await router.metric("background_renders_total") == 0
    assert renderer.count("render") == 1


async def test_another_image_under_the_same_text_is_no_extension(start_fleet):
    router, *_ = await start_fleet()
    await router.post(chat([media_part("AAAA"), text_part(LONG)]))
    reply = await router.post(chat([media_part("BBBB"), text_part(LONG)]))
    assert (reply.predicted, reply.basis) == (0, "exact")


async def test_a_conversation_stays_put_when_the_template_rewrites_earlier_turns(start_fleet):
    def without_old_thoughts(body):
        turns = body["messages"]
        kept = [turn for turn in turns[:-2] if turn["role"] == "user"] + turns[-2:]
        return render({"messages": kept})

    router, renderer, backends = await start_fleet()
    for server in (renderer, *backends):
        server.render = without_old_thoughts
    turns = [words(400, "doc")]
    holder = (await router.post(chat(*turns))).backend
    for turn in range(20):
        turns += [words(150, f"t{turn}-"), words(30, f"q{turn}-")]
        reply = await router.post(chat(*turns))
        assert (reply.backend, reply.basis) == (holder, "estimated")
        await eventually(lambda: renderer.open("render"), 0)
    assert await router.metric("prediction_mismatches_total", cause="phantom") == 0
    assert (await router.explain(chat(*turns)))["chosen"] == holder


async def test_one_candidate_needs_no_render_but_a_sample_is_checked(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    for number in range(resolver.SAMPLE_EVERY):
        assert backend.count("render") == 0
        assert (await router.post(chat(f"{LONG} p{number}"))).predicted == 0
        await router.applied(backend)

    async def predicted_tokens():
        return (await router.admin("/state")).json["totals"]["verified"]["predicted_cached_tokens"]

    await eventually(predicted_tokens, 400)
    assert backend.count("render") == 1


async def test_a_sample_of_repeats_is_rendered_again(start_fleet):
    router, renderer, _ = await start_fleet()
    for _ in range(resolver.SAMPLE_EVERY):
        await router.post(chat(LONG))
    await eventually(lambda: router.metric("background_renders_total", outcome="done"), 1)
    assert renderer.count("render") == 2


async def test_token_ids_need_no_render(start_fleet):
    router, renderer, _ = await start_fleet()
    body = {"model": MODEL, "prompt": list(range(1, 101))}
    first, again = [await router.post(body, COMPLETIONS) for _ in range(2)]
    assert (again.backend, again.predicted, again.basis) == (first.backend, 96, "exact")
    assert renderer.count("render") == 0


async def test_no_wait_where_the_gain_is_below_the_renders_cost(start_fleet, prefill_cost):
    router, renderer, _ = await start_fleet()
    await router.post(chat("measure the cost"))
    prefill_cost["token_s"] = 1e-12
    gate = renderer.hold("render")
    assert (await router.post(chat(LONG))).basis == "estimated"
    gate.set()
    await eventually(lambda: router.metric("background_renders_total", outcome="done"), 1)


async def test_a_turn_that_overtakes_the_last_ones_render_waits_for_that(start_fleet, prefill_cost):
    router, renderer, _ = await start_fleet()
    await router.post(chat("measure the cost"))
    prefill_cost["token_s"] = 1e-12
    gate = renderer.hold("render")
    first = await router.post(chat(LONG))
    second = asyncio.create_task(router.post(chat(LONG, "yes", "more")))
    await eventually(lambda: router.metric("open_requests"), 1)
    gate.set()
    assert ((await second).backend, (await second).predicted) == (first.backend, 400)
    assert await router.metric("layouts_total", source="awaited") == 1


async def test_renders_behind_are_shed_first(start_fleet):
    router, renderer, _ = await start_fleet()
    await router.post(chat(LONG))
    gate = renderer.hold("render")
    for number in range(12):
        await router.post(chat(LONG, "yes", words(100, f"q{number}-")))
    assert await router.metric("background_renders_total", outcome="shed") == 4
    waiting = asyncio.create_task(router.post(chat(words(100, "new"))))
    await eventually(lambda: renderer.open("render"), 9)
    gate.set()
    assert (await waiting).basis == "exact"


async def test_a_slow_render_misses_its_deadline_and_still_fills_the_memo(
    start_fleet, prefill_cost, monkeypatch
):
    monkeypatch.setattr(resolver, "MIN_DEADLINE_S", 0.01)
    monkeypatch.setattr(resolver, "UNMEASURED_DEADLINE_S", 0.01)
    prefill_cost["token_s"] = 0
    router, renderer, _ = await start_fleet()
    gate = renderer.hold("render")
    first = await router.post(chat(LONG))
    assert (first.status, first.basis) == (200, "none")
    gate.set()
    await eventually(lambda: router.metric("render_seconds_count"), 1)
    again = await router.post(chat(LONG))
    assert (again.backend, again.basis) == (first.backend, "exact")


async def test_processor_settings_reach_both_servers_and_are_never_mixed_up(start_fleet):
    router, renderer, backends = await start_fleet()
    settings = [{"max_pixels": 1}, {"max_pixels": 2}, {"images_kwargs": {"max_pixels": 1}}]
    for one in settings:
        await router.post(chat([media_part("AAAA")], mm_processor_kwargs=one))
    assert [seen.json["mm_processor_kwargs"] for seen in renderer.seen("render")] == settings
    served = [seen.json["mm_processor_kwargs"] for one in backends for seen in one.seen()]
    assert sorted(map(str, served)) == sorted(map(str, settings))


async def test_media_by_url_expires_and_is_rendered_again(start_fleet):
    router, renderer, _ = await start_fleet(render={"media_url_ttl_s": 1e-9})
    body = chat([text_part(LONG), by_url("a")])
    first = await router.post(body)
    await eventually(lambda: router.metric("memo_bytes"))
    again = await router.post(body)
    assert (again.backend, again.basis) == (first.backend, "estimated")
    await eventually(lambda: renderer.count("render"), 2)


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_urls_that_work_only_once_are_never_rendered(start_fleet, mode):
    router, renderer, _ = await start_fleet(mode=mode, render={"media_urls": False})
    body = chat([by_url("a")])
    assert (await router.post(body)).basis == "estimated"
    assert (await router.explain(body))["prompt_tokens"] is None
    assert (await router.post(chat([media_part("AAAA")]))).basis == "exact"
    assert renderer.count("render") == 1


async def test_a_layout_that_a_reply_contradicts_is_rendered_again(start_fleet):
    router, renderer, backends = await start_fleet()
    await router.post(chat(LONG))
    for server in (renderer, *backends):
        server.render = lambda body: render({"system": "a new date", **body})
    await router.post(chat(LONG))
    for backend in backends:
        await router.applied(backend)
    reply = await router.post(chat(LONG))
    assert (reply.predicted, reply.basis) == (400, "exact")


async def test_one_callers_render_is_no_use_to_another(start_fleet):
    router, renderer, _ = await start_fleet(api_key="right")
    right, wrong = ({"Authorization": f"Bearer {key}"} for key in ("right", "wrong"))
    await router.post(chat(LONG), headers=right)
    for body in (chat(LONG), chat(LONG, "yes", "more"), chat(LONG), chat(LONG)):
        refused = await router.post(body, headers=wrong)
        assert (refused.status, "x-warmroute-cached-tokens" in refused.headers) == (401, False)
    assert (await router.post(chat(words(99, "new")), headers=right)).basis == "exact"
    assert renderer.count("render") == 2


async def test_conversations_that_arrive_midway_find_their_holders(start_fleet):
    """As after a restart. Only their system prompt is known here, and both backends hold that."""
    router, _, backends = await start_fleet()
    openings = [f"{words(600)} {words(120, f'd{number}-')}" for number in range(6)]
    for number, opening in enumerate(openings):
        backends[number % 2].store(chat(opening))
    for backend in backends:
        await router.applied(backend)
    await router.post(chat(f"{words(600)} hello"))
    for opening in openings[:2]:  # at least one goes astray, which its render then shows
        await router.post(chat(opening, "yes", "more"))
        await router.drained()
    await eventually(lambda: router.metric("render_seconds_count"), 3)
    for number, opening in enumerate(openings[2:]):
        reply = await router.post(chat(opening, "yes", "more"))
        assert (reply.backend, reply.predicted) == (backends[number % 2].url, 720)


async def test_questions_of_one_length_are_not_taken_for_repeats(start_fleet):
    # Without renders, all have the same estimate: the system prompt and a length.
    router, renderer, _ = await start_fleet()
    system, chosen = {"role": "system", "content": words(1000)}, set()
    for number in range(100, 100 + resolver.SAMPLE_EVERY - 1):
        body = chat(f"{number} " * 30)
        body["messages"].insert(0, system)
        chosen.add((await router.post(body)).backend)
    assert renderer.count("render") == 1
    assert len(chosen) == 2


async def test_new_conversations_behind_a_known_system_prompt_never_wait(start_fleet):
    router, *_ = await start_fleet()
    for number in range(8):
        await router.post(chat(f"{words(600)} {words(120, f'd{number}-')}"))
        await eventually(lambda: router.metric("render_seconds_count"), number + 1)
    assert await router.metric("layouts_total", source="extension") == 7


@pytest.mark.parametrize("policy", ["round-robin", "least-loaded"])
async def test_a_policy_that_ignores_caches_waits_for_no_render(start_fleet, policy):
    router, renderer, _ = await start_fleet(policy=policy)
    assert (await router.post(chat(LONG))).basis == "estimated"
    assert renderer.count("render") == 0


async def test_every_short_turn_of_a_conversation_is_checked_as_exact(start_fleet):
    """Each adds about a twentieth, too little for its render to be awaited."""
    router, _, backends = await start_fleet()
    turns = [words(1000)]
    for number in range(1, 7):
        await router.post(chat(*turns))
        await eventually(lambda: router.metric("predictions_matched_total", basis="exact"), number)
        for backend in backends:
            await router.applied(backend)
        turns += ["yes", words(45, f"t{number}")]

    sums = (await router.admin("/state")).json["totals"]["verified"]
    assert await router.metric("layouts_total", source="extension") == 5
    assert sums["best_cached_tokens"] == sums["actual_cached_tokens"] > 5000
