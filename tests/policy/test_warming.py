"""New and draining targets, and the figures for an autoscaler."""

import pytest
from pytest import approx

from router.policy import prefixes
from router.policy.target import prefill_work
from router.policy.warming import PIECE_TOKENS, SOURCE_WAIT_S, WARM_S
from router.protocol.prompt import Layout, Prompt, pack_tokens
from tests.policy.builder import Fleet, prompt, text


def warm_fully(fleet, served=True):
    sent = []
    for _ in range(60):
        for booking in fleet.warm():
            booking.close(served, None, fleet.now)
            sent.append(booking)
    return sent


def layouts(bookings):
    return [booking.forecast.prompt.layout for booking in bookings]


def with_a_newcomer(**options):
    fleet, hot = Fleet(1, **options), text(1600)
    for _ in range(5):
        fleet.serve(hot + text(200))
    new = fleet.add()
    new.is_new = True
    return fleet, hot, new


def with_a_leaver(size=2, conversations=3, tokens=1600):
    fleet, histories = Fleet(size), [text(tokens) for _ in range(conversations)]
    for history in histories:
        fleet.serve(history, on=fleet.targets[0], pace=1)
    fleet.drain(fleet.targets[0])
    return fleet, histories, fleet.targets[0]


def unmoved(fleet):
    return fleet.dispatcher.unmoved_tokens(fleet.targets[0], fleet.now)


def test_a_new_target_gets_the_hot_prefix_and_only_then_its_share():
    fleet, hot, new = with_a_newcomer()
    (booking,) = fleet.warm()
    assert (booking.target, layouts([booking])[0].tokens) == (new, pack_tokens(hot))
    assert not new.is_new
    assert fleet.counts(fleet.send(text(100)).target for _ in range(20)) == [20, 0]
    booking.close(True, None, fleet.now)
    assert warm_fully(fleet) == []
    assert fleet.chosen(hot + text(10)) is new


@pytest.mark.parametrize("why", ["time is up", "no other", "the other is busy"])
def test_a_new_target_is_not_spared(why):
    fleet, _, new = with_a_newcomer()
    old = fleet.targets[0]
    assert fleet.warm()
    for _ in range(8):
        fleet.send(text(4000), on=old)
    assert fleet.chosen(text(100)) is old
    if why == "time is up":
        fleet.now += WARM_S
    elif why == "no other":
        old.available = False
    else:
        fleet.report(old, running=2, waiting=6)
    assert fleet.send(text(100)).target is new


def test_nothing_changes_without_a_hot_prefix_or_with_another_policy():
    cold = Fleet(2)
    for _ in range(5):
        cold.serve(text(1600), on=cold.targets[0])
    cold.targets[1].is_new = True
    for fleet in (cold, with_a_newcomer(policy="least-loaded")[0]):
        assert fleet.warm() == []
        assert fleet.counts(fleet.send(text(100)).target for _ in range(2)) == [1, 1]


@pytest.mark.parametrize("is_proven", [True, False])
def test_warming_waits_a_moment_for_a_source(is_proven):
    fleet, hot, new = with_a_newcomer()
    fleet.hold_in_tier(fleet.targets[0], hot)
    new.awaits_sources = True
    assert fleet.warm() == []
    if is_proven:
        fleet.connect()
    else:
        fleet.now += SOURCE_WAIT_S
    assert [one.source for one in fleet.warm()] == [fleet.targets[0] if is_proven else None]


def test_only_the_latest_turn_of_what_no_other_holds_is_moved():
    fleet, (first, second, copied), old = with_a_leaver()
    fleet.serve(longer := first + text(640), on=old)
    fleet.hold(fleet.targets[1], copied)
    assert unmoved(fleet) == 2240 + 2 * 1600
    moved = [layout.tokens for layout in layouts(warm_fully(fleet))]
    assert moved == [pack_tokens(longer), pack_tokens(second)]
    assert unmoved(fleet) == 0


def test_conversations_move_by_pull_and_count_until_they_have_arrived():
    fleet, histories, old = with_a_leaver(conversations=1, tokens=8000)
    fleet.hold_in_tier(old, histories[0])
    fleet.connect()
    (booking,) = fleet.warm()
    assert (booking.source, booking.forecast.prompt.total_tokens) == (old, 8000)
    assert (fleet.warm(), unmoved(fleet)) == ([], 8000)
    booking.close(True, None, fleet.now)
    assert (fleet.warm(), unmoved(fleet)) == ([], 0)


