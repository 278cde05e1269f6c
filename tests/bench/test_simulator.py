import itertools
import json
from collections import deque
from random import Random

import pytest
from click.testing import CliRunner

from bench.simulator import peers, report
from bench.simulator.__main__ import main
from bench.simulator.engine import Call, Stored
from bench.simulator.fleet import DISPATCH_DELAY_S, Fleet, Gauges
from bench.simulator.grid import STEP, Grid, Row
from bench.simulator.jobs import JobMaker
from bench.simulator.product import Warmroute
from bench.simulator.runs import OURS, ROUTERS, Figures, simulate
from bench.simulator.traffic import BLOCK_TOKENS, SessionTraffic
from router.tools.engine import timing
from router.tools.engine.prompt import Prompt
from router.tools.engine.scheduler import Limits, Request, Scheduler
from router.tools.loadtest.workloads import Image, Synthetic, Text, Turn


def on_the_engine_itself(calls, limits):
    """Pass by pass, with real tokens. Gives each request with the time at which it finished."""
    scheduler, now, finished = Scheduler(limits), 0.0, {}
    unique = itertools.count(1 << 30)
    tokens = {}
    for call in calls:
        spelled = [block for block in call.job.blocks for _ in range(BLOCK_TOKENS)]
        spelled += [next(unique)] * BLOCK_TOKENS
        prompt = Prompt(spelled[: call.job.prompt_tokens], call.job.media)
        tokens[Request(prompt, call.max_tokens)] = spelled
    arrivals = deque(zip([c.sent_at + DISPATCH_DELAY_S for c in calls], tokens, strict=True))
    while arrivals or scheduler.busy:
        if not scheduler.busy:
            now = max(now, arrivals[0][0])
        while arrivals and arrivals[0][0] <= now:
            scheduler.add(arrivals.popleft()[1])
        step = scheduler.schedule()
        now += timing.step_seconds(step)
        sampled = [tokens[w.request][w.stop : w.stop + w.samples] for w in step.work]
        scheduler.complete(step, sampled, now)
        finished.update((work.request, now) for work in step.work)
    return [(request, finished[request]) for request in tokens], scheduler.totals


@pytest.mark.parametrize(
    ("workload", "rate", "blocks", "preempts"),
    [("agents", 4, 600, False), ("images", 3, 500, False), ("chat", 20, 100, True)],
)
def test_the_fast_engine_keeps_the_local_engines_time(workload, rate, blocks, preempts):
    limits = Limits(blocks, BLOCK_TOKENS)
    replay = SessionTraffic(Synthetic(workload, 8), 0, 120).replay(rate)
    calls = Fleet(peers.RoundRobin(1, limits, Random(0)), replay).run()

    expected, totals = on_the_engine_itself(calls, limits)

    assert totals.preemptions or not preempts
    assert [call.cached_tokens for call in calls] == [one.cached_tokens for one, _ in expected]
    assert [call.first_token_at for call in calls] == pytest.approx(
        [one.first_token_at for one, _ in expected]
    )
    assert [call.finished_at for call in calls] == pytest.approx([at for _, at in expected])


def job(maker, *segments):
    return maker.job((Turn(segments, 1),), 0)


def peer_with_a_holder(kind):
    """Backend 0 of 2 holds 9 of the job's 10 full blocks."""
    maker, shared = JobMaker(100), Text(1, 900)
    peer = kind(2, Limits(1000, 100), Random(0))
    earlier = job(maker, shared, Text(2, 1))
    peer.cache_changed(0, [Stored(earlier, 0, 9)], 0)
    if isinstance(peer, peers.HistoryPeer):
        peer.holders.add(0, earlier.text_prefixes)
    return peer, job(maker, shared, Text(3, 150))


