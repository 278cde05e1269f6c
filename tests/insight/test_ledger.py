"""Predicted misses against an engine's counters."""

import pytest

from router.insight.ledger import MAX_WAITS, Ledger
from router.insight.tally import UNKNOWN, Tally

NEW, EVICTED = ("new", ""), ("evicted", "1m")


def predict(ledger, is_counted=True):
    """A prompt of 1,000 tokens, of which 400 should miss."""
    sums = ledger.expect(1000, is_counted)["model", ""]
    sums.prompt_tokens += 1000
    sums.tokens[NEW] += 100
    sums.tokens[EVICTED] += 300


@pytest.mark.parametrize(
    ("is_counted", "queried", "computed", "open_tokens", "is_shared", "booked"),
    [
        (True, 1000, 400, 0, False, {NEW: 100, EVICTED: 300}),
        (True, 1000, 200, 0, False, {NEW: 50, EVICTED: 150}),
        (True, 1000, 900, 0, False, {NEW: 100, EVICTED: 300, UNKNOWN: 500}),
        (False, 2000, 800, 0, False, {NEW: 200, EVICTED: 600}),
        (True, 1500, 900, 500, False, {NEW: 100, EVICTED: 300}),
        (True, 5000, 4400, 0, False, {NEW: 100, EVICTED: 300}),
        (False, 2000, 800, 0, True, {NEW: 100, EVICTED: 300}),
    ],
    ids=["right", "fewer", "more", "longer", "open request", "others", "others seen"],
)
def test_counters_correct_only_what_nothing_else_explains(
    is_counted, queried, computed, open_tokens, is_shared, booked
):
    ledger = Ledger(tally := Tally())
    predict(ledger, is_counted)
    ledger.read(0, 0, open_tokens, is_shared)  # which was under way
    assert not tally
    ledger.read(queried, computed, open_tokens, is_shared)
    assert tally.total().tokens == booked


def test_what_replies_reported_is_not_booked_twice():
    ledger = Ledger(tally := Tally())
    predict(ledger)
    ledger.note_reported(700, 600)
    ledger.read(1700, 1000, 0, False)
    assert ledger.read(50, 50, 0, False) == 0
    assert sum(tally.total().tokens.values()) == 450


def test_predictions_stand_if_the_counters_never_move():
    ledger = Ledger(tally := Tally())
    predict(ledger)
    for _ in range(MAX_WAITS + 2):
        ledger.read(0, 0, 0, False)
    assert tally.total().tokens == {NEW: 100, EVICTED: 300}
