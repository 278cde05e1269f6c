"""Garbage is collected by the clock."""

import gc
import weakref

import pytest

from router import garbage
from tests.support.waiting import eventually


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize(("is_old", "is_busy"), [(False, True), (True, False), (True, True)])
async def test_a_cycle_is_freed_with_no_growth(monkeypatch, is_old, is_busy):
    monkeypatch.setattr(garbage, "YOUNG_EVERY_S", 0.001)
    monkeypatch.setattr(garbage, "FULL_EVERY_S", 0.001 if is_old else 3600)
    monkeypatch.setattr(garbage, "MAX_FULL_TASKS", 0 if is_busy else 100)
    monkeypatch.setattr(garbage, "MAX_PUT_OFF", 3 if is_busy else 10**9)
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
