"""A late layout is matched against the index as it was, and a race is never called exact."""

import random

import pytest

from router.cache import tree
from router.cache.in_flight import MAX_IN_FLIGHT
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage
from tests.cache.model import (
    BLOCK,
    CLEARED,
    Rig,
    hashes_only,
    layout_of,
    removed,
    side_stored,
    span,
)

P = layout_of(span(1, 6, extra=1))
BRANCH = layout_of(span(1, 4) + span(2, 2, extra=1))
OTHER = layout_of(span(9, 3, extra=1))
UNKNOWN = Prompt.unknown(20)


@pytest.fixture
def rig():
    return Rig()


def settled_blocks(forecast, layout):
    forecast.settle(layout, [])
    assert forecast.prediction.prompt.exact
    return forecast.prediction.hit.tokens // BLOCK


@pytest.mark.parametrize("seed", range(20))
def test_a_match_at_a_moment_is_the_match_that_was_made_then(seed):
    chance, rig = random.Random(seed), Rig()
    layouts = [
        layout_of([t for _ in range(chance.randint(1, 4)) for t in span(chance.randrange(3), 2)])
        for _ in range(12)
    ]
    keeper = Rig(rig.index)  # a run that nobody holds is pruned, and its past with it
    for layout in layouts:
        keeper.store(layout)
    rig.publish(hashes_only(rig.store(OTHER)))
    if seed % 2:
        rig.publish(side_stored(rig.store(OTHER)))
    past, sent = [], []
    for _ in range(60):
        layout = chance.choice(layouts)
        hashes = rig.engine.hashes(layout)
        some = hashes[chance.randrange(len(hashes)) :]
        past.append((rig.index.clock.mark(), [rig.hit(one).tokens for one in layouts]))
        match chance.randrange(7):
            case 0 | 1:
                rig.publish(rig.engine.compute(layout))
            case 2:
                rig.publish(rig.engine.remove(some))
            case 3:
                sent.append(rig.send(layout))
            case 4 if sent:
                sent.pop().close(False, rig.now)
            case 5 if seed % 2:
                rig.publish(chance.choice([side_stored(some), removed(some, group_idx=1)]))
            case 6:
                held = hashes[: rig.engine.held(layout)]
                rig.publish(chance.choice([hashes_only(held), removed(some, "CPU")]))

    for moment, hits in past:
        prompts = map(Prompt.whole, layouts)
        assert [rig.index.match_at(moment, one, [rig.cache])[0].tokens for one in prompts] == hits


def test_its_own_blocks_are_no_hit(rig):
    rig.store(BRANCH)
    forecast = rig.send(UNKNOWN)
    rig.store(P, first=4)
    assert settled_blocks(forecast, P) == 4
    assert forecast.stayed_exact()
    assert (forecast.hit.tokens, forecast.prompt) == (0, UNKNOWN)


def test_its_own_claim_is_no_hit(rig):
    forecast = rig.send(Prompt(BRANCH, 4 * BLOCK, 30, False))
    assert settled_blocks(forecast, P) == 0


def test_a_settled_prediction_can_be_wrong(rig):
    rig.store(P)
    forecast = rig.send(UNKNOWN)
    assert settled_blocks(forecast, P) == 6
    assert forecast.stayed_exact()
    assert rig.reply(forecast, 2 * BLOCK, len(P)) == "phantom"


def test_the_best_hit_is_what_a_candidate_held_then(rig):
    other = Rig(rig.index)
    other.store(BRANCH)
    forecast = rig.send(UNKNOWN)
    other.store(P, first=4)
    assert forecast.settle(P, [rig.cache, other.cache]) == 4 * BLOCK
    assert forecast.prediction.hit.tokens == 0


def test_it_stays_an_estimate_once_the_past_is_forgotten(monkeypatch):
    monkeypatch.setattr(tree, "MAX_CHANGES", 100)
    rig = Rig()
    forecast = rig.send(UNKNOWN)
    for number in range(100):
        rig.store(layout_of(span(10 + number, 1)))
    rig.store(P)
    assert forecast.settle(P, []) is None
    assert not forecast.stayed_exact()
    assert settled_blocks(rig.send(UNKNOWN), P) == 6


def test_history_keeps_a_prompt_whose_check_comes_after_the_reply():
    rig = Rig(events=False)
    rig.reply(rig.send(P), 0)
    forecast = rig.send(UNKNOWN)
    forecast.close(True, rig.now)
    assert settled_blocks(forecast, P) == 6
    forecast.learn(P, rig.now)
    assert forecast.check(Usage(len(P), 0, 1), parallel=False) == "history"
    assert rig.blocks(P) == 6


