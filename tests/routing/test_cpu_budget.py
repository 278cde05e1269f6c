"""How much optional work a router does, by its load."""

import pytest

from router import cpu
from router.layout import resolver
from router.routing import recorder


@pytest.fixture(autouse=True)
def time_to_spare():
    """In place of the one that never lets a router be saturated."""


def run(module, loads, cost, late_s=0.0):
    """Ticks with these shares of a core, whose optional work would add `cost` times that.

    Returns the share of that work which is done, and the mean load.
    """
    budget = cpu.CpuBudget(module.LEAST_SHARE, module.IDLE_SHARE, module.BURST_S)
    done_s = 0.0
    for load in loads * 20_000:
        cpu_s = load * cpu.TICK_S
        cost_s = max(0.0, min(cost * cpu_s, budget.credit_s))
        budget.credit_s -= cost_s
        done_s += cost_s
        budget.earn(cpu_s + cost_s, late_s)
    needed_s = cpu.TICK_S * sum(loads) * 20_000
    return done_s / (cost * needed_s), (needed_s + done_s) / (cpu.TICK_S * len(loads) * 20_000)


@pytest.mark.parametrize(
    ("loads", "late_s", "share"),
    [([0.65], 0, 1), ([0.05, 0.05, 1], 0, 1), ([0.95], 0, 0.2), ([0.4], 0.01, 0.6)],
    ids=["busy", "bursts", "saturated", "waiting for a core"],
)
def test_only_a_router_with_no_time_to_spare_skips_the_analysis(loads, late_s, share):
    assert run(recorder, loads, 1 / 20, late_s)[0] == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("load", [0.01, 0.1, 0.3])
def test_a_router_with_time_to_spare_renders_all(load):
    assert run(resolver, [load], 0.9)[0] == pytest.approx(1)


@pytest.mark.parametrize("load", [0.4, 0.5, 0.6])
def test_renders_behind_never_fill_the_core(load):
    share, total = run(resolver, [load], 0.9)
    assert 0.2 < share < 1
    assert total <= 0.75


def test_a_saturated_router_still_renders_a_sample():
    assert run(resolver, [0.95], 0.9)[0] == pytest.approx(0.05, abs=0.01)
