"""Tiers and pulls: what real vLLM did, and the cases that it does not produce on demand."""

import gzip
import json
import random
from pathlib import Path

import pytest

from router.cache import tiers
from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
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
from tests.cache.tier_replay import assert_catches_up, assert_exact

RECORDINGS = sorted((Path(__file__).parent.parent / "recordings" / "tiers").iterdir())
P = layout_of(span(1, 8, extra=1))
Q = layout_of(span(2, 4, extra=1))


@pytest.mark.parametrize("file", RECORDINGS, ids=lambda file: file.name.partition(".")[0])
def test_real_engines_histories(file):
    records = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    assert_exact(records)
    assert_exact(records, renders_late=True)
    for first in (10, 20, 30, 60, 80):
        assert_catches_up(records, first)


def offload(rig, layout, part=slice(None)):
    """Leaves these blocks in the tier alone."""
    hashes = rig.store(layout)
    rig.publish(hashes_only(hashes[part]), rig.engine.remove(hashes[::-1]))
    return hashes


@pytest.fixture
def source():
    rig = Rig()
    offload(rig, P)
    return rig


@pytest.fixture
def puller(source):
    rig = Rig(source.index)
    rig.store(Q)
    return rig


def pull(puller, source, layout=P):
    prompt, index = Prompt.whole(layout), puller.index
    hit = index.with_pull(prompt, puller.hit(layout), source.cache)
    return Forecast(index, puller.cache, prompt, hit, puller.now, source.cache)


