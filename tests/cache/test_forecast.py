"""Claims, history mode, the cause of each mismatch, and which mismatches mend the index."""

import pytest

from router.protocol.prompt import Prompt
from tests.cache.model import (
    BLOCK,
    CLEARED,
    Rig,
    assert_drained,
    hashes_only,
    layout_of,
    removed,
    side_stored,
    span,
)

P = layout_of(span(1, 6, extra=1))
BRANCH = layout_of(span(1, 4) + span(2, 2, extra=1))


@pytest.fixture
def rig():
    return Rig()


def test_a_dispatched_prompt_counts_as_held_there_only(rig):
    rig.store(P, stop=2)
    rig.send(P)
    assert (rig.hit(P).gpu_tokens, rig.hit(P).pending_tokens) == (2 * BLOCK, 4 * BLOCK)
    assert (rig.blocks(BRANCH), Rig(rig.index).blocks(P)) == (4, 0)


def test_a_claim_ends_with_its_last_store(rig):
    rig.send(P)
    hashes = rig.store(P, stop=3)
    assert rig.hit(P).pending_tokens == 3 * BLOCK
    rig.store(P, first=3)
    rig.publish(removed(hashes))
    assert rig.blocks(P) == 0


@pytest.mark.parametrize(("extra", "drops_last_block"), [(0, False), (0, True), (1, True)])
def test_a_held_prompt_is_not_claimed_though_its_hit_ends_early(rig, extra, drops_last_block):
    layout = layout_of(span(1, 6, extra=extra))
    rig.cache.drops_last_block = drops_last_block
    rig.store(layout)
    rig.send(layout)
    assert not rig.cache.claims


def test_a_last_block_that_no_hit_could_cover_is_claimed_if_it_is_new(rig):
    rig.store(P, stop=5)
    rig.send(layout_of(span(1, 6)))
    assert rig.hit(P).pending_tokens == BLOCK


def test_a_failed_request_leaves_nothing(rig):
    forecast = rig.send(P)
    forecast.close(False, rig.now)
    forecast.close(True, rig.now)
    forecast.learn(P, rig.now)
    assert rig.blocks(P) == 0
    assert_drained(rig)


def test_a_claim_outlasts_the_reply_only_while_events_may_trail(rig):
    rig.reply(rig.send(P), 0)
    assert rig.blocks(P) == 6
    rig.wait(2)
    assert rig.blocks(P) == 0
    assert_drained(rig)


def test_a_clear_ends_the_claims(rig):
    forecast = rig.send(P)
    rig.publish(CLEARED)
    assert rig.blocks(P) == 0
    rig.reply(forecast, 0)
    assert_drained(rig)


def test_a_late_layout_replaces_the_claim_of_the_estimate(rig):
    forecast = rig.send(Prompt(BRANCH, len(BRANCH), 40, False))
    forecast.learn(P, rig.now)
    assert (rig.blocks(P), rig.blocks(BRANCH)) == (6, 4)


@pytest.mark.parametrize(("delay_s", "claimed"), [(0.1, 6), (2, 0)])
def test_a_layout_after_the_reply_is_claimed_while_events_may_trail(rig, delay_s, claimed):
    forecast = rig.send(Prompt.unknown(20))
    rig.reply(forecast, None)
    rig.wait(delay_s)
    forecast.learn(P, rig.now)
    assert rig.blocks(P) == claimed
    assert_drained(rig)


def test_on_a_hybrid_model_a_claim_counts_only_at_its_end(rig):
    rig.publish(side_stored(rig.store(layout_of(span(9, 1)))))
    rig.send(P)
    assert (rig.blocks(P), rig.blocks(BRANCH)) == (6, 0)


def test_nothing_is_credited_without_prefix_caching_or_cache_reads(rig):
    rig.store(P)
    assert rig.blocks(layout_of(span(1, 6, extra=1), reads_cache=False)) == 0
    rig.cache.enabled = False
    assert rig.blocks(P) == 0


def test_history_keeps_what_was_served_last():
    rig = Rig(events=False)
    rig.cache.capacity_blocks = 15
    first, second, third = (layout_of(span(n, 6, extra=1)) for n in range(3))
    for layout in (first, second, first, third):
        rig.reply(rig.send(layout), None)
    assert [rig.blocks(layout) for layout in (first, second, third)] == [6, 3, 6]
    assert not rig.cache.is_exact


def test_history_takes_a_layout_that_comes_after_the_reply():
    rig = Rig(events=False)
    forecast = rig.send(Prompt.unknown(20))
    rig.reply(forecast, None)
    forecast.learn(P, rig.now)
    assert rig.blocks(P) == 6


def test_history_keeps_a_prompt_that_the_engine_had_to_compute_again():
    rig = Rig(events=False)
    rig.reply(rig.send(P), 0)
    assert rig.reply(rig.send(P), 0) == "history"
    assert rig.blocks(P) == 6


def test_history_keeps_a_prompt_whose_first_sender_failed():
    rig = Rig(events=False)
    first, second = rig.send(P), rig.send(P)
    first.close(False, rig.now)
    rig.reply(second, None)
    assert rig.blocks(P) == 6


@pytest.mark.parametrize("reported", [None, 6 * BLOCK])
def test_a_reply_that_agrees_or_is_silent_is_no_mismatch(rig, reported):
    rig.store(P)
    assert rig.reply(rig.send(P), reported) is None


