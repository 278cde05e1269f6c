"""The table for radix caches, against a model of one."""

import random

import pytest

from router.cache import tree
from router.cache.events import BlockRemoved, BlockStored
from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.engines.sglang import decode_batch
from router.protocol.prompt import Layout, Prompt, pack_tokens
from tests.support.radix import RadixCache


def follower(index):
    cache = index.add_backend()
    cache.is_radix = True
    cache.reset()
    cache.suggest_block_size(1)
    cache.has_events = True
    return cache


def prompt_of(tokens):
    return Prompt.whole(Layout(pack_tokens([*tokens, 0])))


def hit(index, cache, tokens):
    return index.match(prompt_of(tokens), [cache], 0.0)[0].tokens


@pytest.mark.parametrize("seed", range(8))
def test_it_holds_what_engines_hold_that_split_and_evict_nodes(seed, monkeypatch):
    monkeypatch.setattr(tree, "MAX_RUN_BLOCKS", 2)  # so that nodes span runs
    rng, index, recent = random.Random(seed), CacheIndex(), [[1]]
    fleet = [(RadixCache(400), follower(index)) for _ in range(2)]
    for _ in range(400):
        earlier = rng.choice(recent[-12:])
        tokens = earlier[: rng.randint(1, min(len(earlier), 200))]
        tokens += rng.choices(range(1, 4), k=rng.choice([0, 1, 5, 40, 90]))
        recent.append(tokens)
        engine, cache = rng.choice(fleet)

        predicted = hit(index, cache, tokens)
        actual, batch = engine.serve(tokens)
        cache.apply(decode_batch(batch), 0.0)

        assert (predicted, cache.table.blocks) == (actual, engine.held)
    assert not any(+cache.skipped for _, cache in fleet)


@pytest.mark.parametrize("seed", range(8))
def test_it_outlives_batches_that_are_lost_repeated_or_damaged(seed):
    rng, index, engine, recent = random.Random(seed), CacheIndex(), RadixCache(300), [[1]]
    cache = follower(index)
    cache.capacity_blocks = 300
    for _ in range(400):
        earlier = rng.choice(recent[-8:])
        recent.append(earlier[: rng.randint(0, 150)] + rng.choices(range(1, 9), k=40))
        batch = bytearray(engine.serve(recent[-1])[1])
        if rng.random() < 0.2:
            batch[rng.randrange(len(batch))] = rng.randrange(256)
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
            cache.apply(decode_batch(bytes(batch)), 0.0)
        if rng.random() < 0.1:
            cache.vouch(prompt_of(recent[-1]).layout, 1)
        assert 0 <= cache.table.blocks <= 400

    cache.reset()
    while index.tidy():
        pass
    assert not cache.table.tree.root.branches


def test_a_late_router_adopts_a_prefix_and_sees_it_go():
    index, engine, prefix = CacheIndex(), RadixCache(100), list(range(1, 61))
    engine.serve(prefix)
    cache, tokens = follower(index), [*prefix, *range(100, 120)]
    cache.note_missed_events()
    prompt = Prompt.whole(Layout(pack_tokens(tokens)))
    forecast = Forecast(index, cache, prompt, index.match(prompt, [cache], 0.0)[0], 0.0)

    cache.apply(decode_batch(engine.serve(tokens)[1]), 0.0)
    forecast.close(True, 0.0)
    assert hit(index, cache, tokens) == 80

    cache.apply(decode_batch(engine.serve(list(range(200, 300)))[1]), 0.0)
    assert (hit(index, cache, tokens), cache.table.blocks) == (0, 100)


def test_a_prefix_that_moves_to_the_cpu_stays_a_hit():
    index, tokens, hashes = CacheIndex(), list(range(1, 31)), list(range(-30, 0))
    cache = follower(index)
    stores = [BlockStored(hashes, None, tokens, 1, medium=one) for one in ("GPU", "CPU_PINNED")]

    cache.apply([*stores, BlockRemoved(hashes[10:], "GPU")], 0.0)
    assert (hit(index, cache, tokens[:17]), cache.table.blocks) == (17, 10)

    cache.apply([BlockRemoved(hashes[10:], "CPU_PINNED")], 0.0)
    assert hit(index, cache, tokens) == 10
