"""How the serving process treats its garbage collector and its allocator."""

import asyncio
import gc

TRIM_EVERY_S = 5.0


def calm_the_collector() -> None:
    """A full collection walks the whole index, and requests wait for it."""
    gc.freeze()
    gc.set_threshold(10_000, 50, 100)


async def keep_returning_free_memory() -> None:
    """Of its own accord, glibc returns only what is free at the top of its heap.

    Each rebuilt hash table and each burst of bodies leaves holes further down, which add up.
    A low mmap threshold would avoid them, but make every large body pay for fresh pages.
    """
    try:
        import ctypes  # missing from a Python that was built without libffi

        trim = ctypes.CDLL(None).malloc_trim
    except (ImportError, OSError, AttributeError):
        return
    while True:
        await asyncio.sleep(TRIM_EVERY_S)
        trim(ctypes.c_size_t(0))
