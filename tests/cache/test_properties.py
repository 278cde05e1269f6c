"""Random histories, after each step of which the index must equal a brute-force engine."""

import random
from collections import Counter

import pytest

from router.cache import blocks, tree
from router.cache.cursor import EventCursor
from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.protocol.prompt import Prompt
from tests.cache.model import (
    BLOCK,
    CLEARED,
    Rig,
    assert_drained,
    frame,
    hashes_only,
    layout_of,
    removed,
    side_stored,
    tokens_of,
)

pytestmark = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, seed):
    """So that short prompts span several runs, and removed blocks are soon forgotten."""
    monkeypatch.setattr(tree, "MAX_RUN_BLOCKS", 5)
    monkeypatch.setattr(blocks, "_MIN_REMEMBERED_BLOCKS", 0)
    monkeypatch.setattr("router.cache.hashes.SHARD_ENTRIES", 8)
    monkeypatch.setattr(tree, "_FEW_OWNERS", seed % 3)


def family(rng, vocabulary=3, count=14):
    """Prompts that branch off each other anywhere, or differ only in what is not tokens."""
    layouts = [layout_of([rng.randrange(vocabulary) for _ in range(30)])]
    while len(layouts) < count:
        parent = rng.choice(layouts)
        tokens = tokens_of(parent)[: rng.randint(1, len(parent))]
        media = [
            (rng.choice([item.identifier] * 5 + ["other"]), item.offset, item.length)
            for item in parent.media
            if item.offset + item.length <= len(tokens)
        ]
        for _ in range(rng.randrange(4)):
            if rng.random() < 0.3:
                media.append((rng.choice("xy"), len(tokens), rng.randint(1, 9)))
                tokens += [0] * media[-1][2]
            tokens += [rng.randrange(vocabulary) for _ in range(rng.randrange(14))]
        # One name serves as both, since events do not say which of the two a key is.
        salt = rng.choice([parent.salt] * 8 + [None, "a", "b"])
        adapter = rng.choice([parent.adapter] * 8 + [None, "a"])
        layouts.append(layout_of(tokens, media, salt=salt, adapter=adapter))
    return layouts


def random_event(rng, engine, layouts):
    """Duplicates and holes included. As in vLLM, a store's ancestors are always held."""
    layout, roll = rng.choice(layouts), rng.random()
    if roll < 0.01:
        return engine.clear()
    if roll < 0.2:
        return engine.remove(rng.sample(list(engine.copies), min(3, len(engine.copies))))
    hashes, held = engine.hashes(layout), engine.held(layout)
    if roll < 0.5:
        return engine.remove(hashes[rng.randint(0, held) : held][::-1])
    first = rng.choice([held, held, rng.randint(0, held)])
    return engine.store(layout, first, rng.choice([len(hashes), rng.randint(first, len(hashes))]))


def remove_all(rng, engine):
    hashes = list(engine.copies.elements())
    rng.shuffle(hashes)
    return engine.remove(hashes)


def test_backends_of_every_geometry_match_their_engines(seed):
    rng, index = random.Random(seed), CacheIndex()
    layouts = family(rng)
    shapes = [{}, {}, {"byte_hashes": True}, {"block": 8}, {"block": 1}, {"lookahead": 3}]
    rigs = [Rig(index, **shape) for shape in shapes]
    for _ in range(150):
        rig = rng.choice(rigs)
        rig.publish(*(random_event(rng, rig.engine, layouts) for _ in range(rng.randint(1, 4))))
        assert rig.cache.table.blocks == len(rig.engine.copies)
        layout = rng.choice(layouts)
        hits = index.match(Prompt.whole(layout), [rig.cache for rig in rigs], 0)
        assert [hit.tokens for hit in hits] == [rig.engine.hit(layout) for rig in rigs]
    for rig in rigs:
        rig.publish(remove_all(rng, rig.engine))
        assert not +rig.cache.skipped
    assert_drained(*rigs)


