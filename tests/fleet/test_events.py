"""The index follows an engine through lost events, restarts and resets, over real sockets."""

import asyncio
import contextlib
import resource
import socket
import time

import pytest

from router.fleet.monitor import Intervals
from tests.support.events import CLEARED
from tests.support.prompts import chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually, more_probes

P, HALF, OTHER = chat(words(400)), chat(words(200)), chat(words(400, "other"))
FULL_CREDIT = 384


def credit_becomes(router, backend, body, tokens):
    return eventually(lambda: router.credit(backend, body), tokens)


@pytest.mark.parametrize("speaks_again", [True, False])
@pytest.mark.parametrize("replay", [None, "topic"])
async def test_an_engine_restarted_in_place_loses_its_credit(
    start_backend, start_router, replay, speaks_again
):
    backend = await start_backend(replay=replay)
    router = await start_router(backend)
    for _ in range(50):
        backend.publisher.publish()
    backend.store(P)
    await credit_becomes(router, backend, P, FULL_CREDIT)

    await backend.publisher.restart()  # with nothing amiss over HTTP

    if speaks_again:
        await eventually(lambda: backend.publisher.has_subscriber)
        backend.store(OTHER)
        await credit_becomes(router, backend, OTHER, FULL_CREDIT)
    await credit_becomes(router, backend, P, 0)
    assert await router.metric("event_restarts_total") == 1


async def test_numbers_that_start_over_on_one_connection_mean_a_restart(
    start_backend, start_router
):
    backend = await start_backend(replay=None)
    router = await start_router(backend)
    backend.publisher.publish()
    backend.store(P)
    backend.publisher.sequence = 0
    backend.store(OTHER)
    await credit_becomes(router, backend, OTHER, FULL_CREDIT)
    assert await router.credit(backend, P) == 0


