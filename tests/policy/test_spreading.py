"""Affinity against balance, as a client would see it."""

import pytest

from router.protocol.prompt import Prompt
from tests.policy.builder import Fleet, text

# An instant mock, an H100, and a CPU.
PACES = pytest.mark.parametrize("pace", [0.001, 1, 400])


@PACES
def test_a_repeat_always_goes_to_its_holder(pace):
    fleet, same = Fleet(4), text(100)
    assert len({fleet.serve(same, pace=pace) for _ in range(300)}) == 1


@PACES
def test_a_follow_up_goes_to_its_holder_however_much_it_adds(pace):
    fleet, history = Fleet(4), text(40)
    home = fleet.serve(history, pace=pace)
    for added in (2000, 30, 500, 8000, 100):
        history += text(added)
        assert fleet.serve(history, pace=pace) is home


@PACES
def test_questions_about_one_document_stay_with_it(pace):
    fleet, document = Fleet(4), text(2000)
    assert len({fleet.serve(document + text(30), pace=pace) for _ in range(20)}) == 1


@PACES
def test_cold_prompts_take_turns(pace):
    fleet = Fleet(4)
    assert fleet.counts(fleet.serve(text(500), pace=pace) for _ in range(40)) == [10] * 4


@PACES
@pytest.mark.parametrize("size", [2, 4, 8, 64])
@pytest.mark.parametrize("shared", [32, 200, 500])
def test_a_system_prompt_does_not_pin_requests_that_come_one_at_a_time(pace, size, shared):
    fleet, system = Fleet(size), text(shared)
    counts = fleet.counts(fleet.serve(system + text(1000), pace=pace) for _ in range(6 * size))
    assert max(counts) <= 1.5 * 6


@pytest.mark.parametrize("size", [2, 4])
def test_a_long_system_prompt_with_short_questions_spreads_in_the_end(size):
    fleet, system = Fleet(size), text(4000)
    chosen = [fleet.serve(system + text(20)) for _ in range(500 * size)]
    assert max(fleet.counts(chosen[-100 * size :])) <= 1.5 * 100


@pytest.mark.parametrize("size", [2, 4, 8, 64])
def test_a_system_prompt_does_not_pin_a_burst(size):
    fleet, system = Fleet(size), text(500)
    fleet.hold(fleet.targets[0], system)
    counts = fleet.counts(fleet.send(system + text(1000)).target for _ in range(4 * size))
    assert max(counts) <= 1.5 * 4


@PACES
@pytest.mark.parametrize(("shared", "question"), [(64, 8), (64, 40), (256, 40)])
def test_sessions_that_come_one_at_a_time_spread_and_keep_their_backend(pace, shared, question):
    fleet, system, homes = Fleet(2), text(shared), []
    for _ in range(100):
        history = system + text(question)
        homes.append(fleet.serve(history, pace=pace))
        for _ in range(2 if question >= 16 else 0):
            history += text(question)
            assert fleet.serve(history, pace=pace) is homes[-1]
    assert min(fleet.counts(homes)) >= 30


@pytest.mark.parametrize(("shared", "question"), [(500, 500), (2000, 20), (8000, 50)])
def test_concurrent_conversations_leave_the_only_holder_and_then_stay_put(shared, question):
    fleet, system = Fleet(4), text(shared)
    fleet.hold(fleet.targets[0], system)
    histories = [system + text(question) for _ in range(64)]
    bookings = [fleet.send(history) for history in histories]
    assert max(fleet.counts(booking.target for booking in bookings)) <= 1.5 * 16

    stayed = 0
    for _ in range(3):
        for number, last in enumerate(bookings):
            fleet.now += 0.01
            bookings[number - 4].first_token(fleet.now)
            last.close(True, None, fleet.now)
            histories[number] += text(question)
            bookings[number] = fleet.send(histories[number])
            stayed += bookings[number].target is last.target
        assert max(target.in_flight for target in fleet.targets) <= 1.5 * 16
    assert stayed >= 0.8 * 3 * 64


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("remainder", [1, 300])
def test_a_burst_with_equal_credit_is_shared_equally(streamed, remainder):
    fleet, shared = Fleet(8), text(1024)
    for target in fleet.targets:
        fleet.hold(target, shared)
    sent = [fleet.send(shared + text(remainder), streamed=streamed) for _ in range(64)]
    assert fleet.counts(booking.target for booking in sent) == [8] * 8


