"""Waiting for a condition, where nothing signals it."""

import asyncio
import inspect
import time

PATIENCE_S = 10.0
_TRUTHY = object()


async def eventually(read, equals=_TRUTHY):
    """Returns `read()`, awaited if need be, once it is truthy or `equals` the given value."""
    give_up_at = time.monotonic() + PATIENCE_S
    pause_s = 0.001
    while True:
        value = read()
        value = await value if inspect.isawaitable(value) else value
        if value if equals is _TRUTHY else value == equals:
            return value
        wanted = "something true" if equals is _TRUTHY else repr(equals)
        assert time.monotonic() < give_up_at, f"waited for {wanted}, and still have {value!r}"
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.02)


async def more_probes(backend, count=3):
    """Returns once the router has asked for the mock's health that many more times."""
    wanted = backend.count("health") + count
    await eventually(lambda: backend.count("health") >= wanted)


def in_background(requests):
    return [asyncio.ensure_future(request) for request in requests]


async def abandon(tasks):
    """Their clients disconnect."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
