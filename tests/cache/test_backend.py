"""What events do to one backend's credit."""

import itertools
import random

import msgpack
import pytest

from router.cache import orphans
from router.cache.index import CacheIndex
from tests.cache.model import (
    BLOCK,
    CLEARED,
    Engine,
    Rig,
    assert_drained,
    hashes_only,
    layout_of,
    removed,
    side_stored,
    span,
)

P = layout_of(span(1, 7, extra=1))


def test_a_clear_wipes_only_the_backend_that_sent_it():
    a = Rig()
    b = Rig(a.index)
    a.store(P)
    b.store(P, stop=3)
    a.publish(CLEARED)
    assert (a.blocks(P), b.blocks(P)) == (0, 3)


def test_stores_after_a_clear_in_the_same_batch_count():
    rig, other = Rig(), layout_of(span(2, 2, extra=1))
    rig.publish(rig.engine.store(P), CLEARED, rig.engine.store(other))
    assert (rig.blocks(P), rig.blocks(other)) == (0, 2)


def test_a_block_stays_until_its_last_copy_goes():
    rig = Rig()
    hashes = rig.store(P)
    rig.store(P, 2, 3)
    rig.publish(removed(hashes[2:3]))
    assert rig.blocks(P) == 7
    rig.publish(removed(hashes[2:3]))
    assert rig.blocks(P) == 2


def test_a_removal_does_not_take_the_blocks_after_it():
    rig = Rig()
    rig.publish(removed(rig.store(P)[2:3]))
    rig.store(P, 2, 3)
    assert rig.blocks(P) == 7


def test_a_prompt_that_ends_on_a_block_edge_loses_that_block():
    rig, aligned = Rig(), layout_of(span(1, 7))
    rig.store(aligned)
    assert rig.blocks(aligned) == 6


@pytest.mark.parametrize("fields", [5, 6, 7, 11])
@pytest.mark.parametrize(
    "name", [int, lambda n: n + 2**63, lambda n: -n, lambda n: bytes([n]) * 32]
)
def test_array_events_of_any_length_and_hashes_of_any_type_give_equal_credit(fields, name):
    rig, hashes = Rig(), [name(n) for n in range(1, 8)]
    values = [hashes, None, span(1, 7), BLOCK, None, "GPU", None, None, 0, "full_attention", None]
    rig.publish(["BlockStored", *values[:fields]])
    assert rig.blocks(P) == 7
    rig.publish(["BlockRemoved", hashes[5:]])
    assert rig.blocks(P) == 5
    rig.publish(["AllBlocksCleared"])
    assert_drained(rig)


def test_unreadable_events_are_counted_and_cost_no_neighbour():
    rig = Rig()
    rig.on_batch(b"\x93\xcb garbage")
    good = rig.engine.store(P) | {"a_future_field": [1]}
    rig.publish({"type": "BlockMoved"}, {"type": "BlockStored"}, good, 7)
    assert rig.blocks(P) == 7
    assert +rig.cache.skipped == {"corrupt": 3, "unknown_type": 1}


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [1, 2, 3]},
        {"token_ids": [-1] * 7 * BLOCK},
        {"token_ids": [2**40] * 7 * BLOCK},
        {"block_size": 0},
        {"block_size": 2**40},
        {"group_idx": -1},
        {"block_hashes": [5] * 7, "parent_block_hash": 5},
    ],
)
def test_a_store_that_does_not_add_up_is_skipped(change):
    rig = Rig()
    rig.publish(rig.engine.store(P) | change)
    assert +rig.cache.skipped == {"malformed": 1}
    assert_drained(rig)


def test_an_orphan_is_no_start_of_a_prompt():
    rig = Rig()
    rig.store(P, first=3)
    assert rig.blocks(layout_of(span(1, 7, extra=1)[3 * BLOCK :])) == 0
    assert rig.cache.skipped["unknown_parent"] == 1
    rig.store(P, stop=3)
    assert rig.blocks(P) == 7


def test_a_partial_block_is_skipped():
    rig = Rig()
    rig.store(P)
    rig.publish(Engine(block=2).store(P, 3, 4))
    assert (rig.blocks(P), +rig.cache.skipped) == (7, {"partial_block": 1})


def test_events_overrule_the_block_size_that_metrics_gave():
    rig = Rig()
    rig.publish(Engine(block=8).store(P))
    rig.cache.suggest_block_size(BLOCK)
    assert rig.hit(P).tokens == 24


def test_a_backend_that_left_leaves_nothing_to_its_successor():
    index = CacheIndex()
    old = Rig(index)
    old.publish(hashes_only(old.store(P)))
    old.send(layout_of(span(2, 3)))
    old.cache.reset()
    assert_drained(old)
    old.store(P)  # was still queued
    assert Rig(index).blocks(P) == 0


def test_only_the_same_salt_and_adapter_get_credit():
    rig, tokens = Rig(), span(1, 3, extra=1)
    rig.store(layout_of(tokens, salt="s1"))
    rig.store(layout_of(tokens, adapter="s2"))
    fields = [{"salt": "s1"}, {"salt": "s2"}, {}, {"adapter": "s1"}, {"adapter": "s2"}]
    assert [rig.blocks(layout_of(tokens, **one)) for one in fields] == [3, 0, 0, 0, 3]


def test_an_adapter_known_only_by_its_id_is_not_the_base_model():
    rig = Rig()
    rig.publish(["BlockStored", [1], None, span(1, 1), BLOCK, 3])
    assert (rig.cache.table.blocks, rig.blocks(P)) == (1, 0)


