from random import Random

import pytest
from pytest import approx

from router.policy.target import MIN_PACE, OVERHEAD_S, SLOWDOWN_LIFE_S, prefill_work
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage
from tests.policy.builder import Fleet, prompt, text


def paces(fleet):
    return [terms["prefill"] / prefill_work(0, 1000) for terms in fleet.terms(text(1000))]


def test_costs_start_from_the_prior():
    assert paces(Fleet(2)) == [1, 1]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_cpu_is_learned_in_a_few_replies_and_unused_backends_are_taken_to_be_alike(streamed):
    fleet = Fleet(2)
    for _ in range(3):
        fleet.serve(text(1000), on=fleet.targets[0], pace=400, streamed=streamed)
    assert paces(fleet) == approx([400, 400], rel=0.2)
    saved_s = fleet.dispatcher.prefill_seconds(fleet.targets[1], 1000)
    assert saved_s == approx(400 * prefill_work(0, 1000), rel=0.2)


def test_costs_have_a_floor():
    fleet = Fleet(2)
    for _ in range(50):
        fleet.now += 1
        fleet.serve(text(1000), pace=0)
    assert paces(fleet) == approx([MIN_PACE] * 2)


def test_a_slower_machine_is_told_from_a_faster_one_and_gets_less_of_a_burst():
    fleet = Fleet(2)
    slow, fast = fleet.targets
    for target in [slow, fast] * 40:
        fleet.serve(text(4000), on=target, pace={slow: 3, fast: 1})
    assert paces(fleet) == approx([3, 1], rel=0.2)
    to_slow, to_fast = fleet.counts(fleet.send(text(4000)).target for _ in range(40))
    assert 0 < 2 * to_slow < to_fast


def test_noise_does_not_tell_equal_machines_apart():
    fleet, random = Fleet(4), Random(0)
    chosen = [fleet.serve(text(4000), pace=random.lognormvariate(0, 0.4)) for _ in range(200)]
    assert max(fleet.counts(chosen)) <= 55


def test_a_slow_first_reply_is_not_held_against_a_backend():
    fleet = Fleet(2)
    for target, pace in zip(fleet.targets * 3, (50, 1, 1, 1, 1, 1), strict=True):
        fleet.serve(text(4000), on=target, pace=pace)
    first, second = paces(fleet)
    assert first < 1.5 * second


def test_a_backend_that_was_slow_is_given_another_chance():
    fleet = Fleet(2)
    for target, pace in list(zip(fleet.targets, (10, 1), strict=True)) * 30:
        fleet.serve(text(4000), on=target, pace=pace)
    assert paces(fleet)[0] > 5 * paces(fleet)[1]
    fleet.now += SLOWDOWN_LIFE_S
    assert paces(fleet)[0] == paces(fleet)[1]


def test_prefill_encoder_decode_and_fixed_overhead_are_learned_apart():
    fleet, random = Fleet(1), Random(0)
    for number in range(600):
        length = random.choice((50, 2100, 8000))
        images = [(str(number), 0, 2000)] if length > 2000 and number % 2 else []
        booking = fleet.send(prompt(text(length), images))
        fleet.now += 20 * OVERHEAD_S + 2 * prefill_work(0, length) + len(images) * 10 * 0.036
        booking.first_token(fleet.now)
        fleet.now += 100 * 4 * (0.007 + length * 55e-9)
        booking.close(True, Usage(length, 0, 101), fleet.now)
    pace, slowdown = fleet.dispatcher.estimates.pace, fleet.targets[0].slowdown.at(fleet.now)
    assert [slowdown * one for one in pace[:3]] == approx([2, 10, 4], rel=0.3)


def test_an_estimated_prompt_teaches_by_its_usage():
    fleet = Fleet(1)
    for usage in (None, None, Usage(10_000, 2000, 1), Usage(10_000, 2000, 1)):
        assert paces(fleet) == [1] or usage
        booking = fleet.send(Prompt.unknown(100))
        fleet.now += 5 * (OVERHEAD_S + prefill_work(2000, 10_000))
        booking.first_token(fleet.now)
        booking.close(True, usage, fleet.now)
    assert paces(fleet) == approx([5], rel=0.05)


def test_failures_and_waits_behind_other_routers_teach_nothing():
    fleet = Fleet(1)
    failed = fleet.send(text(1000))
    fleet.now += 60
    failed.close(False, None, fleet.now)
    delayed = fleet.send(text(1000))
    fleet.now += 60
    fleet.report(fleet.targets[0], running=8, waiting=8)
    delayed.first_token(fleet.now)
    delayed.close(True, None, fleet.now)
    assert paces(fleet) == [1]