def test_a_long_pull_goes_in_pieces():
    fleet, (history,), old = with_a_leaver(conversations=1, tokens=20_000)
    fleet.hold_in_tier(old, history)
    fleet.connect()
    pieces = [(one.source, one.forecast.hit.pulled_tokens) for one in warm_fully(fleet)]
    assert pieces == [(old, 8192), (old, 8192), (old, 20_000 - 2 * 8192)]


def test_a_move_by_prefill_goes_in_pieces_and_only_in_idle_time():
    fleet, _, _ = with_a_leaver(conversations=1, tokens=10_000)
    users = fleet.send(text(40))
    assert warm_fully(fleet) == []
    users.first_token(fleet.now)
    assert list(map(len, layouts(warm_fully(fleet)))) == [PIECE_TOKENS, 2 * PIECE_TOKENS, 10_000]


def test_conversations_go_to_a_successor_or_else_are_spread():
    for has_successor in (True, False):
        fleet, _, _ = with_a_leaver(4, 12, 160)
        for target in fleet.targets[1 : 3 if has_successor else 4] * 30:
            fleet.serve(text(160), on=target)
        counts = fleet.counts(booking.target for booking in warm_fully(fleet))
        assert counts == ([0, 0, 0, 12] if has_successor else [0, 4, 4, 4])


@pytest.mark.parametrize("why", ["alone", "refused", "idle too long"])
def test_a_drain_ends_though_nothing_could_be_moved(why):
    fleet, _, _ = with_a_leaver(1 if why == "alone" else 2)
    if why == "idle too long":
        fleet.now += prefixes.MIN_LIVE_S
    assert len(warm_fully(fleet, served=False)) == (3 if why == "refused" else 0)
    assert unmoved(fleet) == 0


def test_a_move_keeps_salt_and_adapter_and_stops_before_media():
    fleet, tokens = Fleet(3), text(3000)
    old, _, able = fleet.targets
    able.adapters = {"sql"}
    layout = prompt(tokens, [("cat", 800, 2000)]).layout
    layout.salt, layout.adapter = "pepper", "sql"
    fleet.serve(Prompt.whole(layout), on=old)
    fleet.serve(Prompt.whole(Layout(pack_tokens(text(900)), is_content=True)), on=old)
    fleet.drain(old)
    (booking,) = warm_fully(fleet)
    (sent,) = layouts([booking])
    assert (booking.target, sent.salt, sent.adapter, sent.media) == (able, "pepper", "sql", ())
    assert sent.tokens == pack_tokens(tokens[:800])


def test_a_layout_that_comes_after_the_reply_is_moved_too():
    fleet, layout = Fleet(2), prompt(text(1600)).layout
    booking = fleet.send(Prompt.unknown(1500), on=fleet.targets[0])
    booking.close(True, None, fleet.now)
    fleet.drain(fleet.targets[0])
    assert (fleet.warm(), unmoved(fleet)) == ([], 1500)
    booking.forecast.settle(layout, [])
    booking.forecast.learn(layout, fleet.now)
    assert [one.tokens for one in layouts(warm_fully(fleet))] == [layout.tokens]


def test_the_prompts_in_memory_are_bounded_in_size_and_age(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_CONVERSATION_BYTES", 5 * 1600 * 4)
    fleet, _, old = with_a_leaver(conversations=20)
    assert len(old.conversations) == 5
    fleet.now += prefixes.MAX_AGE_S
    assert (fleet.warm(), old.conversations) == ([], {})


def test_the_cheapest_to_lose_has_the_least_that_no_other_holds():
    fleet, system = Fleet(3), text(8000)
    for target in fleet.targets:
        fleet.hold(target, system)
    fleet.serve(system + text(1600))
    fleet.serve(text(4000))
    losses_s = [fleet.dispatcher.loss_s(target, fleet.now) for target in fleet.targets]
    assert losses_s == approx([prefill_work(8000, 9600), prefill_work(0, 4000), 0], rel=0.05)