def test_two_requests_that_race_for_a_prefix_are_both_in_doubt(rig):
    first, second, unrelated = rig.send(P), rig.send(BRANCH), rig.send(OTHER)
    assert [one.stayed_exact() for one in (first, second, unrelated)] == [False, False, True]


def test_a_claim_is_sure_once_its_prompt_is_computed(rig):
    first = rig.send(P)
    first.note_computed(rig.now)
    second = rig.send(BRANCH)
    assert second.hit.pending_tokens == 4 * BLOCK
    assert first.stayed_exact()
    assert second.stayed_exact()


@pytest.mark.parametrize(("late", "is_exact"), [(None, False), (BRANCH, False), (OTHER, True)])
def test_an_earlier_request_is_a_rival_until_its_layout_shows_otherwise(rig, late, is_exact):
    earlier, forecast = rig.send(UNKNOWN), rig.send(P)
    if late:
        earlier.learn(late, rig.now)
    assert forecast.stayed_exact() == is_exact


@pytest.mark.parametrize(("late", "is_exact"), [(None, False), (BRANCH, False), (OTHER, True)])
def test_a_later_request_may_overtake_it_until_its_layout_shows_otherwise(rig, late, is_exact):
    forecast, later = rig.send(P), rig.send(UNKNOWN)
    if late:
        later.learn(late, rig.now)
    assert forecast.stayed_exact() == is_exact


def test_a_settled_request_may_have_been_overtaken_by_one_whose_client_left(rig):
    forecast = rig.send(UNKNOWN)
    rig.send(BRANCH).close(False, rig.now)
    assert settled_blocks(forecast, P) == 0
    assert not forecast.stayed_exact()


@pytest.mark.parametrize(("borrowed", "is_exact"), [(BRANCH, False), (OTHER, True)])
def test_an_estimate_may_leave_its_borrowed_layout_before_its_known_part_ends(
    rig, borrowed, is_exact
):
    rig.store(P, stop=4)
    rig.send(Prompt(borrowed, len(borrowed) - 1, 10 * BLOCK, False))
    assert rig.send(P).stayed_exact() == is_exact


def test_nothing_overtakes_a_computed_prompt(rig):
    forecast = rig.send(P)
    forecast.note_computed(rig.now)
    rig.send(UNKNOWN)
    assert forecast.stayed_exact()


@pytest.mark.parametrize("are_announced", [False, True])
def test_more_later_requests_than_are_tracked_are_a_doubt(rig, are_announced):
    forecast = rig.send(P)
    for number in range(MAX_IN_FLIGHT):
        layout = layout_of(span(10 + number, 2, extra=1))
        rig.send(layout)
        if are_announced:
            rig.store(layout)
    assert not forecast.stayed_exact()


@pytest.mark.parametrize(("pause_s", "is_exact"), [(0, False), (2, True)])
def test_the_engine_may_have_computed_a_request_whose_client_left(rig, pause_s, is_exact):
    rig.send(BRANCH).close(False, rig.now)
    rig.wait(pause_s)
    assert rig.send(P).stayed_exact() == is_exact


@pytest.mark.parametrize(("first", "is_exact"), [(3, False), (4, True)])
def test_an_eviction_puts_in_doubt_only_the_hit_that_it_cuts(rig, first, is_exact):
    hashes = rig.store(P)
    forecast = rig.send(BRANCH)
    rig.publish(removed(hashes[first:]))
    assert forecast.stayed_exact() == is_exact


@pytest.mark.parametrize("clears", [False, True])
def test_lost_events_are_a_doubt_until_the_cache_has_turned_over(rig, clears):
    rig.cache.capacity_blocks = 6
    before = rig.send(OTHER)
    rig.on_loss(1)
    assert not before.stayed_exact()
    rig.publish(removed(rig.store(OTHER)))
    assert not rig.send(OTHER).looks_exact
    rig.publish(CLEARED if clears else removed(rig.store(OTHER)))
    assert rig.send(P).stayed_exact()


@pytest.fixture
def windowed(rig):
    """It holds P, and the two blocks of a window at its end."""
    rig.publish(side_stored(rig.store(P)[-2:], "sliding_window", 2 * BLOCK))
    return rig


def test_no_hit_ends_where_the_known_part_of_a_prompt_does(windowed):
    windowed.send(Prompt(P, 3 * BLOCK, 40, False))
    assert windowed.blocks(BRANCH) == 0


def test_a_late_layout_claims_nothing_that_its_events_did_not_keep(windowed):
    forecast = windowed.send(UNKNOWN)
    windowed.store(BRANCH, first=4)
    forecast.learn(BRANCH, windowed.now)
    assert windowed.blocks(BRANCH) == 0
