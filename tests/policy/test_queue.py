import pytest

from router.policy.dispatcher import MAX_HOLD_S, MAX_SHARED_HOLD_S, QueueFullError
from router.policy.target import LINGER_S, REPORT_LIFE_S
from tests.policy.builder import Fleet, text


def jammed(size=1, **options):
    """Each engine has one seat, which is taken, and one request waiting for it."""
    fleet = Fleet(size, **options)
    fleet.inside = [fleet.send(text(10), on=target) for target in fleet.targets for _ in range(2)]
    fleet.now += 1
    for target in fleet.targets:
        fleet.report(target, running=1, waiting=1)
    return fleet


def hold(fleet, tokens, **fields):
    demand = fleet.demand(text(tokens), **fields)
    assert fleet.submit(demand) is None
    return demand


def drain(fleet):
    """Each reply makes room for exactly one held request."""
    order = []
    while fleet.dispatcher.held:
        fleet.inside.pop(0).close(True, None, fleet.now)
        ((demand, booking),) = fleet.release()
        fleet.inside.append(booking)
        order.append(demand)
    return order


def wait(fleet, seconds):
    fleet.now += seconds
    for target in fleet.targets:
        fleet.report(target, target.report.running, target.report.waiting)


@pytest.mark.parametrize("has_metrics", [True, False])
def test_nothing_is_held_unless_an_engine_reports_waiting_requests(has_metrics):
    fleet = Fleet(1)
    for running in range(200):
        if has_metrics:
            fleet.report(fleet.targets[0], running, waiting=0, kv_usage=0.99)
        assert fleet.send(text(2000)) is not None
    assert (fleet.dispatcher.held, fleet.dispatcher.wake_at) == (0, None)


def test_nothing_is_held_while_a_good_backend_is_free():
    fleet = jammed()
    free = fleet.add()
    assert fleet.send(text(1000)).target is free


def test_requests_that_do_not_generate_are_never_held():
    assert jammed().send(text(1000), generates=False) is not None


def test_a_held_request_is_bound_to_whichever_backend_frees_up():
    fleet = jammed(2)
    demand = hold(fleet, 1000)
    assert fleet.release() == []
    for booking in fleet.inside[2:]:
        booking.close(True, None, fleet.now)
    ((released, booking),) = fleet.release()
    assert (released, booking.target) == (demand, fleet.targets[1])
    assert (fleet.dispatcher.held, fleet.dispatcher.wake_at) == (0, None)


def test_a_request_waits_for_its_busy_holder_but_not_for_ever():
    fleet, long = jammed(), text(30_000)  # 1.3 s of prefill, so a copy costs 11.4 s
    fleet.hold(fleet.targets[0], long)
    fleet.add()
    fleet.report(fleet.targets[1])
    assert fleet.send(long) is None
    wait(fleet, 10)
    assert fleet.release() == []
    wait(fleet, 2)
    assert [booking.target for _, booking in fleet.release()] == fleet.targets[1:]


def test_waiting_does_not_send_a_request_to_recompute_on_a_backend_that_has_work():
    fleet, long = jammed(), text(30_000)
    fleet.hold(fleet.targets[0], long)
    other = fleet.add()
    assert fleet.send(long) is None
    fleet.report(other)
    wait(fleet, 20)
    work = fleet.send(text(1000), on=other)
    assert fleet.release() == []
    work.first_token(fleet.now)
    wait(fleet, 0.1)
    assert [booking.target for _, booking in fleet.release()] == [other]


def test_cheap_requests_go_first():
    fleet = jammed()
    dear, cheap, middling = (hold(fleet, tokens) for tokens in (8000, 100, 2000))
    assert drain(fleet) == [cheap, middling, dear]


def test_cheap_means_uncached():
    fleet, long = jammed(), text(8000)
    fleet.hold(fleet.targets[0], long)
    short, cached = hold(fleet, 1000), fleet.demand(long)
    assert fleet.submit(cached) is None
    assert drain(fleet) == [cached, short]


def test_a_dear_request_is_overtaken_only_for_a_while():
    fleet = jammed()
    dear = hold(fleet, 8000)  # 0.25 s of prefill, so it is due in 4 * 0.25 s
    wait(fleet, 0.8)
    early = hold(fleet, 100)
    wait(fleet, 0.4)
    late = hold(fleet, 100)
    assert drain(fleet) == [early, dear, late]


def test_priority_comes_before_price():
    fleet = jammed()
    low, plain, high = (hold(fleet, n, priority=p) for n, p in ((10, 5), (100, 0), (9000, -1)))
    assert drain(fleet) == [high, plain, low]


def test_no_priority_is_held_past_the_limit():
    fleet = jammed()
    low = hold(fleet, 10, priority=9)
    wait(fleet, MAX_HOLD_S - 0.1)
    hold(fleet, 10)
    assert fleet.dispatcher.wake_at == pytest.approx(fleet.now + 0.1)
    wait(fleet, 0.11)
    assert [demand for demand, _ in fleet.release()] == [low]


