import pytest
from pytest import approx

from router.cache.events import BlockRemoved, BlockStored
from router.policy.target import LOAD_TOKEN_S, OVERHEAD_S, PULL_TOKEN_S, prefill_work
from router.protocol.prompt import Layout, Prompt, pack_tokens
from router.protocol.replies import Usage
from tests.policy.builder import Fleet, text


def with_a_holder(size=2, tokens=16_000, **options):
    fleet, history = Fleet(size, **options), text(tokens)
    fleet.connect()
    fleet.hold_in_tier(fleet.targets[0], history)
    return fleet, history


def test_a_turn_stays_with_its_idle_holder_and_explain_shows_the_pull_that_it_passed_over():
    fleet, history = with_a_holder()
    demand = fleet.demand(history + text(100), may_pull=True)
    chosen, (home, away) = fleet.dispatcher.explain(demand, fleet.now)
    assert (chosen, home.source, away.source) == (fleet.targets[0], None, fleet.targets[0])
    assert away.hit.pulled_tokens == away.hit.tokens == 16_000
    assert away.terms["prefill"] == home.terms["prefill"]
    assert away.terms["transfer"] > 16_000 * (PULL_TOKEN_S + LOAD_TOKEN_S)


@pytest.mark.parametrize("ending", ["first token", "close"])
def test_a_draining_source_is_needed_until_the_first_token(ending):
    fleet, history = with_a_holder()
    old, heir = fleet.targets
    fleet.drain(old)
    booking = fleet.send(history + text(100), may_pull=True)
    assert (booking.target, booking.source, old.pulls_served) == (heir, old, 1)
    assert booking.forecast.hit.tokens == 16_000
    assert 0.3 < booking.first_token_s < prefill_work(0, 16_000)
    if ending == "first token":
        booking.first_token(fleet.now)
        assert old.pulls_served == 0
    booking.close(False, None, fleet.now)
    assert old.pulls_served == 0


@pytest.mark.parametrize("why", ["forbidden", "unproven", "down", "content", "short", "batch"])
def test_no_source_is_named(why):
    fleet, history = with_a_holder(tokens=160 if why == "short" else 16_000)
    holder, other = fleet.targets
    holder.available = why != "down"
    if why == "unproven":
        other.sources.clear()
    what = Prompt.whole(Layout(pack_tokens(history + text(9)), is_content=why == "content"))
    booking = fleet.send(what, on=other, may_pull=why != "forbidden", batch=1 + (why == "batch"))
    assert (booking.source, booking.forecast.hit.tokens) == (None, 0)


def test_pulls_at_once_are_shared_by_the_holders():
    fleet, history = with_a_holder(4)
    a, b, c, d = fleet.targets
    fleet.hold_in_tier(b, history)
    sent = [fleet.send(history + text(9), on=one, may_pull=True) for one in (c, d)]
    assert {booking.source for booking in sent} == {a, b}


def test_a_copy_costs_more_in_a_tier_that_is_full():
    fleet, history = with_a_holder(3)
    stored = BlockStored([1], None, [], 0, medium="CPU")
    fleet.targets[2].cache.apply([stored, BlockRemoved([1], "CPU")], fleet.now)
    costs_s = [terms["eviction"] for terms in fleet.terms(history + text(9), may_pull=True)]
    assert costs_s == approx([share * prefill_work(0, 16_000) for share in (0, 0.3, 1.5)])


def test_a_hot_prefix_spreads_by_pull():
    fleet, hot = with_a_holder(4, 8000)
    sent = []
    for _ in range(60):
        sent.append(fleet.send(hot + text(20), may_pull=True))
        fleet.now += 0.2
        sent[-1].first_token(fleet.now)
    assert min(fleet.counts(booking.target for booking in sent)) > 5
    assert all(booking.forecast.hit.tokens == 8000 for booking in sent)


def pull_once(fleet, seconds, cached=16_000):
    fleet.hold_in_tier(fleet.targets[0], history := text(16_000))
    booking = fleet.send(history + text(10), on=fleet.targets[1], may_pull=True)
    fleet.now += seconds
    booking.first_token(fleet.now)
    booking.close(True, Usage(16_010, cached if booking.source else 0, 1), fleet.now)
    return booking


def test_the_time_of_a_pull_is_learnt_apart_from_prefill():
    fleet, _ = with_a_holder()
    for _ in range(40):
        fleet.serve(text(4000))
        booking = pull_once(fleet, 0.15)
    assert booking.first_token_s == approx(0.15, rel=0.2)
    assert fleet.send(text(4000)).first_token_s == approx(OVERHEAD_S + prefill_work(0, 4000), 0.1)


def test_a_pull_that_failed_teaches_nothing_and_slow_ones_are_tried_again():
    fleet, _ = with_a_holder()
    fleet.serve(text(4000))
    pull_once(fleet, 9, cached=0)
    assert pull_once(fleet, 9).source
    assert not pull_once(fleet, prefill_work(0, 16_000)).source
    for _ in range(1000):
        fleet.serve(text(16))
    assert pull_once(fleet, 0.4).source


@pytest.mark.parametrize(("deferred", "is_held"), [(0, True), (3, False)])
def test_requests_that_wait_for_a_transfer_do_not_make_an_engine_busy(deferred, is_held):
    fleet = Fleet(1)
    fleet.report(fleet.targets[0], running=2, waiting=3, deferred=deferred)
    assert (fleet.send(text(100)) is None) == is_held
