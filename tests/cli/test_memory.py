import ctypes
import resource
from pathlib import Path

import pytest

from router.cli import memory
from tests.support.waiting import abandon, eventually, in_background

MIB = 1 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc")
async def test_holes_in_the_heap_go_back_to_the_system_time_and_again(monkeypatch):
    monkeypatch.setattr(memory, "TRIM_EVERY_S", 0.001)
    trimming = in_background([memory.keep_returning_free_memory()])
    for _ in range(2):
        pieces = [b"x" * 8192 for _ in range(64 * MIB // 8192)]
        wanted = resident_bytes() - 32 * MIB

        # The pieces that stay keep the heap from shrinking at its top.
        pieces[:] = pieces[::-64]

        await eventually(lambda wanted=wanted: resident_bytes() < wanted)
    await abandon(trimming)


async def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: object())

    assert await memory.keep_returning_free_memory() is None
