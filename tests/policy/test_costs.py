"""Each term by itself. Until replies tell otherwise, one is taken to have 128 tokens."""

import pytest
from pytest import approx

from router.cache.events import BlockRemoved, BlockStored
from router.policy.demand import Demand
from router.policy.target import prefill_work
from router.protocol.prompt import Prompt
from tests.policy.builder import BLOCK, Fleet, prompt, text

IMAGE = ("cat", 100, 2000)


def test_prefill_costs_more_for_each_token_the_deeper_it_is():
    fleet, tokens = Fleet(2), text(24_000)
    fleet.hold(fleet.targets[0], tokens[:12_000])
    warm, cold = fleet.terms(tokens)
    assert cold["prefill"] == approx(24_000 * 26e-6 * (1 + 12_000 / 24_000))
    assert warm["prefill"] == approx(12_000 * 26e-6 * (1 + 18_000 / 24_000))


def test_a_second_copy_also_costs_an_eviction():
    fleet, shared = Fleet(2), text(1600)
    fleet.hold(fleet.targets[0], shared)
    warm, cold = fleet.terms(shared + text(100))
    assert warm["eviction"] == 0
    assert cold["eviction"] == approx(8 * prefill_work(0, 1600))


def test_running_requests_slow_a_reply_and_are_slowed_by_it():
    fleet = Fleet(1)
    for _ in range(4):
        fleet.send(text(5000)).first_token(fleet.now)
    (terms,) = fleet.terms(text(1000), max_output_tokens=100)
    own_reads, their_reads = (1 + 0.05 * 100) * 4 * 5000, 0.02 * 4 * 100 * 1000
    assert terms["decode"] == approx((own_reads + their_reads) * 55e-9)
    assert terms["others"] == approx(0.02 * 4 * terms["prefill"])


def test_a_prefill_delays_the_first_tokens_of_the_step_that_it_joins():
    fleet = Fleet(1)
    for _ in range(2):
        fleet.send(text(500))
    (terms,) = fleet.terms(text(1000))
    assert terms["others"] == approx((2 + 0.02 * 2) * terms["prefill"])


def test_slower_tiers_cost_more_than_the_gpu_and_less_than_computing():
    fleet, tokens = Fleet(4), text(100 * BLOCK)
    hashes = list(range(100))
    for target, medium in zip(fleet.targets, ("GPU", "CPU", "STORAGE"), strict=False):
        target.cache.has_events = True
        events = [BlockStored(hashes, None, tokens, BLOCK)]
        if medium != "GPU":
            events += [BlockStored(hashes, None, [], BLOCK, medium=medium), BlockRemoved(hashes)]
        target.cache.apply(events, fleet.now)
    gpu, cpu, storage, cold = (x["transfer"] + x["prefill"] for x in fleet.terms([*tokens, 0]))
    assert (cpu - gpu, storage - gpu) == approx((1600 * 4e-6, 1600 * 13e-6))
    assert storage < cold


def test_an_image_under_other_text_goes_where_it_was_encoded():
    fleet = Fleet(4)
    home = fleet.serve(prompt(text(2200), [IMAGE]), on=fleet.targets[2])
    for target in fleet.targets:
        if target is not home:
            fleet.serve(text(2200), on=target)
    again = prompt(text(2200), [IMAGE])
    encode_s = 2000 * 18e-6 * fleet.dispatcher.estimates.pace.encode
    assert [terms["encode"] for terms in fleet.terms(again)] == approx(
        [encode_s, encode_s, 0, encode_s]
    )
    assert fleet.chosen(again) is home


def test_an_image_under_other_text_follows_its_encoding_in_an_otherwise_unused_fleet():
    fleet = Fleet(4)
    assert len({fleet.serve(prompt(text(2200), [IMAGE])) for _ in range(2)}) == 1


def test_an_image_inside_the_prefix_hit_is_not_encoded():
    fleet, whole = Fleet(1), prompt(text(2200), [IMAGE])
    fleet.serve(whole).encoder.clear()
    assert fleet.terms(whole)[0]["encode"] == 0


def test_an_image_of_a_failed_request_is_not_taken_for_encoded():
    fleet = Fleet(1)
    fleet.send(prompt(text(2200), [IMAGE])).close(False, None, fleet.now)
    assert "cat" not in fleet.targets[0].encoder


def test_the_unknown_part_of_a_prompt_counts_as_uncached_text():
    fleet, earlier = Fleet(1), prompt(text(2200), [IMAGE])
    fleet.serve(earlier).encoder.clear()
    (terms,) = fleet.terms(Prompt(earlier.layout, 96, 1000, False))
    pace = fleet.dispatcher.estimates.pace.prefill
    assert (terms["prefill"], terms["encode"]) == approx((prefill_work(96, 1000) * pace, 0))


