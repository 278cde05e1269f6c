"""Garbage is collected by the clock."""

import gc
import weakref

import pytest

from router import garbage
from tests.support.waiting import eventually


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_cycle_is_freed_with_no_growth(monkeypatch, is_old):
    monkeypatch.setattr(garbage, "YOUNG_EVERY_S", 0.001)
    monkeypatch.setattr(garbage, "MIN_FULL_EVERY_S", 0.01 if is_old else 3600)
    monkeypatch.setattr(garbage, "FULL_TIME_SHARE", 1)
    try:
        async with garbage.collecting():
            seen = weakref.ref(cycle := Cycle())
            if is_old:
                garbage.collect_young()
            del cycle
            await eventually(lambda: seen() is None)
    finally:
        gc.unfreeze()
    assert gc.isenabled()