@pytest.mark.parametrize("reported", [0, 6 * BLOCK])
@pytest.mark.parametrize(
    ("cause", "prompt", "reply"),
    [
        ("parallel", P, {"parallel": True}),
        ("parallel", layout_of(span(1, 6, extra=1), sibling_tokens=9), {}),
        ("estimate", Prompt(P, 5 * BLOCK, len(P), False), {}),
        ("layout", P, {"prompt_tokens": len(P) + 1}),
    ],
)
def test_a_reply_that_is_not_about_this_very_layout_mends_nothing(
    rig, reported, cause, prompt, reply
):
    rig.store(P, stop=3)
    assert rig.reply(rig.send(prompt), reported, **reply) == cause
    assert rig.hit(P).gpu_tokens == 3 * BLOCK


def test_a_hit_longer_than_the_prompt_is_not_believed(rig):
    assert rig.reply(rig.send(P), 100 * BLOCK) == "layout"
    assert rig.cache.table.blocks == 0


def test_in_flight(rig):
    rig.store(P, stop=2)
    rig.send(P)
    assert rig.reply(rig.send(P), 2 * BLOCK) == "in_flight"
    assert rig.hit(P).gpu_tokens == 2 * BLOCK


def test_evicted_while_the_request_waited(rig):
    hashes = rig.store(P)
    forecast = rig.send(P)
    rig.publish(removed(hashes[2:]))
    rig.store(P, first=2)
    assert rig.reply(forecast, 2 * BLOCK) == "evicted"
    assert rig.blocks(P) == 6


def test_evicted_after_the_request_hit(rig):
    forecast = rig.send(P)
    rig.publish(removed(rig.store(P)[2:]))
    assert rig.reply(forecast, 6 * BLOCK) == "evicted"
    assert rig.blocks(P) == 2


def test_a_reply_from_before_a_restart_mends_nothing(rig):
    forecast = rig.send(P)
    rig.cache.reset()
    assert rig.reply(forecast, 6 * BLOCK) == "evicted"
    assert_drained(rig)


def test_concurrent(rig):
    forecast = rig.send(P)
    rig.store(BRANCH)
    assert rig.reply(forecast, 4 * BLOCK) == "concurrent"


def test_a_hit_that_ends_inside_a_block_is_the_engines_rule(rig):
    rig.store(P, stop=3)
    assert rig.reply(rig.send(P), 3 * BLOCK + 2) == "engine_rule"
    assert rig.hit(P).gpu_tokens == 3 * BLOCK


def test_one_reply_teaches_that_speculation_drops_a_block_and_one_undoes_it(rig):
    rig.cache.speculates = True
    rig.store(P)
    assert rig.reply(rig.send(P), 5 * BLOCK) == "engine_rule"
    assert (rig.blocks(P), rig.blocks(BRANCH), rig.cache.table.blocks) == (5, 3, 6)
    assert rig.reply(rig.send(P), 6 * BLOCK) == "engine_rule"
    assert rig.blocks(P) == 6


def test_one_reply_teaches_that_a_tier_loads_whole_prompts(rig):
    aligned = layout_of(span(1, 6))
    events = [rig.engine.store(aligned, block, block + 1) for block in range(6)]
    rig.publish(*events, *(event | {"medium": "CPU"} for event in events))
    assert rig.blocks(aligned) == 5
    assert rig.reply(rig.send(aligned), 6 * BLOCK) == "engine_rule"
    assert rig.blocks(aligned) == 6


def test_an_inflated_count_goes_once_a_reply_contradicts_it(rig):
    rig.store(P)
    rig.publish(removed(rig.store(P)[2:]))
    assert rig.reply(rig.send(P), 2 * BLOCK) == "phantom"
    assert rig.blocks(P) == 2


def test_a_phantom_that_was_computed_again_is_held_just_once(rig):
    hashes = rig.store(P)
    first, second = rig.send(P), rig.send(P)
    rig.store(P, first=2)
    assert rig.reply(first, 2 * BLOCK) == "phantom"
    rig.reply(second, 2 * BLOCK)
    assert rig.blocks(P) == 6
    rig.publish(removed(hashes[2:]))
    assert rig.blocks(P) == 2


def test_a_phantom_takes_no_block_that_was_first_stored_since(rig):
    rig.store(P, stop=3)
    rig.send(P)
    forecast = rig.send(P)
    rig.store(P, first=1)
    assert rig.reply(forecast, BLOCK) == "phantom"
    assert rig.blocks(P) == 6


def test_a_phantom_goes_from_the_tiers_too(rig):
    hashes = rig.store(P)
    rig.publish(hashes_only(hashes), removed(hashes))
    assert rig.reply(rig.send(P), 2 * BLOCK) == "phantom"
    rig.wait(2)
    assert rig.hit(P).cpu_tokens == rig.hit(P).tokens == 2 * BLOCK


def test_missing_blocks_are_credited_and_later_counted_once(rig):
    assert rig.reply(rig.send(P), 4 * BLOCK) == "missing"
    rig.wait(2)
    assert (rig.blocks(P), rig.blocks(BRANCH)) == (4, 4)
    rig.publish(removed(rig.store(P)))
    assert rig.blocks(P) == 0


def test_missing_blocks_on_a_hybrid_model_resume_only_where_the_reply_did(rig):
    rig.publish(side_stored(rig.store(layout_of(span(9, 1)))))
    assert rig.reply(rig.send(P), 6 * BLOCK) == "missing"
    rig.wait(2)
    assert (rig.blocks(P), rig.blocks(BRANCH)) == (6, 0)
