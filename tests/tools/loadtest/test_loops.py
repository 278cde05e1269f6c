import asyncio
import itertools
import math
import time

import pytest

from router.tools.loadtest.loops import closed_loop, open_loop, poisson_offsets


async def test_an_open_loop_sends_on_schedule_while_nothing_is_answered():
    start = time.perf_counter()
    everyone = asyncio.Barrier(3)
    dues = []

    async def send(due):
        dues.append(due)
        await everyone.wait()

    await open_loop(send, start, [0, 0.001, 0.002, 1000], end=start + 100)
    assert dues == [start, start + 0.001, start + 0.002]


async def test_an_open_loop_that_cannot_keep_up_still_ends():
    dues = []

    async def send(due):
        dues.append(due)

    now = time.perf_counter()
    await open_loop(send, now - 20, itertools.repeat(0), end=now - 10)
    assert dues == []


async def test_a_closed_loop_keeps_one_request_in_flight_for_each_client():
    in_flight, seen, enough = 0, [], asyncio.Event()

    async def send(due):
        nonlocal in_flight
        in_flight += 1
        seen.append(in_flight)
        if len(seen) == 20:
            enough.set()
        await asyncio.sleep(0)
        in_flight -= 1
        return True

    loop = asyncio.create_task(closed_loop(send, 3, math.inf))
    await enough.wait()
    loop.cancel()
    await asyncio.wait([loop])
    assert seen[:20] == [1, 2] + [3] * 18


def test_arrivals_are_seeded_and_keep_the_rate():
    one, same, other = (list(itertools.islice(poisson_offsets(50, n), 5000)) for n in (1, 1, 2))
    assert one == same != other
    assert one[-1] == pytest.approx(100, rel=0.05)