def test_the_queue_is_uncached_work_and_drains_with_the_clock():
    fleet, shared = Fleet(1), text(8000)
    fleet.hold(fleet.targets[0], shared)
    booking = fleet.send(shared + text(4000))
    assert fleet.targets[0].queued_tokens == 4000
    work_s = 4000 * 26e-6 * (1 + 10_000 / 24_000)
    assert fleet.terms(text(1))[0]["queue"] == approx(work_s)
    fleet.now += 0.1
    assert fleet.terms(text(1))[0]["queue"] == approx(work_s - 0.1)
    booking.first_token(fleet.now)
    assert fleet.terms(text(1))[0]["queue"] == 0


@pytest.mark.parametrize("running", [0, 3, None], ids=["idle", "decoding", "no metrics"])
def test_a_stream_that_waits_outside_the_scheduler_delays_nobody(running):
    fleet, histories = Fleet(2), [text(400) for _ in range(5)]
    home = fleet.targets[0]
    for target in fleet.targets:
        for _ in range(running or 0):
            fleet.send(text(500), on=target).first_token(fleet.now)
    for history in histories:
        fleet.hold(home, history)
    fleet.send(Prompt.unknown(4000), on=home)
    fleet.now += 10
    for history in histories * 3:
        if running is not None:
            fleet.report(home, running)
        history += text(600)
        booking = fleet.send(history)
        assert booking.target is home
        fleet.now += 0.02
        booking.first_token(fleet.now)
        assert fleet.terms(text(1))[0]["queue"] == 0
        booking.close(True, None, fleet.now)


def test_a_prompt_that_is_overtaken_before_it_is_due_still_counts():
    fleet = Fleet(1)
    fleet.send(text(8000))
    fleet.send(text(10)).first_token(fleet.now)
    assert fleet.terms(text(1))[0]["queue"] == approx(prefill_work(0, 8000))


def test_a_prefilled_prompt_takes_memory_and_no_prefill():
    fleet = Fleet(1)
    target = fleet.send(Prompt.unknown(5000), is_prefilled=True).target
    assert (target.context_tokens, target.queued_tokens) == (5000, 0)
    (terms,) = fleet.terms(Prompt.unknown(5000), is_prefilled=True)
    assert (terms["queue"], terms["prefill"], terms["others"]) == (0, 0, 0)


def test_a_prefix_is_copied_at_once_when_its_queue_costs_more_than_the_copy():
    # The copy: 1,600 tokens are 43 ms, and 8 times that for the eviction: 387 ms.
    for ahead, copied in ((11_000, False), (13_000, True)):  # 352 and 430 ms
        fleet, hot = Fleet(2), text(1600)
        fleet.hold(fleet.targets[0], hot)
        fleet.send(text(ahead), on=fleet.targets[0])
        assert fleet.chosen(hot + text(10)) is fleet.targets[copied]


def test_a_prefix_is_copied_once_small_losses_add_up_to_its_price():
    fleet, hot = Fleet(2), text(1600)
    a, b = fleet.targets
    fleet.hold(a, hot)
    fleet.send(text(20_000), on=a).first_token(fleet.now)
    chosen = [fleet.serve(hot + text(10)) for _ in range(30)]
    # Each loses 20,000 * 55 ns * 7.4 steps = 8 ms, half of it above the mean, and that counts
    # 2.5 times. A copy is 43 ms, and the last request's own loss makes up the rest.
    assert chosen[:3] == [a] * 3
    assert chosen[5:] == [b] * 25


def test_a_prefix_gathers_no_credit_while_its_holder_has_the_usual_load():
    fleet, hot = Fleet(8), text(1600)
    holder, *others = fleet.targets
    for target in (holder, *others):
        fleet.serve(text(100_000), on=target)
    fleet.hold(holder, hot)
    for number in range(100):
        # One of the others is idle each time, and another has two requests.
        loaded = [holder, *others]
        loaded[1 + number % 7] = others[(number + 1) % 7]
        running = [fleet.send(Prompt.unknown(20_000), on=target) for target in loaded]
        for booking in running:
            booking.first_token(fleet.now)
        assert fleet.serve(hot + text(10)) is holder
        for booking in running:
            booking.close(False, None, fleet.now)


def test_credit_halves_while_its_prefix_is_not_asked_for():
    fleet, hot = Fleet(2), text(8000)
    fleet.hold(fleet.targets[0], hot)
    fleet.serve(hot + text(500))
    before = fleet.terms(hot + text(10))[1]["rent"]
    for _ in range(2 * 51):
        fleet.send(text(10)).close(False, None, fleet.now)
    assert fleet.terms(hot + text(10))[1]["rent"] == approx(before / 2)
    assert before < 0


