import math

from hypothesis import given, settings
from hypothesis import strategies as st

from router.cache.encoder import EncoderCache
from router.policy import costs
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage
from tests.policy.builder import Fleet, text

COUNTS = st.sampled_from([0, 1, 7, 5000, 2**31 - 1])
STEPS = st.one_of(
    st.tuples(st.just("send"), st.sampled_from([0, 40, 20_000]), st.booleans(), st.booleans()),
    st.tuples(st.just("first_token"), st.integers(0, 9)),
    st.tuples(
        st.just("close"),
        st.integers(0, 9),
        st.booleans(),
        st.none() | st.builds(Usage, COUNTS, st.none() | COUNTS, st.none() | COUNTS),
    ),
    st.tuples(st.just("report"), st.integers(0, 1), COUNTS, COUNTS, st.floats(0, 1)),
    st.tuples(st.just("wait"), st.sampled_from([0.001, 0.3, 4000])),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_any_order_of_steps_keeps_costs_finite_and_leaves_the_ledger_empty(steps):
    fleet, bookings = Fleet(2), []
    for step in steps:
        match step:
            case "send", tokens, streamed, known:
                what = text(tokens) if known else Prompt.unknown(tokens)
                bookings += filter(None, [fleet.send(what, streamed=streamed)])
            case "first_token", number if bookings:
                bookings[number % len(bookings)].first_token(fleet.now)
            case "close", number, served, usage if bookings:
                bookings[number % len(bookings)].close(served, usage, fleet.now)
            case "report", number, *gauges:
                fleet.report(fleet.targets[number], *gauges)
            case "wait", seconds:
                fleet.now += seconds
        bookings += [booking for _, booking in fleet.release()]
        assert fleet.dispatcher.wake_at is None or fleet.dispatcher.wake_at > fleet.now
        assert all(min(t.in_flight, t.queued_tokens, t.starting) >= 0 for t in fleet.targets)
        assert all(0 <= sum(terms.values()) < math.inf for terms in fleet.terms(text(100)))

    fleet.now += 60
    for booking in bookings + [booking for _, booking in fleet.release()]:
        booking.close(False, None, fleet.now)
    assert fleet.dispatcher.held == 0
    for target in fleet.targets:
        assert (target.in_flight, target.queued_tokens, target.context_tokens) == (0, 0, 0)
        assert (target.sequences, target.reread_tokens) == (0, 0)
        assert (target.starting, target.starting_tokens, target.prefills) == (0, 0, {})


def test_old_requests_of_a_backend_that_rejoined_do_not_touch_its_new_count():
    fleet = Fleet(1)
    old = [fleet.send(text(10)) for _ in range(10)]
    fleet.targets.clear()
    rejoined = fleet.add()
    fleet.send(text(10))
    for booking in old:
        booking.close(True, None, fleet.now)
    assert (rejoined.in_flight, rejoined.queued_tokens) == (1, 10)


def test_what_is_remembered_of_past_prompts_is_bounded(monkeypatch):
    monkeypatch.setattr(costs, "MAX_PREFIXES", 5)
    fleet, prefixes = Fleet(2), [text(1600) for _ in range(20)]
    for prefix in prefixes:
        fleet.serve(prefix)
        fleet.serve(prefix + text(100))
    credited = [any(terms["rent"] for terms in fleet.terms([*one, 0])) for one in prefixes]
    assert credited == [False] * 15 + [True] * 5


def test_the_encoder_cache_drops_the_least_recently_used_but_keeps_an_oversized_newcomer():
    cache = EncoderCache(100)
    for identifier in "abac":
        cache.store(identifier, 40)
    assert [identifier in cache for identifier in "abc"] == [True, False, True]
    cache.remove("a")
    cache.remove("never stored")
    assert (len(cache), cache.tokens) == (1, 40)
    cache.store("video", 500)
    assert ("video" in cache, len(cache)) == (True, 1)
    cache.clear()
    assert (len(cache), cache.tokens) == (0, 0)
