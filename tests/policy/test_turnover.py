"""The price of a cache's turnover, and what it must leave as it is."""

import pytest
from pytest import approx

from tests.policy.builder import Fleet, text


def count_for_a_while(fleet, hits_per_s, misses_per_s):
    """By target, from counters that start anywhere. Each cache has 16,000 tokens."""
    for second in range(1000, 1030):
        fleet.now += 1
        for target, hits, misses in zip(fleet.targets, hits_per_s, misses_per_s, strict=True):
            target.cache.capacity_blocks = 1000
            fleet.report(target, hit_tokens=second * hits, missed_tokens=second * misses)


def test_new_tokens_cost_more_where_the_cache_turns_over_faster():
    fleet = Fleet(2)
    count_for_a_while(fleet, hits_per_s=(10_000, 10_000), misses_per_s=(1700, 500))
    shares = [terms["memory"] / terms["prefill"] for terms in fleet.terms(text(1600))]
    assert shares == approx([0.875, 0.25])  # 9 hits for each miss, and refills of 0.11 and 0.03
    assert fleet.counts(fleet.chosen(text(1600)) for _ in range(4)) == [0, 4]


@pytest.mark.parametrize("why", ["nothing is hit", "a tier keeps it", "it has restarted"])
def test_they_cost_no_more_if_nothing_is_lost(why):
    fleet = Fleet(1)
    (target,) = fleet.targets
    target.cache.expect_tier(why == "a tier keeps it")
    count_for_a_while(fleet, [0 if why == "nothing is hit" else 10_000], [1600])
    if why == "it has restarted":
        count_for_a_while(fleet, [0], [0])
    assert fleet.terms(text(1600))[0]["memory"] == approx(0, abs=1e-6)


@pytest.mark.parametrize(("held", "new", "misses"), [(1600, 2400, 8000), (320, 4000, 1600)])
def test_a_long_turn_stays_with_its_conversation_on_an_idle_fleet(held, new, misses):
    fleet, history = Fleet(2), text(held)
    count_for_a_while(fleet, hits_per_s=(20 * misses, 0), misses_per_s=(misses, 0))
    fleet.hold(fleet.targets[0], history)
    assert fleet.targets.index(fleet.chosen(history + text(new))) == 0


def test_a_rate_lapses_when_reports_stop():
    fleet = Fleet(2)
    count_for_a_while(fleet, hits_per_s=(10_000, 10_000), misses_per_s=(1600, 1600))
    for _ in range(600):
        fleet.now += 1
        fleet.report(fleet.targets[1], hit_tokens=1029 * 10_000, missed_tokens=1029 * 1600)
    assert fleet.terms(text(1600))[0]["memory"] == approx(0, abs=1e-6)


@pytest.mark.parametrize("misses", [0, 1600])
def test_a_popular_prefix_is_copied_between_caches_that_turn_over_alike(misses):
    fleet, shared = Fleet(2), text(1600)
    count_for_a_while(fleet, hits_per_s=(10 * misses,) * 2, misses_per_s=(misses,) * 2)
    fleet.hold(fleet.targets[0], shared)
    chosen = []
    for _ in range(200):
        chosen.append(fleet.serve(shared + text(400)))
    assert all(fleet.counts(chosen))


@pytest.mark.parametrize("hits", [0, 100])
def test_idle_engines_with_nearly_equal_rates_take_turns(hits):
    fleet = Fleet(2)
    count_for_a_while(fleet, hits_per_s=(hits, hits), misses_per_s=(100, 101))
    assert fleet.counts(fleet.serve(text(100)) for _ in range(6)) == [3, 3]


def test_new_prompts_are_not_drawn_to_an_engine_that_caches_nothing():
    fleet = Fleet(2)
    fleet.targets[1].cache.enabled = False  # so its counters stand still
    count_for_a_while(fleet, hits_per_s=(10_000, 0), misses_per_s=(1600, 0))
    assert fleet.counts(fleet.serve(text(1600)) for _ in range(6))[0] >= 3