def test_a_new_prefix_does_not_inherit_the_credit_of_one_that_was_evicted():
    fleet = Fleet(2)
    a, _ = fleet.targets
    fleet.send(text(20_000), on=a).first_token(fleet.now)
    for _ in range(20):
        hot = text(1600)
        fleet.hold(a, hot)
        assert fleet.terms(hot + text(10))[1]["rent"] == 0
        assert fleet.serve(hot + text(10)) is a
        assert fleet.terms(hot + text(10))[1]["rent"] < 0
        a.cache.clear_gpu()


def test_a_request_avoids_a_backend_whose_memory_it_would_overfill():
    fleet, tokens = Fleet(2), text(2000)
    a, b = fleet.targets
    a.cache.capacity_blocks = 1000  # 16,000 tokens
    fleet.hold(a, tokens)
    fleet.send(text(100), on=a).first_token(fleet.now)
    fleet.report(a, running=1, kv_usage=0.2)
    assert fleet.chosen(tokens) is a
    fleet.report(a, running=1, kv_usage=0.95)
    assert fleet.chosen(tokens) is b


def test_memory_costs_more_the_fuller_it_is():
    fleet = Fleet(2)
    for target, usage in zip(fleet.targets, (0.3, 0.8), strict=True):
        target.cache.capacity_blocks = 1000  # 16,000 tokens
        fleet.report(target, running=1, kv_usage=usage)
    replies_s = [128 * (0.007 + 16_000 * usage * 55e-9) for usage in (0.3, 0.8)]
    assert [terms["memory"] for terms in fleet.terms(text(1600))] == approx(
        [2 * 0.1 * 0.4**3 * replies_s[0], 2 * 0.1 * 0.9**3 * replies_s[1]]
    )


@pytest.mark.parametrize(("running", "waiters"), [(10, 2), (40, 5), (200, 8)])
def test_a_holders_wait_for_memory_counts_for_those_behind_it_too(running, waiters):
    fleet, history = Fleet(1), text(1600)
    fleet.hold(fleet.targets[0], history)
    fleet.targets[0].cache.capacity_blocks = 1000  # 16,000 tokens
    fleet.report(fleet.targets[0], running=running, kv_usage=0.98)
    reply_s = 128 * (0.007 + 16_000 * 0.98 * 55e-9)
    replies = 0.25 * 0.1 + 0.1 + 1 / (running + 1)
    assert fleet.terms([*history, 0])[0]["memory"] == approx(waiters * replies * reply_s, rel=0.01)


@pytest.mark.parametrize(("foreign", "is_idle"), [(0, True), (1, False)])
def test_a_target_that_other_routers_use_is_not_taken_for_idle(foreign, is_idle):
    fleet, hot = Fleet(2), text(8000)
    fleet.hold(fleet.targets[0], hot)
    fleet.report(fleet.targets[1], running=foreign)
    fleet.serve(hot + text(500))
    assert (fleet.terms(hot + text(10))[1]["rent"] < 0) == is_idle


def test_other_routers_traffic_counts_even_when_its_report_is_old():
    fleet = Fleet(2)
    fleet.report(fleet.targets[0], running=30, waiting=10, kv_usage=0.1)
    fleet.now += 600
    assert fleet.terms(text(100))[0]["queue"] == approx(10 * 0.03)
    assert fleet.counts(fleet.send(text(100)).target for _ in range(10)) == [0, 10]


def test_our_own_request_in_a_late_report_is_not_taken_for_anothers():
    fleet = Fleet(1)
    target = fleet.serve(text(100))
    fleet.report(target, running=1, kv_usage=0.5)
    (terms,) = fleet.terms(text(100))
    assert (terms["queue"], terms["decode"], terms["memory"]) == (0, 0, 0)


def test_each_group_is_priced_with_its_own_layout():
    fleet, tokens = Fleet(3), text(1000)
    a, b, c = fleet.targets
    a.group, b.group, c.group = "old", "new", "changed since"
    fleet.hold(b, tokens)
    demand = Demand(fleet.targets, {"old": prompt(text(900)), "new": prompt(tokens)})
    chosen, offers = fleet.dispatcher.explain(demand, fleet.now)
    assert chosen is b
    assert [(one.prompt.known_tokens, one.hit.tokens) for one in offers] == [
        (900, 0),
        (1000, 992),
        (0, 0),
    ]


def test_explain_foretells_each_choice_as_the_least_sum_and_changes_nothing():
    fleet, system, bookings = Fleet(4), text(800), []
    for number in range(120):
        demand = fleet.demand(system[: 200 * (number % 5)] + text(1 + 97 * number % 700))
        chosen, offers = fleet.dispatcher.explain(demand, fleet.now)
        assert fleet.dispatcher.explain(demand, fleet.now) == (chosen, offers)
        costs = {offer.target: sum(offer.terms.values()) for offer in offers}
        assert costs[chosen] == approx(min(costs.values()))
        bookings.append(fleet.submit(demand))
        assert bookings[-1].target is chosen
        fleet.now += 0.01
        if len(bookings) > number // 10:
            bookings.pop(0).close(True, None, fleet.now)
