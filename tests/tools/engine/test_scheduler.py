from collections import Counter
from random import Random

import pytest

from router.tools.engine import simulated, timing
from router.tools.engine.blocks import BlockStored
from router.tools.engine.prompt import Media, Prompt
from router.tools.engine.scheduler import Limits, Request, Scheduler


def run(scheduler, *requests, max_passes=1):
    for request in requests:
        scheduler.add(request)
    steps = []
    while scheduler.busy:
        steps.append(scheduler.schedule(max_passes))
        scheduler.complete(steps[-1], simulated.sample(steps[-1]), now=0)
    return steps


def seconds(steps):
    return sum(map(timing.step_seconds, steps))


def spans(steps):
    return [[(work.start, work.stop) for work in step.work] for step in steps]


def test_a_long_prompt_is_chunked_behind_those_that_decode():
    scheduler = Scheduler(Limits(100, block_size=4, max_num_batched_tokens=10))
    steps = run(scheduler, Request(Prompt(range(4)), 3), Request(Prompt(range(100, 120)), 1))
    assert spans(steps) == [[(0, 4), (0, 6)], [(4, 5), (6, 15)], [(5, 6), (15, 20)]]


def test_a_prefix_lm_models_image_is_never_split():
    scheduler = Scheduler(Limits(100, block_size=4, max_num_batched_tokens=10, prefix_lm=True))
    prompt = Prompt(range(22), [Media("a", 3, 10), Media("b", 14, 4)])
    assert spans(run(scheduler, Request(prompt, 1))) == [[(0, 3)], [(3, 13)], [(13, 22)]]
    with pytest.raises(ValueError, match="exceeds a step's 10 tokens"):
        scheduler.add(Request(Prompt(range(12), [Media("c", 0, 11)]), 1))


def test_a_block_can_be_hit_in_the_step_that_computes_it_but_never_the_last_token():
    first, second = Request(Prompt(range(12)), 1), Request(Prompt(range(12)), 1)
    steps = run(Scheduler(Limits(100, block_size=4)), first, second)
    assert spans(steps) == [[(0, 12), (8, 12)]]
    assert second.cached_tokens == 8


def test_preemption_takes_the_newest_request_and_keeps_its_reported_hit():
    scheduler = Scheduler(Limits(7, block_size=4))
    old, new = Request(Prompt(range(8)), 9), Request(Prompt(range(50, 58)), 9)
    steps = run(scheduler, old, new)
    assert scheduler.totals.preemptions == 1
    assert all(step.work[0].request is old for step in steps[:9])
    assert (new.output_tokens, new.cached_tokens) == (9, 0)


def test_an_image_is_encoded_again_only_once_evicted():
    limits = Limits(100, block_size=4, max_num_batched_tokens=20, largest_media_tokens=20)
    scheduler = Scheduler(limits)
    encoded = []
    for salt, image in enumerate("abacba"):
        request = Request(Prompt(range(12), [Media(image, 1, 10)], salt=str(salt)), 1)
        encoded += [item.identifier for step in run(scheduler, request) for item in step.encode]
    assert "".join(encoded) == "abcba"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (Prompt([]), "needs a prompt"),
        (Prompt(range(20_000)), "exceeds the KV cache"),
        (Prompt(range(18_000), [Media("a", 0, 17_000)]), "exceeds the encoder"),
    ],
)
def test_a_request_that_could_never_finish_is_refused(prompt, message):
    with pytest.raises(ValueError, match=message):
        Scheduler(Limits(1200)).add(Request(prompt, 1))


def test_folding_passes_changes_neither_the_time_nor_the_cache():
    def outcome(max_passes):
        scheduler = Scheduler(Limits(100))
        requests = [Request(Prompt(range(n, n + 40)), n) for n in (50, 90)]
        steps = run(scheduler, *requests, max_passes=max_passes)
        next_turn = Request(Prompt(requests[1].chain.tokens), 1)
        run(scheduler, next_turn)
        return len(steps), seconds(steps), next_turn.cached_tokens

    plain, folded = outcome(1), outcome(32)
    assert (plain[0], folded[0]) == (90, 5)
    assert folded[1] == pytest.approx(plain[1])
    assert folded[2] == plain[2] == 128


def test_prefill_is_bound_by_arithmetic_and_decoding_by_reading_the_weights():
    prefill, decode = run(Scheduler(Limits(1000)), Request(Prompt(range(8000)), 2))
    # 2 x 6.95e9 FLOP a token, and 0.59e6 for each of 32e6 pairs, at 544e12 a second.
    assert timing.step_seconds(prefill) == pytest.approx(0.001 + 0.2043 + 0.0347, rel=0.01)
    # 15.1 GB of weights and 1.18 GB of keys and values, at 2,680 GB a second.
    assert timing.step_seconds(decode) == pytest.approx(0.001 + 0.00565 + 0.00044, rel=0.01)


@pytest.mark.parametrize(
    ("size", "tokens"), [((1920, 1080), 2040), ((10, 10), 64), ((8192, 8192), 16384)]
)
def test_image_tokens(size, tokens):
    assert timing.image_tokens(*size) == tokens


def random_request(random):
    tokens = [random.randrange(3)] * random.randint(1, 30) + [random.randrange(50)] * 20
    offsets = sorted(random.sample(range(0, 20, 5), random.randrange(4)))
    media = [Media(random.choice("abcd"), offset, 5) for offset in offsets]
    return Request(Prompt(tokens, media, reads_cache=random.random() < 0.9), random.randint(1, 30))


@pytest.mark.parametrize("seed", range(20))
def test_under_pressure_every_request_ends_and_all_state_drains(seed):
    random = Random(seed)
    limits = Limits(32, block_size=4, max_num_batched_tokens=12, largest_media_tokens=5)
    scheduler = Scheduler(limits)
    requests, copies, encoded = [], Counter(), set()
    while len(requests) < 100 or scheduler.busy:
        if len(requests) < 100 and (random.random() < 0.1 or not scheduler.busy):
            requests.append(random_request(random))
            scheduler.add(requests[-1])
        step = scheduler.schedule(max_passes=random.choice([1, 8]))
        assert step.work
        assert sum(w.stop - w.start for w in step.work) <= 12 * step.passes
        assert encoded >= set(step.forget)
        encoded = encoded - set(step.forget) | set(step.encode)
        for request, _, start, stop, _ in step.work:
            assert encoded >= {m for m in request.prompt.media if m.offset < stop and m.end > start}
        if random.random() < 0.02:
            scheduler.abort(random.choice(requests[-5:]))
        batch = scheduler.complete(step, simulated.sample(step), now=0)
        for event in batch.events if batch else ():
            (copies.update if isinstance(event, BlockStored) else copies.subtract)(
                event.block_hashes
            )
        assert min(copies.values(), default=0) >= 0
        copies = +copies
        assert copies.total() <= scheduler.pool.capacity

    assert scheduler.totals.preemptions
    assert scheduler.pool.usage == 0
    assert scheduler.encoder_cache.has_room_for(Media("whole cache", 0, limits.encoder_tokens))
    assert all(r.finish_reason == "abort" or r.output_tokens == r.max_tokens for r in requests)
