"""Each term by itself. In a quiet fleet, a second of prefill delays a quarter of a request."""

import pytest
from pytest import approx

from router.cache.events import BlockRemoved, BlockStored
from router.policy.demand import Demand
from router.policy.speeds import prefill_work
from router.protocol.prompt import Prompt
from tests.policy.builder import BLOCK, Fleet, prompt, text

IMAGE = ("cat", 100, 2000)


def test_prefill_costs_more_for_each_token_the_deeper_it_is():
    fleet, tokens = Fleet(2), text(24_000)
    fleet.hold(fleet.targets[0], tokens[:12_000])
    warm, cold = fleet.terms(tokens)
    assert cold["prefill"] == approx(24_000 * 26e-6 * (1 + 12_000 / 24_000))
    assert warm["prefill"] == approx(12_000 * 26e-6 * (1 + 18_000 / 24_000))
    assert cold["others"] == approx(cold["prefill"] / 4)


def test_a_second_copy_also_costs_an_eviction():
    fleet, shared = Fleet(2), text(1600)
    fleet.hold(fleet.targets[0], shared)
    warm, cold = fleet.terms(shared + text(100))
    assert warm["eviction"] == 0
    assert cold["eviction"] == approx(prefill_work(0, 1600) * 1.25 * (0.3 + 6 * 0.1))


@pytest.mark.parametrize("returns", [True, False])
def test_evictions_cost_more_once_evicted_prompts_are_seen_to_return(returns):
    fleet, shared = Fleet(2), text(160)
    for target in fleet.targets:
        target.cache.capacity_blocks = 200  # three prompts each

    def eviction():
        fleet.hold(fleet.targets[0], shared)
        return fleet.terms(shared)[1]["eviction"]

    before, prompts = eviction(), [text(1000) for _ in range(20)]
    for number in range(60):
        fleet.serve(prompts[number % 20] if returns else text(1000))
    # All or none of what is computed is then recomputed, against a tenth at first.
    assert eviction() / before == approx((0.3 + 6 * returns) / (0.3 + 6 * 0.1), rel=0.05)


def test_slower_tiers_cost_more_than_the_gpu_and_less_than_computing():
    fleet, tokens = Fleet(4), text(100 * BLOCK)
    hashes = list(range(100))
    for target, medium in zip(fleet.targets, ("GPU", "CPU", "STORAGE"), strict=False):
        target.cache.has_events = True
        events = [BlockStored(hashes, None, tokens, BLOCK)]
        if medium != "GPU":
            events += [BlockStored(hashes, None, [], BLOCK, medium=medium), BlockRemoved(hashes)]
        target.cache.apply(events, fleet.now)
    gpu, cpu, storage, cold = (terms["prefill"] for terms in fleet.terms([*tokens, 0]))
    assert (cpu - gpu, storage - gpu) == approx((1600 * 26e-6 * 0.15, 1600 * 26e-6 * 0.5))
    assert storage < cold


def test_an_image_under_other_text_goes_where_it_was_encoded():
    fleet = Fleet(4)
    home = fleet.serve(prompt(text(2200), [IMAGE]), on=fleet.targets[2])
    for target in fleet.targets:
        if target is not home:
            fleet.serve(text(2200), on=target)
    again = prompt(text(2200), [IMAGE])
    encode_s = 2000 * 18e-6 * fleet.dispatcher.habits.speed.encode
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
    pace = fleet.dispatcher.habits.speed.prefill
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


def test_a_prefix_is_copied_at_once_when_its_queue_costs_more_than_its_prefill():
    # The copy: 1,600 tokens are 43 ms, times 1.25 for others, times 1.9 for the eviction: 102 ms.
    for ahead, copied in ((3000, False), (4000, True)):  # 83 and 113 ms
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
    assert chosen[:5] == [a] * 5
    assert chosen[-5:] == [b] * 5


def test_a_prefix_pays_no_rent_while_its_holder_has_the_usual_load():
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


def test_a_new_prefix_does_not_inherit_the_rent_of_one_that_was_evicted():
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