def test_tenants_get_equal_prefill_time_however_much_each_sends():
    fleet = jammed()
    for _ in range(20):
        hold(fleet, 1000, tenant="flood")  # 32 ms each
    for _ in range(3):
        hold(fleet, 2300, tenant="quiet")  # 68 ms each: worth two of the others
    tenants = "".join(demand.tenant[0] for demand in drain(fleet))
    assert tenants == "fqffqffq" + "f" * 15


def test_a_full_queue_refuses_with_the_time_that_it_takes_to_drain():
    fleet = jammed(max_held=4)
    for _ in range(4):
        hold(fleet, 24_000)  # 24,000 * 26 us * 1.5 = 0.94 s each
    with pytest.raises(QueueFullError) as refusal:
        fleet.send(text(10))
    assert (refusal.value.retry_after_s, fleet.dispatcher.held) == (4, 4)


def test_one_tenant_cannot_lock_others_out_nor_many_exceed_twice_the_bound():
    fleet = jammed(max_held=4)
    for tenant in "aaaabbcd":
        hold(fleet, 10, tenant=tenant)
    with pytest.raises(QueueFullError):
        fleet.send(text(10), tenant="e")


def test_a_withdrawn_request_is_never_released():
    fleet = jammed()
    gone, kept = hold(fleet, 10), hold(fleet, 100)
    fleet.dispatcher.withdraw(gone)
    fleet.dispatcher.withdraw(gone)
    assert drain(fleet) == [kept]


def test_a_request_whose_backends_have_all_left_is_given_back():
    fleet = jammed(2)
    demand = hold(fleet, 10)
    fleet.targets[0].available = False
    assert fleet.release() == []
    fleet.targets[1].available = False
    assert fleet.release() == [(demand, None)]


def test_one_models_queue_does_not_block_anothers():
    fleet = jammed(2)
    a, b = fleet.targets
    for _ in range(50):
        hold(fleet, 10, on=a)
    other = hold(fleet, 5000, on=b)
    fleet.inside[-1].close(True, None, fleet.now)
    assert [demand for demand, _ in fleet.release()] == [other]


def test_nothing_is_held_on_the_word_of_an_old_report():
    fleet = jammed()
    demand = hold(fleet, 10)
    assert fleet.dispatcher.wake_at == fleet.now + REPORT_LIFE_S
    fleet.now = fleet.dispatcher.wake_at
    assert [released for released, _ in fleet.release()] == [demand]


def test_holding_ends_at_once_when_an_engine_has_caught_up():
    fleet = jammed()
    for _ in range(10):
        hold(fleet, 100)
    fleet.report(fleet.targets[0], running=2, waiting=0)
    assert len(fleet.release()) == 10


def test_a_request_does_not_lose_its_place_to_other_routers_for_long():
    fleet = Fleet(1)
    fleet.report(fleet.targets[0], running=4, waiting=9)
    hold(fleet, 10)
    wait(fleet, MAX_SHARED_HOLD_S - 0.1)
    assert fleet.release() == []
    wait(fleet, 0.2)
    assert len(fleet.release()) == 1


def test_an_engine_always_has_this_batch_and_the_next():
    fleet = Fleet(1)
    (target,) = fleet.targets
    inside = [fleet.send(text(4096)) for _ in range(3)]
    fleet.report(target, running=2, waiting=1)
    inside.append(fleet.send(text(4096)))  # not held: the next batch of 8,192 was half empty
    for _ in range(20):
        hold(fleet, 4096)

    for booking in inside[:2]:
        booking.first_token(fleet.now)
    assert len(fleet.release()) == 2
    assert target.queued_tokens == 2 * 8192

    # Its queue is short because of the holding, which therefore goes on for a moment.
    fleet.report(target, running=6, waiting=0)
    assert fleet.release() == []
    fleet.now += LINGER_S
    assert len(fleet.release()) == 18


def test_an_engine_is_fed_by_the_clock_when_replies_are_not_streamed():
    fleet = Fleet(1)
    for _ in range(3):
        fleet.send(text(8000), streamed=False)  # 8,000 * 26 us * 7/6 = 243 ms each
    fleet.report(fleet.targets[0], running=1, waiting=2)
    hold(fleet, 8000, streamed=False)
    two_batches_s = 2 * 8192 * 26e-6
    assert fleet.dispatcher.wake_at - fleet.now == pytest.approx(0.728 - two_batches_s)
    fleet.now = fleet.dispatcher.wake_at
    assert len(fleet.release()) == 1


def test_requests_are_held_until_those_in_the_engine_fit_its_memory():
    fleet = Fleet(1)
    (target,) = fleet.targets
    target.cache.capacity_blocks = 250  # 4,000 tokens
    running = [fleet.send(text(1500)) for _ in range(2)]
    for booking in running:
        booking.first_token(fleet.now)
    fleet.send(text(1500))
    fleet.report(target, running=2, waiting=1, kv_usage=0.75)
    for _ in range(3):
        hold(fleet, 600)
    running[0].close(True, None, fleet.now)
    assert len(fleet.release()) == 2  # 3,000 + 600 fits, and the second is next in line