def test_lost_batches_and_broken_replays_leave_the_index_exact(seed):
    rng, rig = random.Random(seed), Rig()
    layouts, cursor, history = family(rng), EventCursor(rig, can_replay=True), []

    def publish(event, loss=0.3):
        history.append(frame(event))
        if rng.random() >= loss:
            cursor.on_live(len(history) - 1, history[-1])

    def replay():
        start, stop = cursor.begin_replay(), len(history)
        for sequence in range(start, stop):
            if rng.random() < 0.2:
                publish(random_event(rng, rig.engine, layouts))
            if sequence > start and rng.random() < 0.1:
                continue
            if not cursor.on_replayed(sequence, history[sequence]) or rng.random() < 0.1:
                return cursor.end_replay(complete=False)
        return cursor.end_replay(complete=True)

    for _ in range(25):
        if len(history) > 20 and rng.random() < 0.1:
            history.clear()
            rig.engine.clear()
            publish(random_event(rng, rig.engine, layouts), loss=0)
        for _ in range(rng.randrange(10)):
            publish(random_event(rng, rig.engine, layouts))
        replay()
        while cursor.begin_replay() < len(history):
            replay()
        cursor.end_replay(complete=True)
        assert [rig.hit(one).tokens for one in layouts] == list(map(rig.engine.hit, layouts))
    rig.publish(remove_all(rng, rig.engine))
    assert not rig.cache.missed_events
    assert_drained(rig)


def test_after_losses_for_good_one_request_makes_a_prompt_exact_again(seed):
    rng, rig = random.Random(seed), Rig()
    layouts, cursor = family(rng, vocabulary=1000), EventCursor(rig, can_replay=False)
    for sequence in range(300):
        payload = frame(random_event(rng, rig.engine, layouts))
        if rng.random() > 0.2:
            cursor.on_live(sequence, payload)
        if sequence % 5 == 0:
            layout = rng.choice(layouts)
            if rig.serve(layout, events_trail=rng.random() < 0.5) == "evicted":
                rig.serve(layout)  # a reply that an event may explain repairs nothing
            assert rig.hit(layout).tokens == rig.engine.hit(layout)
    assert rig.cache.missed_events
    rig.publish(CLEARED)
    assert_drained(rig)


def test_a_late_joiner_never_credits_what_the_engine_lacks(seed):
    rng, rig = random.Random(seed), Rig()
    layouts = family(rng, vocabulary=1000, count=40)
    for layout in layouts[:10]:
        rig.engine.compute(layout)
    rig.cache.missed_events = True
    for layout in rng.sample(layouts, len(layouts)):
        if rng.random() < 0.3:
            rig.publish(rig.engine.compute(layout))  # sent by another router
        else:
            rig.serve(layout, events_trail=rng.random() < 0.5)
            assert rig.hit(layout).tokens == rig.engine.hit(layout)
        other = rng.choice(layouts)
        assert rig.hit(other).tokens <= rig.engine.hit(other)
    assert rig.cache.adoptions
    rig.publish(CLEARED)
    assert_drained(rig)


