"""CPU time for work that no request waits for, so that such work keeps none waiting."""

import asyncio
import time

TICK_S = 0.05
SATURATED = 0.85  # of a core
MAX_LATE_S = 0.002


class CpuBudget:
    """Work may begin while there is credit, and takes its cost off that."""

    def __init__(self, least_share: float, idle_share: float, burst_s: float) -> None:
        """The shares are of a core, and of the time that is left until it is saturated."""
        self.credit_s = burst_s
        self._least_share = least_share
        self._idle_share = idle_share
        self._burst_s = burst_s
        self._was_saturated = False

    def earn(self, cpu_s: float, late_s: float) -> None:
        """With the router's CPU time over a tick that ended late by `late_s`."""
        # One full tick is only a scrape, or a burst of requests.
        is_saturated = cpu_s >= SATURATED * (TICK_S + late_s)
        if is_saturated and self._was_saturated:
            self.credit_s = min(0.0, self.credit_s)
        self._was_saturated = is_saturated
        # A router that waits for a core uses little CPU too, but its timers are late.
        idle_s = max(0.0, SATURATED * TICK_S - cpu_s) if late_s < MAX_LATE_S else 0.0
        earned_s = self._least_share * (TICK_S + late_s) + self._idle_share * idle_s
        self.credit_s = min(self._burst_s, self.credit_s + earned_s)


async def refill(*budgets: CpuBudget) -> None:
    while True:
        due_at, before_s = time.monotonic() + TICK_S, time.process_time()
        await asyncio.sleep(TICK_S)
        cpu_s, late_s = time.process_time() - before_s, time.monotonic() - due_at
        for budget in budgets:
            budget.earn(cpu_s, late_s)
