"""What keeps a large index from holding up the event loop."""

import gc
import sys

import pytest

from router.cache import blocks
from router.protocol.prompt import Prompt
from tests.cache.model import CLEARED, Rig, assert_drained, hashes_only, layout_of, span

LAYOUTS = [layout_of(span(0, 2) + span(number, 4, extra=1)) for number in range(1, 1001)]


def filled(has_tier=True):
    rig = Rig()
    for layout in LAYOUTS:
        forecast = rig.send(Prompt(layout, len(layout), len(layout), False))
        event = rig.engine.compute(layout)
        rig.publish(event, *[hashes_only(event["block_hashes"])] * has_tier)
        forecast.close(True, rig.now)
    rig.wait(2)
    return rig


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="it walks every dict")
def test_the_garbage_collector_has_nothing_to_walk_for_each_prompt():
    def reachable():
        gc.collect()
        return sum(1 + len(gc.get_referents(one)) for one in gc.get_objects())

    filled()  # the layouts keep their keys
    gc.freeze()
    try:
        before, rig = reachable(), filled()
        rig.engine.copies.clear()
        walked = reachable() - before
    finally:
        gc.unfreeze()
    assert walked < len(LAYOUTS)


def test_an_index_that_is_dropped_frees_its_tree():
    rig = filled()
    run = rig.hit(LAYOUTS[-1]).path[-1][0]
    del rig
    gc.collect()
    assert (run.parent, run.holdings) == (None, {})


def test_a_reset_takes_effect_at_once_and_frees_in_steps():
    rig = filled()
    tree = rig.cache.table.tree
    rig.cache.reset()
    assert rig.blocks(LAYOUTS[0]) == 0
    assert tree.root.branches
    steps = len(list(iter(rig.index.tidy, False)))
    assert steps >= len(LAYOUTS) // blocks.STEP_HOLDINGS - 1
    assert_drained(rig)


def test_blocks_that_come_back_while_the_old_are_freed_stay():
    rig = filled(has_tier=False)
    rig.publish(rig.engine.clear())
    for layout in LAYOUTS[::100]:
        rig.publish(rig.engine.compute(layout))
    rig.wait(1)
    assert [rig.hit(one).tokens for one in LAYOUTS] == list(map(rig.engine.hit, LAYOUTS))
    rig.publish(CLEARED)
    assert_drained(rig)


def test_a_smaller_capacity_is_reached_in_steps():
    rig = filled(has_tier=False)
    rig.cache.capacity_blocks = 40
    rig.cache.enforce_bounds()
    assert rig.cache.table.blocks > 3000
    rig.wait(1)
    assert rig.cache.table.blocks == 50


def test_many_orphans_of_one_prefix_are_placed_in_steps_and_lose_no_removal():
    rig = Rig()
    prefix = rig.engine.store(LAYOUTS[0], stop=2)
    rig.publish(*(rig.engine.compute(layout) for layout in LAYOUTS))
    rig.publish(*(rig.engine.remove(rig.engine.hashes(one)[-1:]) for one in LAYOUTS[::2]))
    rig.publish(prefix)
    assert len(rig.cache.orphans) > len(LAYOUTS) // 2
    rig.publish(*(rig.engine.remove(rig.engine.hashes(one)[-2:-1]) for one in LAYOUTS[::2]))
    rig.wait(1)
    assert [rig.hit(one).tokens for one in LAYOUTS] == list(map(rig.engine.hit, LAYOUTS))
