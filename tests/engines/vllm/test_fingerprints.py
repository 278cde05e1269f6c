"""Servers of one version and model that make different layouts, and say so."""

from tests.support.prompts import chat, render, words
from tests.support.waiting import eventually

P = chat(words(400))


def set_template(server, name):
    server.template = name
    server.render = lambda body: render({**body, "system": words(16, name)})
    return server


def warnings_of(router, server):
    fleet = router.inside.proxy.fleet
    return (fleet.backends | fleet.render_servers)[server.url].warnings


async def test_replicas_that_differ_are_predicted_apart_until_they_agree(
    start_backend, start_router
):
    odd, *usual = [set_template(await start_backend(), name) for name in "baa"]
    odd.store(P)
    usual[0].store(P)
    router = await start_router(odd, *usual, mode="always")
    assert [await router.credit(one, P) for one in (odd, *usual)] == [400, 400, 0]
    warning = await eventually(lambda: warnings_of(router, odd).get("fingerprint"))
    assert "usual engines in chat_template, so" in warning
    # Until the third has answered, either of the first two may look like the odd one.
    await eventually(lambda: not any("fingerprint" in warnings_of(router, one) for one in usual))

    set_template(odd, "a")
    await eventually(lambda: "fingerprint" not in warnings_of(router, odd))


async def test_a_renderer_that_differs_is_not_used(start_backend, start_router):
    engine, odd, alike = [set_template(await start_backend(), name) for name in "aba"]
    router = await start_router(engine, renderers=[odd, alike], mode="always")
    for number in range(4):
        await router.post(chat(words(50, number)))
    assert [one.count("render") for one in (engine, odd, alike)] == [0, 0, 4]
    warning = await eventually(lambda: warnings_of(router, odd).get("fingerprint"))
    assert "chat_template, so it does not render" in warning


async def test_a_new_template_outdates_the_memo(start_backend, start_router):
    engines = [set_template(await start_backend(), "a") for _ in range(2)]
    router = await start_router(*engines)
    assert [(await router.post(P)).predicted for _ in range(2)] == [0, 400]
    for engine in engines:
        set_template(engine, "b")
    ranks = router.inside.proxy.fleet.ranks
    await eventually(lambda: {rank.group.fingerprint for rank in ranks}, {"rf1:b"})
    assert [(await router.post(P)).predicted for _ in range(2)] == [0, 400]


async def test_so_does_a_new_renderer_for_engines_without_a_fingerprint(
    start_backend, start_router
):
    *engines, renderer = [set_template(await start_backend(), "a") for _ in range(3)]
    for engine in engines:
        engine.template = None
    router = await start_router(*engines, renderers=[renderer])
    assert [(await router.post(P)).predicted for _ in range(2)] == [0, 400]
    set_template(renderer, "b")
    for engine in engines:
        engine.render = renderer.render
    known = router.inside.proxy.fleet.render_servers[renderer.url]
    await eventually(lambda: known.group.fingerprint, "rf1:b")
    assert [(await router.post(P)).predicted for _ in range(2)] == [0, 400]