@pytest.mark.parametrize(
    ("kind", "state", "stays", "leaves"),
    [
        # (q + 150) * 1 against 1,050 * 1
        (peers.KvAware, "q", [899, 0], [901, 0]),
        # 150 * (n + 1) against 1,050
        (peers.KvAware, "n", [5, 0], [7, 0]),
        # q / 100 against the credit of 9 blocks
        (peers.Dynamo, "q", [899, 0], [901, 0]),
        # 3 * 0.9 against 2 for the longest queue plus 2 * KV use
        (
            peers.LlmD,
            "gauges",
            [Gauges(9, 5, 0.34), Gauges(0, 0, 0)],
            [Gauges(9, 5, 0.36), Gauges(0, 0, 0)],
        ),
        # 2 * 0.9 against 1 for the longest queue plus KV use
        (
            peers.LlmDPrecise,
            "gauges",
            [Gauges(9, 5, 0.79), Gauges(0, 0, 0)],
            [Gauges(9, 5, 0.81), Gauges(0, 0, 0)],
        ),
        # 18 s at 33,300 tokens a second
        (peers.LlmDTokenLoad, "q", [595_000, 0], [605_000, 0]),
        # more than 64 apart, and more than 1.5 times
        (peers.CacheAware, "n", [64, 0], [65, 0]),
        (peers.CacheAware, "n", [300, 200], [301, 200]),
        # hot above the mean plus 2 * sqrt(mean), rounded up: 5 + 5, then 6 + 5
        (peers.Smg, "n", [10, 0], [12, 0]),
    ],
)
def test_each_baseline_leaves_a_holder_where_its_formula_says(kind, state, stays, leaves):
    for values, expected in ((stays, 0), (leaves, 1)):
        peer, request = peer_with_a_holder(kind)
        setattr(peer, state, list(values))
        assert peer.route(Call.of(request, 0), 0) == expected


@pytest.mark.parametrize(
    ("kind", "strangers", "expected"),
    [(peers.LMetric, 0, [0, 1]), (peers.LMetric, 2, [0, 0]), (peers.KvAware, 0, [0, 0])],
)
def test_the_guard_turns_away_the_second_in_a_row_of_a_class_that_outgrows_its_holder(
    kind, strangers, expected
):
    """One holder of two backends is outgrown by more than half of the requests."""
    peer, request = peer_with_a_holder(kind)
    short, chosen = job(JobMaker(100), Text(9, 10)), []
    for one in [short] * strangers + [request] * 2:
        chosen.append(peer.choose(one)[0])
    assert chosen[strangers:] == expected


def test_only_the_baselines_that_see_images_find_them_again():
    traffic = SessionTraffic(Synthetic("images", 12), 40, 60)
    hit_rates = {router: simulate(router, traffic, 8, 4, 0).hit_rate for router in ROUTERS}
    for router in (OURS, "llm-d", "llm-d token load", "LMetric + index"):
        assert hit_rates[router] > 0.9
    for router in ("round-robin", "LMetric", "kv_aware"):
        assert hit_rates[router] < 0.7


def test_images_are_part_of_a_block_but_not_of_the_text():
    maker = JobMaker(100)
    one, other = (job(maker, Text(1, 150), Image(n, 640, 640), Text(2, 10)) for n in (7, 8))
    assert one.text_prefixes == other.text_prefixes
    assert [a == b for a, b in zip(one.blocks, other.blocks, strict=True)] == [True] + [False] * 4


class Watched(Warmroute):
    most_held = exact = 0

    def finish(self, call, now):
        self.most_held = max(self.most_held, self.dispatcher.held)
        self.exact += call.note.predicted_tokens == call.cached_tokens
        super().finish(call, now)


def test_the_index_predicts_the_simulated_engines_and_follows_their_evictions():
    router = Watched(4, Limits(600, BLOCK_TOKENS), Random(0))
    Fleet(router, SessionTraffic(Synthetic("images", 64), 0, 200).replay(1)).run()
    assert router.exact >= 0.95 * 210
    assert all(0 < cache.table.blocks < 600 and not cache.skipped for cache in router.caches)


def test_an_overloaded_fleet_holds_requests_and_all_state_drains():
    router = Watched(2, Limits(600, BLOCK_TOKENS), Random(0))
    calls = Fleet(router, SessionTraffic(Synthetic("tenants"), 0, 300).replay(60)).run()
    assert router.most_held > 10
    assert all(call.finished_at for call in calls)
    assert (router.dispatcher.held, router.dispatcher.wake_at) == (0, None)
    for target in router.ranks:
        assert (target.in_flight, target.queued_tokens, target.context_tokens) == (0, 0, 0)
        assert (target.starting, target.starting_tokens, target.prefills) == (0, 0, {})


