"""How many engines a load requires.

An engine's time goes to prefill, to reading KV and to reading its weights. The first two are *busy*
time, which grows with the load. The last is slack: with less of it, steps are fewer and larger, so
replies last longer and hold their memory for longer. An engine that is busy for a share u of its
time, with a share m of its memory in use, would therefore fill that memory if it were cut down to

    u + (1 - u) * m

of an engine. Both shares get some headroom, and requests that wait add to it.
"""

import math
from collections.abc import Sequence

from router.policy.target import STEP_S, Estimates, Target

SMOOTHING_S = 30.0  # about an autoscaler's period
# The shares of time and memory, and of time for prefill alone, at which queues begin to grow.
# The values are from the simulator.
FULL_TIME, FULL_MEMORY, FULL_PREFILL = 0.9, 0.8, 0.8


def sample(target: Target, estimates: Estimates, now: float) -> None:
    load, report = target.load, target.report
    if load.sampled_at is None:
        load.sampled_at, load.booked_work = now, target.booked_work
    if (seconds := now - load.sampled_at) <= 0:
        return
    prefill_s = (target.booked_work - load.booked_work) * estimates.pace.prefill
    load.sampled_at, load.booked_work = now, target.booked_work
    new = -math.expm1(-seconds / SMOOTHING_S)
    load.weight += new * (1 - load.weight)
    load.prefill += new * (prefill_s * target.slowdown.at(now) / seconds - load.prefill)
    load.reading += new * (1 - STEP_S / target.step_work() - load.reading)
    load.memory += new * ((report.kv_usage if report else 0.0) - load.memory)
    load.own += new * (target.sequences - load.own)
    load.foreign += new * (target.foreign - load.foreign)
    load.waiting += new * ((report.waiting if report else 0) - load.waiting)


def engines_needed(targets: Sequence[Target], held: int, estimates: Estimates, now: float) -> float:
    for target in targets:
        sample(target, estimates, now)
    loads = [target.load for target in targets if target.load.weight]
    own = sum(load.own / load.weight for load in loads)
    requests = own + sum(load.foreign / load.weight for load in loads)
    # Other routers' prompts are taken to be like ours.
    scale = requests / own if own else 1.0
    needed = 0.0
    for load in loads:
        prefill = scale * load.prefill / load.weight
        busy = prefill + max(0.0, 1 - prefill) * load.reading / load.weight
        memory = max(0.0, 1 - busy) * load.memory / load.weight
        needed += max(prefill / FULL_PREFILL, busy / FULL_TIME + memory / FULL_MEMORY)
    waiting = sum(load.waiting / load.weight for load in loads)
    return needed * (1 + (waiting + held) / max(requests - waiting, len(loads), 1))
