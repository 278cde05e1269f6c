"""The simulator's CPU tiers, pulls, rollouts and replicas, and the policy on them."""

from random import Random

import pytest
from click.testing import CliRunner

from bench.simulator import agents, peers
from bench.simulator.__main__ import main
from bench.simulator.engine import Stored
from bench.simulator.fleet import Fleet, Router
from bench.simulator.jobs import JobMaker
from bench.simulator.product import Warmroute
from bench.simulator.runs import OURS, POOLED, REPLICAS, WITHOUT_PULLS, figures_of, simulate
from bench.simulator.tier import LOAD_TOKEN_S, PULL_TOKEN_S, Offloaded, Tier
from bench.simulator.traffic import BLOCK_TOKENS, Replay, SessionTraffic
from router.tools.engine.scheduler import Limits
from router.tools.loadtest.workloads import Synthetic, Text, Turn


class Scripted(Router):
    def route(self, call, now):
        return call.ticket[0]

    def source_of(self, call):
        return call.ticket[1]


def play(steps, gpu_blocks=150, tier_blocks=1000, times_s=None):
    """A step is a prompt's texts, a backend and a source. Blocks have 100 tokens, replies 300."""
    maker = JobMaker(100)
    jobs = iter([(maker.job((Turn(texts, 300),), 0), route) for texts, *route in steps])
    times_s = times_s or [10 * at for at in range(len(steps))]
    replay = Replay(times_s, slice(None), lambda: next(jobs), lambda _: None)
    return Fleet(Scripted(3, Limits(gpu_blocks, 100), Random(0)), replay, (), tier_blocks).run()


def ttft_s(call):
    return call.first_token_at - call.sent_at


A, B, C = ((Text(number, 10_001),) for number in range(3))


def test_a_tier_evicts_the_least_recently_used_prompt_from_its_tail():
    tier = Tier(6)
    tier.store([1, 2, 3])
    tier.store([4, 5, 6])
    assert tier.store([1, 7, 8]) == Offloaded([7, 8], [3, 2])
    assert (tier.reach([1, 2, 3], 0, 3), tier.reach([9, 5, 6], 1, 3)) == (1, 3)


def test_what_the_gpu_has_lost_is_loaded_from_the_tier():
    _, _, again, on_gpu = play([(one, 0, None) for one in (A, B, A, A)], gpu_blocks=104)
    assert again.cached_tokens == on_gpu.cached_tokens == 10_000
    assert ttft_s(again) - ttft_s(on_gpu) == pytest.approx(10_000 * LOAD_TOKEN_S)


def test_a_pull_takes_both_copies_and_leaves_the_prompt_in_the_pullers_tier():
    _, pulled, on_gpu, onward = play([(A, 0, None), (A, 1, 0), (A, 1, 0), (A, 2, 1)])
    assert [one.pulled_tokens for one in (pulled, on_gpu, onward)] == [10_000, 0, 10_000]
    assert ttft_s(pulled) - ttft_s(on_gpu) == pytest.approx(10_000 * (LOAD_TOKEN_S + PULL_TOKEN_S))


def test_a_source_serves_only_its_tier_and_is_not_refreshed_by_that():
    steps = [(A, 0, None), (B, 0, None), (A, 1, 0), (C, 0, None), (A, 2, 0), (A, 0, None)]
    calls = play(steps, gpu_blocks=1000, tier_blocks=200)
    assert [call.cached_tokens for call in calls[2:]] == [10_000, 0, 0, 10_000]


def test_pulls_from_one_source_share_its_link():
    _, first, second = play([(A, 0, None), (A, 1, 0), (A, 2, 0)], times_s=[0, 10, 10])
    assert ttft_s(second) - ttft_s(first) == pytest.approx(10_000 * PULL_TOKEN_S)


@pytest.mark.parametrize("kind", [peers.KvAware, peers.Dynamo, peers.LlmD, peers.LlmDTokenLoad])
def test_a_baseline_that_reads_events_finds_a_prompt_in_a_tier_until_its_engine_is_replaced(kind):
    peer, job = kind(8, Limits(1000, 100), Random(0)), JobMaker(100).job((Turn(A, 1),), 0)
    peer.cache_changed(5, [Stored(job, 0, 100), Offloaded(job.blocks, []), job.blocks], 0)
    assert peer.choose(job)[0] == 5
    peer.replaced(5, 0)
    assert not any(peer.matched(job.blocks))


class Watched(Warmroute):
    exact = 0

    def finish(self, call, now):
        self.exact += not call.is_warming and call.note.predicted_tokens == call.cached_tokens
        super().finish(call, now)


def test_a_rollout_with_pulls_keeps_the_hits_and_lets_every_old_engine_stop():
    traffic, hit_rates = SessionTraffic(Synthetic("agents", 24), 150, 300), []
    for kind, backends in ((Watched, ()), (peers.KvAware, range(3)), (Watched, range(3))):
        router, replay = kind(3, Limits(500, BLOCK_TOKENS), Random(0)), traffic.replay(4)
        replacements = [(replay.arrivals_s[160] + 15 * one, one) for one in backends]
        calls = Fleet(router, replay, (), 3000, replacements).run()
        hit_rates.append(figures_of(calls[replay.measured]).hit_rate)
    undisturbed, dropped, moved = hit_rates
    assert dropped + 0.03 < moved > undisturbed - 0.01
    assert router.exact > 0.95 * len(calls)
    assert not any(rank.is_draining or rank.pulls_served for rank in router.ranks)


@pytest.fixture
def short_past(monkeypatch):
    monkeypatch.setattr(agents, "PAST_TOKENS", 700_000)


def test_agents_start_with_their_history_cached_and_every_variant_serves_them(short_past):
    traffic = agents.AgentTraffic("pausing-agents", 2, 0, 0, 60)
    without = simulate(OURS, traffic, 2, 1, 0).hit_rate
    for router in (OURS, WITHOUT_PULLS, POOLED, REPLICAS):
        assert simulate(router, traffic, 2, 1, 0, tier_gb=200).hit_rate > without + 0.03


@pytest.mark.parametrize(("rate", "is_enough"), [(7, True), (14, False)])
def test_the_engines_needed_exceed_the_fleet_where_the_slo_breaks(rate, is_enough):
    class Asked(Warmroute):
        def route(self, call, now):
            self.needed = self.dispatcher.engines_needed(self.ranks, now)
            return super().route(call, now)

    router = Asked(1, Limits(2900, BLOCK_TOKENS), Random(0))
    replay = SessionTraffic(Synthetic("agents"), 100, 600).replay(rate)
    within_slo = figures_of(Fleet(router, replay).run()[replay.measured]).within_slo
    assert (within_slo >= 0.9) == is_enough
    assert 0.6 < router.needed < 1 if is_enough else router.needed > 1


def test_the_command_reports_a_rollout(short_past):
    arguments = "--rollout --workload quick-agents --tier-gb 200 --backends 2 --seeds 1"
    result = CliRunner().invoke(main, f"{arguments} --requests 20 --baseline SMG".split())
    assert [line.split(" | ")[3] for line in result.stdout.splitlines()[4:]] == [
        "no rollout",
        OURS,
        "SMG",
    ]