def test_a_slow_engine_is_found_out_and_gets_less():
    router = Warmroute(4, Limits(2900, BLOCK_TOKENS), Random(0))
    replay = SessionTraffic(Synthetic("chat", 64), 300, 600).replay(20)
    calls = Fleet(router, replay, slowdowns=[3, 1, 1, 1]).run()[replay.measured]
    slow, *others = (target.slowdown.factor for target in router.ranks)
    assert 2 < slow / max(others) < 4
    assert sum(call.backend == 0 for call in calls) < len(calls) / 8


@pytest.fixture
def trace(tmp_path):
    lines = [
        {"timestamp": 100 * n, "input_length": 1100, "output_length": 5, "hash_ids": [0, n % 5, n]}
        for n in range(40)
    ]
    path = tmp_path / "mine.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_the_command_compares_routers_on_a_trace_and_does_not_repeat_a_run(trace, tmp_path):
    arguments = ["--trace", trace, "--backends", "2", "--seeds", "2", "--high-rate", "5"]
    arguments += ["--exhaustive", "--results", tmp_path / "runs.jsonl"]
    first = CliRunner().invoke(main, [*arguments, "--plot", tmp_path / "plot.png"])
    again = CliRunner().invoke(main, arguments)
    assert (first.exit_code, again.exit_code) == (0, 0)
    assert "| mine | 2 | high, 5 |" in first.stdout
    assert len(first.stderr.splitlines()) == 3 * 2 * len(ROUTERS)
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


class Scripted(Grid):
    """A router's mean TTFT is 1 over its capacity, and it keeps the SLO up to that rate."""

    def __init__(self, capacities):
        super().__init__({}, None, print)
        self._scripted = capacities

    def run(self, row, seed, router):
        capacity = self._scripted[router][seed]
        return Figures(1 / capacity, 1, 1, 1, float(row.rate <= capacity))


def test_only_the_baselines_near_the_best_are_repeated_and_each_is_compared_on_its_own_seeds():
    routers = {OURS: [1, 4], "SMG": [10, 1], "Dynamo": [9, 9], "round-robin": [8]}
    row = Row("chat", 8, 1)
    compared = report.Comparison(row, "high", Scripted(routers).figures([row], 2, routers)[row])
    assert [len(runs) for runs in compared.runs.values()] == [2, 2, 2, 1]
    assert compared.best == "Dynamo"
    assert compared.ratios("Dynamo")[0] == pytest.approx(9 * (1 + 1 / 4) / 2)
    assert compared.ratios("round-robin")[0] == pytest.approx(8)


def test_a_baseline_that_was_behind_runs_again_if_the_leader_was_only_lucky():
    routers = {OURS: [1, 1], "SMG": [10, 1], "Dynamo": [5, 5], "round-robin": [1]}
    row = Row("chat", 8, 1)
    compared = report.Comparison(row, "high", Scripted(routers).figures([row], 2, routers)[row])
    assert (compared.best, len(compared.runs["round-robin"])) == ("Dynamo", 1)


def test_capacity_is_found_within_a_step_and_compared_with_shipping_peers_alone():
    routers = {OURS: [50], "LMetric + index": [40], "SMG": [10], "llm-d": [2.7], "Dynamo": [0.1]}
    row = Row("chat", 8, 10)
    found = Scripted(routers).capacities([row], 1, routers)
    assert list(found[row]) == list(routers)[:-1]
    for router, rates in found[row].items():
        assert rates == pytest.approx(routers[router], rel=STEP - 1)
    ratio = found[row][OURS][0] / found[row]["SMG"][0]
    assert f"| the best peer |  |  | {ratio:.2f}x |" in report.capacity_table(found)
    assert Scripted({OURS: [0.1]}).capacities([row], 1, [OURS]) == {row: {OURS: [0]}}


def test_the_command_names_what_is_wrong_with_a_trace(trace):
    assert "needs --high-rate" in CliRunner().invoke(main, ["--trace", trace]).stderr
    trace.write_text(trace.read_text() + "\n{")
    assert "line 41" in CliRunner().invoke(main, ["--trace", trace]).stderr
