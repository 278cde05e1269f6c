"""How events and requests share the loop, on a clock that only their work moves."""

import asyncio
import itertools
import uuid

import pytest
import zmq
import zmq.asyncio

from router.fleet import inbox
from tests.support.waiting import abandon, in_background

MESSAGE_S = 0.0004
QUEUED = 6000


class Clock:
    now = 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(inbox, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def flooded():
    """Makes a socket that has messages queued up."""
    context, kept = zmq.asyncio.Context(), []

    def make():
        address = f"inproc://{uuid.uuid4()}"
        reader, writer = context.socket(zmq.PULL), context.socket(zmq.PUSH, socket_class=zmq.Socket)
        reader.hwm = writer.hwm = 0
        reader.bind(address)
        writer.connect(address)
        for _ in range(QUEUED):
            writer.send(b"event")
        kept.extend([reader, writer])
        return reader

    yield make
    context.destroy(linger=0)


async def waits_of_requests(clock, sockets, turns_s):
    """Requests take `turns_s` of each turn. Returns what events took after each."""

    async def read(socket):
        async for _ in inbox.messages(socket, None):
            clock.now += MESSAGE_S

    readers, waits_s = in_background(map(read, sockets)), []
    for turn_s in turns_s:
        clock.now = before = clock.now + turn_s
        await asyncio.sleep(0)
        waits_s.append(clock.now - before)
    await abandon(readers)
    return waits_s


@pytest.mark.parametrize("sockets", [1, 4, 32])
async def test_events_get_a_quarter_to_a_half_of_a_saturated_loop(clock, flooded, sockets):
    waits_s = await waits_of_requests(clock, [flooded() for _ in range(sockets)], [0.05] * 80)
    assert 0.25 < sum(waits_s) / clock.now <= 0.5


@pytest.mark.parametrize("sockets", [1, 4])
@pytest.mark.parametrize("turn_s", [0.05, 0.2, 2])
async def test_events_never_stop_a_saturated_loop_for_long(clock, flooded, sockets, turn_s):
    waits_s = await waits_of_requests(clock, [flooded() for _ in range(sockets)], [turn_s] * 30)
    assert inbox.MIN_SLICE_S * sockets * 2 < max(waits_s) < 0.25


async def test_a_flood_keeps_its_slices_short_in_spite_of_stalls(clock, flooded):
    turns_s = itertools.islice(itertools.cycle([0.0001] * 4 + [0.1]), 100)
    waits_s = await waits_of_requests(clock, [flooded()], turns_s)
    assert inbox.MIN_SLICE_S <= max(waits_s) < inbox.MIN_SLICE_S + MESSAGE_S


async def test_queued_events_pin_no_receive_buffers(start_backend, start_router, monkeypatch):
    zero_copy, open_socket = set(), zmq.asyncio.Context.socket

    def spy(context, kind, *args, **options):
        if kind in (zmq.SUB, zmq.DEALER):
            zero_copy.add((kind, context.get(inbox.ZERO_COPY_RECV)))
        return open_socket(context, kind, *args, **options)

    monkeypatch.setattr(zmq.asyncio.Context, "socket", spy)
    await start_router(await start_backend())
    assert zero_copy == {(zmq.SUB, 0), (zmq.DEALER, 0)}


@pytest.mark.parametrize("turns", range(5))
async def test_a_cancellation_is_not_lost_to_a_message(turns):
    """Else an engine that restarts during a replay would never be followed again."""
    address = f"inproc://{uuid.uuid4()}"
    with (
        zmq.asyncio.Context() as context,
        context.socket(zmq.PAIR) as ours,
        context.socket(zmq.PAIR, socket_class=zmq.Socket) as theirs,
    ):
        ours.bind(address)
        theirs.connect(address)

        async def read():
            async for _ in inbox.messages(ours, 1.0):
                pass

        reading = asyncio.create_task(read())
        await asyncio.sleep(0)
        theirs.send(b"event")
        for _ in range(turns):
            await asyncio.sleep(0)
        reading.cancel()
        await asyncio.wait([reading])
    assert reading.cancelled()
