"""A brute-force engine, and a rig that joins one to the index through real frames."""

import hashlib
from collections import Counter

import msgpack

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.engines.vllm.events import decode_batch
from router.protocol.prompt import Layout, MediaItem, Prompt, pack_tokens
from router.protocol.replies import Usage

BLOCK = 4
CLEARED = {"type": "AllBlocksCleared"}


def span(start, blocks, extra=0):
    """Tokens that occur in no span with another `start`."""
    return list(range(start * 10_000, start * 10_000 + blocks * BLOCK + extra))


def layout_of(tokens, media=(), **fields):
    return Layout(pack_tokens(tokens), tuple(MediaItem(*item) for item in media), **fields)


def tokens_of(layout):
    return memoryview(layout.tokens).cast("I").tolist()


def frame(*events):
    return msgpack.packb([0.0, events, 0])


def removed(hashes, medium="GPU", **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium, **fields}


def hashes_only(hashes, medium="CPU", **fields):
    empty = {"parent_block_hash": None, "token_ids": [], "block_size": 0}
    return {"type": "BlockStored", "block_hashes": hashes, "medium": medium, **empty, **fields}


def side_stored(hashes, kind="mamba", window=None, block_size=BLOCK, group=1):
    described = {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window}
    return hashes_only(hashes, "GPU", block_size=block_size, group_idx=group, **described)


class Engine:
    """Hashes every block in full, as vLLM does, and counts the copies of each hash."""

    def __init__(self, block=BLOCK, lookahead=0, byte_hashes=False):
        self.block, self.lookahead, self.byte_hashes = block, lookahead, byte_hashes
        self.copies = Counter()

    def extra_keys(self, layout, position):
        start = position * self.block
        stop = start + self.block + self.lookahead
        keys = [layout.adapter] if layout.adapter else []
        for item in layout.media:
            if item.offset < stop and item.offset + item.length > start:
                keys.append([item.identifier, item.offset - start])
        return [*keys, layout.salt] if layout.salt and not position else keys

    def hashes(self, layout):
        tokens, digest, hashes = tokens_of(layout), b"", []
        for position in range(max(0, len(tokens) - self.lookahead) // self.block):
            start = position * self.block
            own = tokens[start : start + self.block + self.lookahead]
            identity = digest, own, layout.adapter, self.extra_keys(layout, position)
            digest = hashlib.sha256(repr(identity).encode()).digest()
            hashes.append(digest if self.byte_hashes else int.from_bytes(digest[:8]))
        return hashes

    def held(self, layout):
        hashes = self.hashes(layout)
        return next((n for n, one in enumerate(hashes) if self.copies[one] < 1), len(hashes))

    def hit(self, layout):
        return self.block * min(self.held(layout), (len(layout) - 1) // self.block)

    def store(self, layout, first=0, stop=None):
        tokens, hashes, size = tokens_of(layout), self.hashes(layout), self.block
        positions = range(first, len(hashes) if stop is None else stop)
        self.copies.update(hashes[first:stop])
        event = {
            "type": "BlockStored",
            "block_hashes": hashes[first:stop],
            "parent_block_hash": hashes[first - 1] if first else None,
            "token_ids": tokens[first * size : positions.stop * size],
            "block_size": size,
            "lora_id": 1 if layout.adapter else None,
            "medium": "GPU",
            "lora_name": layout.adapter,
            "extra_keys": [self.extra_keys(layout, position) or None for position in positions],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }
        if self.lookahead:
            ends = [(position + 1) * size for position in positions]
            event["lookahead_token_ids"] = [tokens[end : end + self.lookahead] for end in ends]
        return event

    def compute(self, layout):
        """Stores what lies beyond the hit."""
        return self.store(layout, self.hit(layout) // self.block)

    def remove(self, hashes):
        self.copies -= Counter(hashes)
        return removed(hashes, group_idx=0)

    def clear(self):
        self.copies.clear()
        return CLEARED


class Rig:
    def __init__(self, index=None, events=True, **engine):
        self.index = index or CacheIndex()
        self.engine = Engine(**engine)
        self.cache = self.index.add_backend()
        self.cache.has_events = events
        self.cache.suggest_block_size(self.engine.block)
        self.now = 0.0

    def publish(self, *events):
        self.on_batch(frame(*events))

    def on_batch(self, payload):
        self.now += 0.001
        self.cache.apply(decode_batch(payload), self.now)

    def on_gap(self):
        pass

    def on_loss(self, batches):
        self.cache.note_missed_events()

    def on_restart(self):
        self.cache.reset()

    def store(self, layout, first=0, stop=None):
        self.publish(self.engine.store(layout, first, stop))
        return self.engine.hashes(layout)

    def hit(self, layout):
        return self.index.match(Prompt.whole(layout), [self.cache], self.now)[0]

    def blocks(self, layout):
        return self.hit(layout).tokens // self.engine.block

    def send(self, prompt):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt.whole(prompt)
        self.now += 0.001
        hit = self.index.match(prompt, [self.cache], self.now)[0]
        return Forecast(self.index, self.cache, prompt, hit, self.now)

    def reply(self, forecast, cached_tokens, prompt_tokens=None, parallel=False):
        usage = Usage(prompt_tokens or forecast.prompt.total_tokens, cached_tokens, 1)
        cause = forecast.check(usage, parallel)
        forecast.close(True, self.now)
        return cause

    def serve(self, layout, events_trail=False):
        """One whole request. Returns the cause of its mismatch, if any."""
        forecast, actual = self.send(layout), self.engine.hit(layout)
        event = self.engine.compute(layout)
        if not events_trail:
            self.publish(event)
        cause = self.reply(forecast, actual)
        if events_trail:
            self.publish(event)
        self.wait(2)
        return cause

    def wait(self, seconds):
        self.now += seconds
        self.index.expire(self.now)
        self.cache.expire(self.now)
        while self.index.tidy():
            pass


def assert_drained(*rigs):
    for rig in rigs:
        rig.wait(1000)
    for rig in rigs:
        cache, table = rig.cache, rig.cache.table
        assert (table.blocks, table.places) == (0, 0)
        assert not table.tree.root.branches
        assert not any(group.on_gpu for group in cache.side_groups.values())
        assert not any(tier.entries for tier in cache.tiers)
        assert not any(table._directory.shards)
        for part in (rig.index, cache, table, cache.orphans):
            left = {
                name
                for name, value in vars(part).items()
                if name not in ("tiers", "skipped", "side_groups", "geometry", "_geometry")
                and hasattr(value, "__len__")
                and len(value)
            }
            assert not left, left