def blocks_of(hit):
    return tuple(n // BLOCK for n in (hit.gpu_tokens, hit.cpu_tokens, hit.pulled_tokens))


def test_the_pullers_tier_and_the_sources_take_turns(source, puller):
    hashes = offload(puller, P, slice(3, 6))
    puller.store(P, stop=1)
    source.publish(removed(hashes[4:6] + hashes[7:], "CPU"))
    assert blocks_of(pull(puller, source).hit) == (1, 3, 3)


def test_a_source_gives_nothing_from_its_gpu(source, puller):
    source.store(other := layout_of(span(3, 4, extra=1)))
    assert pull(puller, source, other).hit.tokens == 0


@pytest.mark.parametrize("is_first_request", [False, True])
def test_pulled_blocks_are_announced_in_the_tier_first(source, is_first_request):
    puller = Rig(source.index)
    if not is_first_request:
        puller.store(Q)
    forecast, hashes = pull(puller, source), source.engine.hashes(P)
    puller.publish(*(hashes_only([one], group_idx=0) for one in hashes[::-1]))
    assert puller.cache.claims
    puller.store(P)
    assert not puller.cache.claims
    assert forecast.stayed_exact()
    puller.publish(removed(hashes))
    assert puller.hit(P).cpu_tokens == 8 * BLOCK


def test_a_new_hybrid_engine_keeps_the_groups_of_its_first_pull_apart():
    rig = Rig()
    hashes = rig.engine.hashes(P)
    rig.publish(hashes_only(hashes, group_idx=1), hashes_only(hashes[5:6], group_idx=0))
    rig.publish(side_stored([], group=0), rig.engine.store(P) | {"group_idx": 1})
    assert blocks_of(rig.hit(P)) == (0, 6, 0)


def test_the_blocks_of_a_pull_that_was_given_up_are_a_doubt(source, puller):
    puller.publish(hashes_only(source.engine.hashes(P)))
    assert not puller.send(P).looks_exact
    assert puller.send(Q).looks_exact


@pytest.mark.parametrize("arrived", [0, 3])
def test_a_failed_pull_takes_no_credit_from_either(source, puller, arrived):
    puller.store(P, stop=2)
    forecast = pull(puller, source)
    assert puller.reply(forecast, (2 + arrived) * BLOCK) == "pull"
    puller.wait(2)
    assert blocks_of(pull(puller, source).hit) == (2, 0, 6)


def test_a_puller_that_lacks_its_own_blocks_is_not_the_pulls_fault(source, puller):
    puller.store(P, stop=2)
    assert puller.reply(pull(puller, source), 0) == "phantom"
    assert source.blocks(P) == 8


@pytest.mark.parametrize("change", ["evicts", "clears", "restarts"])
def test_nor_is_a_source_that_has_lost_them_meanwhile(source, puller, change):
    forecast = pull(puller, source)
    if change == "restarts":
        source.cache.reset()
    else:
        source.publish(
            removed(source.engine.hashes(P)[4:], "CPU") if change == "evicts" else CLEARED
        )
    assert not forecast.stayed_exact()
    assert puller.reply(forecast, 4 * BLOCK) == "evicted"


def test_a_source_may_be_storing_the_next_block(source, puller):
    longer = layout_of(span(1, 10, extra=1))
    hashes = source.store(longer)
    forecast = pull(puller, source, longer)
    assert forecast.stayed_exact()
    source.publish(hashes_only(hashes[8:]))
    assert not forecast.stayed_exact()
    assert puller.reply(forecast, 10 * BLOCK) == "concurrent"


def test_a_late_layout_is_settled_by_what_the_source_held_then(source, puller):
    unknown, index = Prompt.unknown(40), puller.index
    [miss] = index.match(unknown, [puller.cache], 0)
    forecast = Forecast(index, puller.cache, unknown, miss, 0, source.cache)
    offload(source, longer := layout_of(span(1, 10, extra=1)))
    assert forecast.settle(longer, []) == 8 * BLOCK
    assert blocks_of(forecast.prediction.hit) == (0, 0, 8)


def test_a_failed_pull_after_a_reset_stops_pulls_but_leaves_the_sources_own_credit(source, puller):
    source.publish(CLEARED)
    forecast = pull(puller, source)
    assert (forecast.hit.pulled_tokens, forecast.looks_exact) == (8 * BLOCK, False)
    assert puller.reply(forecast, 0) == "evicted"
    puller.wait(2)
    assert (pull(Rig(source.index), source).hit.tokens, source.blocks(P)) == (0, 8)
    assert source.reply(source.send(P), 8 * BLOCK) is None
    assert pull(puller, source).hit.pulled_tokens == 8 * BLOCK


@pytest.mark.parametrize("sign", ["reply", "eviction"])
def test_one_sign_shows_that_a_reset_spared_the_tier(source, sign):
    hashes = offload(source, Q)
    source.publish(CLEARED)
    assert source.send(layout_of(span(7, 2, extra=1))).looks_exact
    forecast = source.send(Q)
    assert (forecast.hit.cpu_tokens, forecast.looks_exact) == (4 * BLOCK, False)
    if sign == "reply":
        source.reply(forecast, 4 * BLOCK)
    else:
        source.publish(removed(hashes[-1:], "CPU"))
    assert source.send(P).looks_exact


@pytest.mark.parametrize("sign", ["reply", "store"])
def test_one_sign_shows_that_it_did_not(source, sign):
    hashes = offload(source, Q)
    source.publish(CLEARED)
    later = offload(source, since := layout_of(span(7, 2, extra=1)))
    if sign == "reply":
        assert source.reply(source.send(Q), 0) == "evicted"
    else:
        source.publish(hashes_only(hashes))
    assert (source.blocks(P), source.blocks(since)) == (0, 2)
    assert source.cache.cpu.blocks == len(later) + len(hashes) * (sign == "store")


def test_of_two_resets_only_the_first_may_have_taken_the_tier(source):
    source.publish(CLEARED)
    offload(source, Q)
    source.publish(CLEARED)
    source.reply(source.send(Q), 4 * BLOCK)
    assert not source.send(P).looks_exact


def test_any_number_of_resets_is_survived(source):
    for number in range(tiers.LAST_EPOCH + 5):
        offload(source, layout := layout_of(span(10 + number, 2, extra=1)))
        assert source.blocks(layout) == 2
        source.publish(CLEARED)
    assert not source.send(P).looks_exact


def test_a_reset_tells_a_late_router_nothing_of_a_tier_that_it_has_yet_to_hear_from():
    rig = Rig()
    rig.on_loss(1)
    rig.publish(rig.engine.store(Q), CLEARED)
    assert rig.send(P).looks_exact
    rig.cache.expect_tier(True)
    assert not rig.send(P).looks_exact


def test_a_late_router_learns_of_a_tiers_blocks_from_a_load():
    rig = Rig()
    rig.cache.expect_tier(True)
    rig.on_loss(1)
    forecast, hashes = rig.send(P), rig.store(P)
    assert rig.reply(forecast, 5 * BLOCK) == "missing"
    rig.publish(removed(hashes))
    assert rig.hit(P).cpu_tokens == 5 * BLOCK
    rig.publish(removed(hashes[3:5], "CPU"))
    assert rig.hit(P).cpu_tokens == 3 * BLOCK


def test_a_tiers_size_is_known_once_it_evicts(source):
    assert source.cache.tier_capacity_blocks is None
    source.publish(removed(source.engine.hashes(P)[4:], "CPU"))
    assert source.cache.tier_capacity_blocks == 8


def test_less_than_a_chunk_is_not_loaded():
    rig = Rig()
    hashes = rig.store(P)
    rig.publish(hashes_only([hashes[2], hashes[5]]), removed(hashes[4:]))
    assert blocks_of(rig.hit(P)) == (4, 0, 0)


def test_backends_share_a_bound_on_their_tiers_and_forget_the_oldest():
    index = CacheIndex(max_tier_blocks=3000)
    rigs = [Rig(index) for _ in range(3)]
    layouts = [layout_of(span(number, 50, extra=1)) for number in range(100)]
    for layout in layouts[:50]:
        offload(rigs[0], layout)
    assert rigs[0].cache.cpu.blocks == 2500
    assert rigs[0].send(layouts[0]).looks_exact
    for layout in layouts[50:]:
        for rig in rigs:
            offload(rig, layout)
    for rig in rigs:
        assert rig.cache.cpu.blocks <= rig.cache.table.places <= 1300
        assert (rig.blocks(layouts[50]), rig.blocks(layouts[-1])) == (0, 50)
        assert not rig.send(layouts[50]).looks_exact
        rig.cache.reset()
    assert_drained(*rigs)


def test_lost_removals_do_not_pile_up_in_a_tier():
    rng, rig, live = random.Random(0), Rig(), []
    for number in range(1500):
        hashes = list(range(number * 50 + 1, number * 50 + 51))
        gone = live.pop(0) if len(live) == 20 else []
        live.append(hashes)
        if number > 30:
            gone = [one for one in gone if rng.random() > 0.02]
            rig.on_loss(1)
        store = ["BlockStored", hashes, None, span(number, 50), BLOCK]
        rig.publish(store, removed(gone, "CPU"), hashes_only(hashes), removed(hashes[::-1]))
    assert rig.cache.cpu.blocks <= 1250
    assert rig.cache.table.places < 20_000
    assert [rig.blocks(layout_of(span(n, 50, 1))) for n in range(1480, 1500)] == [50] * 20


def test_hashes_that_never_get_a_place_are_bounded(monkeypatch, source):
    monkeypatch.setattr(tiers, "MAX_UNPLACED", 100)
    source.publish(hashes_only(list(range(1, 1000))))
    assert source.cache.cpu.blocks <= 108
    assert not source.send(P).looks_exact