@pytest.mark.parametrize("tokens", [20, 500, 8000])
@pytest.mark.parametrize("running", [(1, 1), (10, 10), (30, 33)])
def test_a_burst_of_prefilled_requests_is_shared_by_decoders_of_similar_load(tokens, running):
    fleet = Fleet(2)
    for target, count, usage in zip(fleet.targets, running, (0.30, 0.33), strict=True):
        target.cache.capacity_blocks = 24_000
        fleet.report(target, count, kv_usage=usage)
    sent = [fleet.send(Prompt.unknown(tokens), is_prefilled=True).target for _ in range(32)]
    assert 16 <= sent.count(fleet.targets[0]) <= 20


def test_requests_without_a_layout_are_counted_and_shared():
    fleet = Fleet(4)
    for _ in range(80):
        fleet.send(Prompt.unknown(0), streamed=False, generates=False)
    assert [target.in_flight for target in fleet.targets] == [20] * 4


def test_silent_requests_keep_cold_ones_away_for_as_long_as_they_are_open():
    fleet = Fleet(2)
    a, b = fleet.targets
    for _ in range(20):
        fleet.send(text(100), on=a)
    fleet.now += 3600
    assert fleet.counts(fleet.serve(text(100)) for _ in range(10)) == [0, 10]
    assert (a.in_flight, b.in_flight) == (20, 0)


def test_a_new_backend_is_filled_without_being_swamped():
    fleet, system = Fleet(3), text(200)
    for _ in range(90):
        fleet.serve(system + text(1000))
    new = fleet.add()
    sent = [fleet.send(system + text(1000)).target for _ in range(40)]
    assert 10 <= sent.count(new) <= 15


def test_a_new_backend_takes_an_equal_share_of_a_quiet_fleets_traffic():
    fleet = Fleet(3)
    for _ in range(300):
        fleet.serve(text(1000))
    new = fleet.add()
    assert [fleet.serve(text(1000)) for _ in range(40)].count(new) == 10


def test_a_new_backend_is_filled_though_it_alone_lacks_a_long_system_prompt():
    fleet, system = Fleet(8), text(8000)
    projects = [system + text(500) for _ in range(8)]
    for target, project in zip(fleet.targets, projects, strict=True):
        fleet.serve(project, on=target)
    new, running, chosen = fleet.add(), [], []
    for number in range(400):
        booking = fleet.send(projects[number % 8] + text(300))
        fleet.now += 0.3 if booking.forecast.hit.tokens < len(system) else 0.02
        booking.first_token(fleet.now)
        running.append(booking)
        chosen.append(booking.target)
        if len(running) > 24:
            running.pop(0).close(True, None, fleet.now)
    assert 10 <= chosen[-180:].count(new) <= 1.5 * 20


def test_round_robin_ignores_cache_and_load():
    fleet, same = Fleet(3, policy="round-robin"), text(1000)
    fleet.report(fleet.targets[0], running=50, waiting=50)
    assert [fleet.send(same).target for _ in range(6)] == fleet.targets * 2


def test_least_loaded_ignores_the_cache_but_still_predicts_it():
    fleet, same = Fleet(2, policy="least-loaded"), text(1000)
    a, b = fleet.targets
    fleet.hold(a, same)
    fleet.send(text(10), on=a)
    assert fleet.terms(same) == [{"in_flight": 1}, {"in_flight": 0}]
    booking = fleet.send(same)
    assert (booking.target, booking.forecast.hit.tokens, booking.best_tokens) == (b, 0, 992)


def test_an_unknown_policy_is_refused_by_name():
    with pytest.raises(ValueError, match="'random': use one of cache-aware"):
        Fleet(1, policy="random")


def test_a_burst_after_a_stall_of_the_whole_fleet_is_shared():
    fleet = Fleet(4)
    for target in fleet.targets:
        fleet.send(text(300), on=target)
    fleet.now += 2
    assert fleet.counts(fleet.send(text(300)).target for _ in range(64)) == [16] * 4
