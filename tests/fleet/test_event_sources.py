"""Engines that name an event socket which is not theirs, or by an address that is not the URL's."""

import pytest

from tests.fleet.test_events import has_ipv6_loopback
from tests.support.prompts import chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually, more_probes

P = chat(words(400))
# Of the owner's endpoint and replay endpoint, as the other engine names them.
SPELLINGS = {
    "the same": lambda live, replay: (live, replay),
    "a wildcard": lambda *both: [one.replace("127.0.0.1", "*") for one in both],
    "a name": lambda *both: [one.replace("127.0.0.1", "localhost") for one in both],
    "a name, and no replay": lambda live, _: (live.replace("127.0.0.1", "localhost"), None),
}


def name(backend, endpoint, replay_endpoint):
    source = {"endpoint": endpoint, "replay_endpoint": replay_endpoint}
    backend.always["sources"] = answer(200, {"0": source})


def addresses(backend):
    return backend.publisher.source["endpoint"], backend.publisher.source["replay_endpoint"]


def is_warned(router, backend):
    return "shared events" in router.inside.proxy.fleet.backends[backend.url].warnings


async def both_give_up_events(router, owner, other):
    for backend in owner, other:
        await eventually(lambda backend=backend: is_warned(router, backend))
        await eventually(lambda backend=backend: router.state(backend, "events"), "off")


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_neither_engine_is_credited_with_the_others_blocks(
    start_backend, start_router, spelling, caplog
):
    owner, other = await start_backend(), await start_backend(events=False)
    router = await start_router(owner, mode="always")
    name(other, *SPELLINGS[spelling](*addresses(owner)))
    await router.keep(owner, other)
    await eventually(lambda: router.state(other, "healthy"))

    def is_noticed():
        """Without replay, that takes a batch that is published after both have subscribed."""
        owner.publisher.publish(owner.chain(P).stored())
        return is_warned(router, other)

    await eventually(is_noticed)
    await both_give_up_events(router, owner, other)

    assert await router.credit(other, P) == 0
    assert f"{other.url} names the same socket for KV events as {owner.url}" in caplog.text
    cold, warm = [await router.post(chat(words(400, "new"))) for _ in range(2)]
    assert (warm.backend, warm.predicted, warm.basis) == (cold.backend, 384, "estimated")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_shared_replay_socket_counts_too(start_backend, start_router, host):
    owner, other = await start_backend(), await start_backend()
    owner.store(P)
    router = await start_router(owner, other, mode="always")
    name(other, addresses(other)[0], addresses(owner)[1].replace("127.0.0.1", host))
    await both_give_up_events(router, owner, other)
    assert await router.credit(other, P) == 0


@pytest.mark.parametrize("cure", ["its own port", "it leaves", "it ends"])
async def test_the_owner_gets_its_events_back(start_backend, start_router, cure):
    owner, other = await start_backend(), await start_backend()
    owner.store(P)
    router = await start_router(owner, other, mode="always")
    name(other, *SPELLINGS["a name"](*addresses(owner)))
    await both_give_up_events(router, owner, other)

    if cure == "its own port":
        del other.always["sources"]
    else:
        await (router.keep(owner) if cure == "it leaves" else other.stop())

    await eventually(lambda: router.credit(owner, P), 384)
    await eventually(lambda: not is_warned(router, owner))
    if cure == "it ends":
        await other.start()
        await both_give_up_events(router, owner, other)
        await eventually(lambda: router.credit(other, P), 0)


async def test_engines_that_cache_the_same_prompt_keep_their_events(start_backend, start_router):
    backends = [await start_backend() for _ in range(2)]
    for backend in backends:
        backend.store(P)
    router = await start_router(*backends, mode="always")
    await more_probes(backends[0], 10)
    assert [await router.credit(backend, P) for backend in backends] == [384, 384]


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6 loopback")
async def test_an_engine_on_ipv6_loopback_has_its_events_on_ipv4(start_backend, start_router):
    backend, on_ipv4 = await start_backend(host="::1", events=False), await start_backend()
    name(backend, *SPELLINGS["a wildcard"](*addresses(on_ipv4)))
    on_ipv4.store(P)
    router = await start_router(backend, mode="always")
    assert await router.credit(backend, P) == 384