async def test_a_restart_is_followed_though_the_old_connection_never_closes(
    start_backend, start_router, stack
):
    """A host that loses power closes nothing, and neither may a proxy in between."""
    backend = await start_backend(replay=None)
    port = int(backend.publisher.source["endpoint"].rpartition(":")[2])
    pumps = []

    async def pump(reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward_without_closing(reader, writer):
        stack.callback(writer.close)
        engine_reader, engine_writer = await asyncio.open_connection("127.0.0.1", port)
        stack.callback(engine_writer.close)
        pumps.append(asyncio.gather(pump(reader, engine_writer), pump(engine_reader, writer)))

    proxy = await asyncio.start_server(forward_without_closing, "127.0.0.1")
    stack.callback(proxy.close)
    through_proxy = {"endpoint": f"tcp://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
    backend.always["sources"] = answer(200, {"0": through_proxy})
    router = await start_router(backend)
    backend.store(P)
    await credit_becomes(router, backend, P, FULL_CREDIT)
    await more_probes(backend)

    await backend.restart()

    await eventually(lambda: backend.publisher.has_subscriber)
    backend.store(OTHER)
    await credit_becomes(router, backend, OTHER, FULL_CREDIT)
    assert await router.credit(backend, P) == 0
    proxy.close()
    for pair in pumps:
        pair.cancel()
    await asyncio.gather(*pumps, return_exceptions=True)


@pytest.mark.parametrize("how", ["event", "sleep"])
async def test_a_wiped_cache_attracts_no_traffic(start_backend, start_router, how):
    a, b = await start_backend(), await start_backend()
    a.store(P)
    b.store(HALF)
    router = await start_router(a, b)
    assert (await router.explain(P))["chosen"] == a.url

    if how == "event":
        a.publisher.publish(CLEARED)
    else:
        a.awake = False
        await eventually(lambda: router.state(a, "healthy"), False)
        a.awake = True

    await credit_becomes(router, a, P, 0)
    assert (await router.post(P)).backend == b.url


async def test_a_replay_from_a_sleeping_engine_gives_no_credit(start_backend, start_router):
    backend = await start_backend()
    backend.store(P)
    backend.awake = False
    router = await start_router(backend)
    await router.applied(backend)
    reports = backend.count("metrics")
    await eventually(lambda: backend.count("metrics") > reports + 2)

    backend.awake = True

    await eventually(lambda: router.state(backend, "healthy"))
    assert await router.credit(backend, P) == 0


@pytest.mark.parametrize("replay", ["topic", "no-topic"])
async def test_a_slow_replay_does_not_bring_back_a_removed_block(
    start_backend, start_router, replay
):
    backend = await start_backend(replay=replay)
    router = await start_router(backend)
    publisher, chain = backend.publisher, backend.chain(P)
    backend.store(OTHER)
    await router.applied(backend)
    publisher.may_replay.clear()

    publisher.publish(chain.stored(), drop=True)
    publisher.publish(chain.removed())
    await eventually(lambda: router.state(backend, "events"), "replaying")
    assert (await router.post(chat())).basis == "estimated"
    publisher.may_replay.set()

    await router.applied(backend)
    assert await router.credit(backend, P) == 0
    assert await router.credit(backend, OTHER) == FULL_CREDIT
    assert await router.metric("event_gaps_total") == 1
    assert await router.metric("event_batches_lost_total") == 0
    await eventually(lambda: router.state(backend, "events"), "live")


@pytest.mark.parametrize("replay", ["expired", "unanswered", "off"])
async def test_after_a_gap_that_cannot_be_replayed_new_stores_are_indexed(
    start_backend, start_router, monkeypatch, replay
):
    monkeypatch.setattr("router.fleet.subscriber.REPLAY_SILENCE_S", 0.1)
    backend = await start_backend(replay=None if replay == "off" else "topic")
    router = await start_router(backend)
    backend.publisher.publish()
    await router.applied(backend)
    backend.publisher.publish(backend.chain(P).stored(), drop=True)
    backend.publisher.history.clear()
    if replay == "unanswered":
        backend.publisher.may_replay.clear()

    backend.store(OTHER)

    await credit_becomes(router, backend, OTHER, FULL_CREDIT)
    assert await router.metric("event_batches_lost_total") == 1


async def test_a_lost_last_batch_is_fetched_without_a_gap_to_show_it(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr("router.fleet.subscriber.FIRST_CHECK_S", 0.02)
    monkeypatch.setattr("router.fleet.subscriber.LATER_CHECKS_S", 0.1)
    backend = await start_backend()
    router = await start_router(backend)
    backend.publisher.publish(backend.chain(P).stored(), drop=True)
    await credit_becomes(router, backend, P, FULL_CREDIT)
    assert await router.metric("event_restarts_total") == 0


async def test_a_block_is_credited_until_its_last_copy_goes(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    body = chat(words(7 * 16 + 1))
    chain = backend.chain(body)
    backend.publisher.publish(chain.stored(), chain.stored(2, 3))
    for blocks in (7, 2):
        backend.publisher.publish(chain.removed(2, 3))
        await router.applied(backend)
        assert await router.credit(backend, body) == blocks * 16


async def test_old_new_unknown_and_corrupt_events_in_one_stream(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    publisher, chain = backend.publisher, backend.chain(P)
    assert max(chain.hashes) > 2**63 > min(chain.hashes)
    publisher.publish(list(chain.stored(0, 10).values())[:7], {"type": "BlockPolished"})
    publisher.publish_raw(b"\xc1 not msgpack")
    publisher.send_frames([b"", b"two frames"])
    publisher.publish(chain.stored(10, a_later_field=1))
    await credit_becomes(router, backend, P, FULL_CREDIT)
    assert await router.metric("events_skipped_total", reason="corrupt") == 2
    assert await router.metric("events_skipped_total", reason="unknown_type") == 1


async def test_sparse_mamba_events_leave_the_attention_chain_whole(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    chain = backend.chain(P)
    mamba = {"group_idx": 1, "kv_cache_spec_kind": "mamba", "extra_keys": [None]}
    state = chain.stored(0, 24, block_hashes=chain.hashes[23:24], **mamba)
    for events, tokens in [
        ((state, chain.stored()), FULL_CREDIT),
        ((chain.removed(23, 24, group_idx=1),), 0),
        ((state,), FULL_CREDIT),
    ]:
        backend.publisher.publish(*events)
        await router.applied(backend)
        assert await router.credit(backend, P) == tokens


async def test_a_cpu_copy_is_credited_after_the_gpus_is_gone(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    body = chat(words(FULL_CREDIT + 5))
    chain = backend.chain(body)
    offloaded = chain.stored(medium="CPU", token_ids=[], block_size=0, extra_keys=None)
    backend.publisher.publish(chain.stored(), offloaded, chain.removed())
    await router.applied(backend)
    (offer,) = (await router.explain(body))["backends"]
    assert offer["cached_tokens"] == offer["offloaded_tokens"] == FULL_CREDIT
    backend.publisher.publish(chain.removed(medium="CPU"))
    await credit_becomes(router, backend, body, 0)


async def test_orphans_are_counted_and_never_taken_for_a_prompts_start(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    chain = backend.chain(P)
    backend.publisher.publish(chain.stored(parent_block_hash=12345))
    backend.publisher.publish(chain.stored(parent_block_hash=chain.hashes[0]))
    backend.store(OTHER)
    await credit_becomes(router, backend, OTHER, FULL_CREDIT)
    assert await router.credit(backend, P) == 0
    assert await router.metric("events_skipped_total", reason="unknown_parent") == 1
    assert await router.metric("events_skipped_total", reason="malformed") == 1


async def test_a_new_backend_at_a_removed_ones_address_starts_empty(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    stored = backend.chain(P).stored()
    for _ in range(2000):
        backend.publisher.publish(stored)
    await eventually(lambda: router.metric("index_blocks"))

    await router.keep()
    await backend.restart()
    await router.keep(backend)

    await eventually(lambda: router.state(backend, "healthy"))
    assert (await router.credit(backend, P), await router.metric("index_blocks")) == (0, 0)


async def test_requests_are_answered_in_the_middle_of_an_event_flood(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    (rank,) = router.inside.proxy.fleet.ranks
    chain = backend.chain(P)
    backend.publisher.publish(chain.stored(), chain.removed())
    payload = backend.publisher.history[-1][2]
    for _ in range(5000):
        backend.publisher.publish_raw(payload)
    await eventually(lambda: rank.stream.batches)
    assert (await router.get("/health")).status == 200
    assert rank.stream.batches < 5000
    await router.applied(backend)


async def test_lost_removals_do_not_grow_the_index_past_the_engines_size(
    start_backend, start_router
):
    backend = await start_backend(gpu_blocks=200)
    router = await start_router(backend)
    for number in range(400):
        chain = backend.chain(chat(words(160, f"p{number}x")))
        backend.publisher.publish(chain.stored(), *[chain.removed()] * (number % 2))
    await router.applied(backend)
    assert 100 <= await router.metric("index_blocks") <= 250


async def test_the_engines_own_topic_and_wildcard_address_are_used(start_backend, start_router):
    backend = await start_backend(topic="kv@pod-7")
    source = backend.publisher.source
    wild = {name: value.replace("127.0.0.1", "*") for name, value in source.items()}
    backend.always["sources"] = answer(200, {"0": wild})
    router = await start_router(backend)
    backend.store(P)
    await credit_becomes(router, backend, P, FULL_CREDIT)
    assert await router.metric("event_gaps_total") == 0


async def test_hundreds_of_ranks_are_all_followed(start_backend, start_router):
    """ZeroMQ allows 1,023 sockets unless it is told otherwise."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    backend = await start_backend(replay=None)
    sources = {rank: {**backend.publisher.source, "topic": f"{rank}."} for rank in range(360)}
    backend.always["sources"] = answer(200, sources)
    router = await start_router(backend, intervals=Intervals())
    fleet = router.inside.proxy.fleet
    await eventually(lambda: sum(rank.stream.state == "live" for rank in fleet.ranks), 360)


def has_ipv6_loopback():
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        return True
    return False


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6 loopback")
async def test_an_ipv6_backend_is_served_and_followed(start_backend, start_router):
    backend = await start_backend(host="::1")
    source = backend.publisher.source
    wild = {name: value.replace("[::1]", "[::]") for name, value in source.items()}
    backend.always["sources"] = answer(200, {"0": wild})
    backend.store(P)
    router = await start_router(backend, mode="always")
    reply = await router.post(P)
    assert (reply.backend, reply.predicted, reply.basis) == (backend.url, FULL_CREDIT, "exact")


async def test_an_event_port_that_does_not_answer_is_named_until_it_does(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr("router.fleet.monitor.CATCH_UP_S", 0.01)
    monkeypatch.setattr("router.fleet.monitor.CONNECT_PATIENCE_S", 0.01)
    backend = await start_backend()
    await backend.publisher.stop()
    router = await start_router(backend)
    assert (await router.post(chat())).basis == "estimated"
    (warning,) = await eventually(lambda: router.state(backend, "warnings"))
    assert backend.publisher.source["endpoint"] in warning
    backend.publisher.start()
    await eventually(lambda: router.state(backend, "warnings"), [])
    assert await router.state(backend, "events") == "live"


async def test_a_new_event_port_is_not_blamed_for_the_wait_on_the_old_one(
    start_backend, start_router, monkeypatch, caplog
):
    monkeypatch.setattr("router.fleet.monitor.CATCH_UP_S", 0.01)
    monkeypatch.setattr("router.fleet.monitor.CONNECT_PATIENCE_S", 3600)
    backend = await start_backend()
    await backend.publisher.stop()
    router = await start_router(backend)
    await backend.stop()
    await eventually(lambda: router.state(backend, "healthy"), False)
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 7200)

    backend.publisher.source |= {"endpoint": None, "replay_endpoint": None}
    await backend.start()

    await eventually(lambda: router.state(backend, "events"), "live")
    assert "nothing answers there" not in caplog.text
