"""The stack, the curve and the bound on memory."""

import gc
import sys
from random import Random

import pytest

from bench.insight import exact_hit_rate
from router.engines import vllm
from router.insight import stack
from router.insight.forecast import Setup
from router.insight.history import History
from router.tools.analysis.replay import Replay
from router.tools.loadtest.files import TraceLine


def test_the_stack_agrees_with_a_plain_list(monkeypatch):
    monkeypatch.setattr(stack, "PAGE_ENTRIES", 4)
    random, ours, plain = Random(0), stack.Stack(), {}
    for serial in range(3000):
        step = random.random() + (0.2 if serial % 600 > 300 else -0.1)
        if step < 0.4 or not plain:
            ours.push(serial, plain.setdefault(serial, random.randrange(100)))
            continue
        chosen = random.choice(list(plain))
        assert ours.above(chosen) == sum(size for one, size in plain.items() if one > chosen)
        if step < 0.6:
            plain[chosen] = random.randrange(100)
            ours.resize(chosen, plain[chosen])
        else:
            del plain[chosen]
            ours.remove(chosen)


def conversations(count):
    """Each line continues an earlier one, or starts behind one of a few system prompts."""
    random, prompts = Random(1), []
    for number in range(count):
        goes_on = prompts and random.random() < 0.6
        start = random.choice(prompts)[:12] if goes_on else [-random.randint(1, 5)]
        prompts.append([*start, *range(4 * number, 4 * number + random.randint(1, 4))])
    return [TraceLine(at, 512 * len(ids), 1, ids) for at, ids in enumerate(prompts)]


@pytest.mark.parametrize(("max_marks", "error"), [(10**6, 0.01), (20_000, 0.03)])
def test_the_curve_follows_an_exact_replay_also_from_a_sample(max_marks, error):
    lines = conversations(1500)
    replay = Replay(Setup(None, 200_000, 1, vllm.CACHE_FLAGS), max_marks)
    for line in lines:
        replay.add_trace_line(line)
    report = replay.report()
    points = report.caches[0].hit_rate_by_cache_size[::3]
    assert points[-1].hit_rate - points[0].hit_rate > 0.4
    for point in points:
        assert point.hit_rate == pytest.approx(exact_hit_rate(lines, point.tokens), abs=error)
    assert report.hit_rate == pytest.approx(exact_hit_rate(lines, 200_000), abs=error)


def test_a_history_stops_growing():
    history, random = History(max_marks=1000), Random(0)

    def blocks_after(visits):
        for _ in range(visits):
            history.add([random.getrandbits(64) for _ in range(10)], 160, None)
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(4000)
    assert blocks_after(4000) - full < 500
