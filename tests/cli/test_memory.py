import asyncio
import ctypes
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from router.cli import memory, serve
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


def cannot_load(name):
    raise OSError("Dynamic loading not supported")


@pytest.mark.parametrize("load", [lambda name: object(), cannot_load], ids=["other", "static"])
async def test_another_c_library_is_left_alone(monkeypatch, load):
    monkeypatch.setattr(ctypes, "CDLL", load)

    assert await memory.keep_returning_free_memory() is None


def test_a_python_without_ctypes_still_runs_the_commands():
    script = """
import asyncio, sys
sys.modules["_ctypes"] = None
import router.cli.main, router.cli.memory, router.cli.serve
asyncio.run(router.cli.memory.keep_returning_free_memory())
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)

    assert (ran.returncode, ran.stderr) == (0, b"")


async def test_a_serving_router_returns_free_memory(start_backend, monkeypatch):
    started = asyncio.Event()

    async def trim():
        started.set()

    monkeypatch.setattr(serve, "keep_returning_free_memory", trim)
    monkeypatch.setattr(serve, "calm_the_collector", lambda: None)
    monkeypatch.setattr(asyncio.get_running_loop(), "add_signal_handler", lambda *_: None)
    flags = {"backends": [(await start_backend()).url], "port": 0, "admin_port": 0}
    serving = in_background([serve._serve(serve.load_settings(flags, {}, None))])

    assert await eventually(started.is_set)
    await abandon(serving)