def test_hybrid_hits_are_the_longest_that_every_group_accepts(seed):
    rng, rig = random.Random(seed), Rig()
    layouts, window = family(rng, count=5), rng.choice([5, 9, 14])
    kept = {1: Counter(), 2: Counter()}
    shapes = {1: ("sliding_window", window, BLOCK), 2: ("mamba", None, 2 * BLOCK)}
    rig.publish(*(side_stored([], *shapes[group], group) for group in kept))
    rig.store(layouts[0])

    def accepted(hashes):
        in_window = hashes[-((window - 2) // BLOCK + 1) :]
        return len(hashes) % 2 == 0 and kept[2][hashes[-1]] and all(map(kept[1].get, in_window))

    for _ in range(150):
        layout, group = rng.choice(layouts), rng.choice([1, 2])
        hashes = rig.engine.hashes(layout)
        stored = [one for one in hashes[group - 1 :: group] if rng.random() < 0.4]
        kept[group].update(stored)
        gone = [one for one in kept[group].elements() if rng.random() < 0.2]
        kept[group] -= Counter(gone)
        rig.publish(
            side_stored(stored, *shapes[group], group),
            random_event(rng, rig.engine, layouts[:1] + layouts),
            removed(gone, group_idx=group),
        )
        if not rig.engine.copies:
            rig.publish(*(removed(kept[group].elements(), group_idx=group) for group in kept))
            kept = {1: Counter(), 2: Counter()}
        lengths = range(1, rig.engine.hit(layout) // BLOCK + 1)
        assert rig.blocks(layout) == max((n for n in lengths if accepted(hashes[:n])), default=0)
    rig.publish(CLEARED)
    assert_drained(rig)


def test_tiers_continue_the_hit_on_the_gpu(seed):
    rng, rig = random.Random(seed), Rig()
    layouts, tiers = family(rng), {"CPU": set(), "STORAGE": set()}
    for _ in range(150):
        medium, layout = rng.choice(list(tiers)), rng.choice(layouts)
        hashes = rig.engine.hashes(layout)
        new = [one for one in hashes[: rig.engine.held(layout)] if one not in tiers[medium]]
        gone = [one for one in sorted(tiers[medium]) if rng.random() < 0.05]
        tiers[medium] = tiers[medium].union(new).difference(gone)
        event = random_event(rng, rig.engine, layouts)
        rig.publish(hashes_only(new, medium), event, removed(gone, medium))
        on_gpu = reach = rig.engine.hit(layout) // BLOCK
        while any(tier.intersection(hashes[reach : reach + 1]) for tier in tiers.values()):
            reach += 1
        from_cpu = len(tiers["CPU"].intersection(hashes[on_gpu:reach]))
        hit = rig.hit(layout)
        assert (hit.tokens, hit.gpu_tokens) == (reach * BLOCK, on_gpu * BLOCK)
        assert hit.cpu_tokens == from_cpu * BLOCK
    rig.publish(remove_all(rng, rig.engine), *(removed(tiers[name], name) for name in tiers))
    assert_drained(rig)


def test_pulls_give_what_either_tier_holds_through_resets_of_both_kinds(seed):
    rng, index = random.Random(seed), CacheIndex()
    layouts, rigs = family(rng, vocabulary=1000), [Rig(index), Rig(index)]
    tiers = {rig: set() for rig in rigs}
    for _ in range(150):
        (puller, source), layout = rng.sample(rigs, 2), rng.choice(layouts)
        hashes, prompt, own = puller.engine.hashes(layout), Prompt.whole(layout), tiers[puller]
        on_gpu = reach = puller.engine.hit(layout) // BLOCK
        while (own | tiers[source]).intersection(hashes[reach : reach + 1]):
            reach += 1
        hit = index.with_pull(prompt, puller.hit(layout), source.cache)
        forecast = Forecast(index, puller.cache, prompt, hit, puller.now, source.cache)
        if forecast.looks_exact:
            assert hit.tokens == reach * BLOCK
            assert hit.cpu_tokens == len(own.intersection(hashes[on_gpu:reach])) * BLOCK
        new = [one for one in hashes if one not in own]
        pulled, computed = [
            [one for one in new if one in part] for part in (hashes[:reach], hashes[reach:])
        ]
        puller.publish(*(hashes_only([one]) for one in rng.sample(pulled, len(pulled))))
        puller.publish(puller.engine.compute(layout), hashes_only(computed))
        assert puller.reply(forecast, reach * BLOCK) not in ("pull", "phantom")
        gone = [one for one in sorted(own.union(new)) if rng.random() < 0.05]
        tiers[puller] = own.union(new).difference(gone)
        event = puller.engine.remove(hashes[rng.randint(0, len(hashes)) :][::-1])
        puller.publish(removed(gone, "CPU"), event)
        if rng.random() < 0.05:
            puller.publish(puller.engine.clear())
            tiers[puller] = rng.choice([tiers[puller], set()])
        for rig in rigs:
            rig.wait(2)
            if not rig.cache.cpu.is_in_doubt:
                assert rig.cache.cpu.blocks == len(tiers[rig])
    for rig in rigs:
        rig.cache.reset()
    assert_drained(*rigs)