@pytest.mark.parametrize("before", [[], [("first", 8, 1)]], ids=["alone", "second in its block"])
def test_equal_tokens_with_other_media_share_only_the_blocks_before_it(before):
    x, y, z = (layout_of(span(1, 6, extra=1), [*before, (name, 9, 10)]) for name in "xyz")
    a = Rig()
    b = Rig(a.index)
    a.store(x)
    b.store(y)
    assert [(a.blocks(one), b.blocks(one)) for one in (x, y, z)] == [(6, 2), (2, 6), (2, 2)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_sparse_groups_give_the_same_credit_in_any_order(order):
    rig, layout = Rig(block=768), layout_of(list(range(3841)))
    full = rig.engine.store(layout)
    hashes = full["block_hashes"]
    sparse = [full | side_stored([hashes[4]], block_size=768, group=group) for group in (1, 2)]
    events = [full, *(event | {"token_ids": full["token_ids"]} for event in sparse)]
    rig.publish(*(events[position] for position in order))
    assert rig.blocks(layout) == 5
    rig.publish(removed([hashes[4]], group_idx=1))
    assert (rig.blocks(layout), rig.cache.table.blocks) == (0, 5)
    rig.publish(events[1])
    assert rig.blocks(layout) == 5


def test_a_group_with_no_known_rule_makes_predictions_estimates():
    rig = Rig()
    hashes = rig.store(P)
    assert rig.cache.is_exact
    rig.publish(side_stored(hashes, "chunked_local_attention"))
    assert not rig.cache.is_exact


def test_without_a_full_attention_group_history_stands_in():
    rig = Rig()
    rig.publish(side_stored([1]))
    rig.reply(rig.send(P), None)
    assert (rig.blocks(P), rig.cache.is_exact) == (7, False)


@pytest.mark.parametrize(("medium", "part"), [("CPU", "cpu_tokens"), ("STORAGE", "storage_tokens")])
def test_a_tier_keeps_its_credit_after_the_gpu_evicts(medium, part):
    rig = Rig()
    hashes = rig.store(P)
    rig.publish(hashes_only(hashes, medium), removed(hashes[2:]))
    for start in range(2, 6):  # long after the index has let go of other removed blocks
        rig.publish(removed(rig.store(layout_of(span(start, 200)))))
    hit = rig.hit(P)
    assert (hit.gpu_tokens, getattr(hit, part)) == (2 * BLOCK, 5 * BLOCK)
    rig.publish(CLEARED)
    assert getattr(rig.hit(P), part) == 7 * BLOCK
    rig.publish(removed(hashes, medium))
    assert rig.blocks(P) == 0


def test_a_tier_may_announce_a_block_just_after_the_gpu_evicted_it():
    rig = Rig()
    hashes = rig.store(P)
    rig.publish(removed(hashes))
    rig.publish(hashes_only(hashes))
    assert rig.hit(P).cpu_tokens == 7 * BLOCK


def test_a_tier_may_name_each_chunk_by_its_last_block():
    rig = Rig()
    hashes = rig.store(P)
    rig.publish(hashes_only([hashes[2], hashes[5]]), removed(hashes[1:]))
    assert (rig.blocks(P), rig.hit(P).cpu_tokens) == (6, 5 * BLOCK)


def test_a_described_tier_store_needs_no_gpu_store():
    rig = Rig()
    rig.publish(rig.engine.store(P) | {"medium": "STORAGE"})
    assert rig.hit(P).storage_tokens == 7 * BLOCK


def test_a_tier_store_that_leaves_out_its_salt_renames_no_other_block():
    rig = Rig()
    hashes = rig.store(P)
    salted = rig.engine.store(layout_of(span(1, 7), salt="s"))
    rig.publish(salted | {"medium": "CPU", "extra_keys": None}, removed(hashes))
    assert rig.blocks(P) == 0


def test_another_groups_offload_is_not_that_of_full_attention():
    rig = Rig()
    hashes = rig.store(P)
    rig.publish(hashes_only(hashes, group_idx=1), removed(hashes))
    assert rig.blocks(P) == 0


def test_the_cap_holds_when_a_tier_keeps_the_end_of_the_oldest_prompt():
    rig = Rig()
    rig.cache.capacity_blocks = 4
    hashes = rig.engine.hashes(P)
    rig.publish(rig.engine.store(P), hashes_only(hashes), removed(hashes[4:]))
    rig.store(layout_of(span(2, 2)))
    assert (rig.cache.table.blocks, rig.hit(P).gpu_tokens) == (5, 3 * BLOCK)


def test_lost_removals_do_not_pile_up():
    rng, rig, live = random.Random(0), Rig(), []
    rig.cache.capacity_blocks = 1000
    for request in range(2000):
        hashes = list(range(request * 50, request * 50 + 50))
        gone = live.pop(0)[::-1] if len(live) == 20 else []
        live.append(hashes)
        store = ["BlockStored", hashes, None, span(request, 50), BLOCK]
        rig.publish(removed(one for one in gone if rng.random() > 0.01), store)
        assert rig.cache.table.blocks <= 1250
        assert rig.cache.table.places <= 2300
    assert len(rig.cache.table.tree.root.branches[0].runs) < 300
    assert [rig.blocks(layout_of(span(n, 50, 1))) for n in range(1980, 2000)] == [50] * 20


def test_orphans_are_bounded_in_size_and_age(monkeypatch):
    monkeypatch.setattr(orphans, "MAX_ORPHAN_BYTES", 50_000)
    rig = Rig()
    rig.publish(*(["BlockStored", [n], -n, span(n, 1), BLOCK] for n in range(1, 500)))
    assert 0 < len(rig.cache.orphans) < 50
    assert_drained(rig)


def test_a_batch_without_a_rank_is_read():
    rig = Rig()
    rig.on_batch(msgpack.packb([0, [rig.engine.store(P)]]))
    assert rig.blocks(P) == 7
