"""Plays a history of tests/vllm/tier_history.py to the index, and judges its predictions."""

import base64
from typing import NamedTuple

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex, Hit
from router.engines.vllm.events import decode_batch
from router.protocol.prompt import Layout, Prompt, pack_tokens
from router.protocol.replies import Usage


class Outcome(NamedTuple):
    number: int
    hit: Hit
    actual: int
    is_exact: bool
    cause: str | None


def replay(records, first=0, renders_late=False):
    """A router that joins at record `first` gets none of the events before it."""
    index, outcomes = CacheIndex(), []
    caches = [index.add_backend() for _ in range(2)]
    for cache in caches:
        cache.has_events, cache.capacity_blocks = True, 40
        cache.suggest_block_size(32)
        cache.expect_tier(True)
        if first:
            cache.note_missed_events()
    for number, record in enumerate(records[first:], first):
        now, own = 10.0 * number, record["engine"]
        if is_request := record["kind"] == "request":
            layout = Layout(pack_tokens(record["prompt"].encode()), salt=record["salt"])
            prompt = Prompt.unknown(len(layout)) if renders_late else Prompt.whole(layout)
            [hit] = index.match(prompt, [caches[own]], now)
            source = caches[1 - own] if record["pulls"] else None
            hit = index.with_pull(prompt, hit, source) if source else hit
            forecast = Forecast(index, caches[own], prompt, hit, now, source)
            assert forecast.prediction.hit.tokens == hit.tokens
        for engine, batch in record.get("batches", ()):
            caches[engine].apply(decode_batch(base64.b64decode(batch)), now)
        if not is_request:
            continue
        if renders_late:
            forecast.settle(layout, caches)
            forecast.learn(layout, now)
        is_exact, actual = forecast.stayed_exact(), record["cached_tokens"]
        cause = forecast.check(Usage(len(layout), actual, 1), parallel=False)
        forecast.close(True, now)
        outcomes.append(Outcome(number, forecast.prediction.hit, actual, is_exact, cause))
    return outcomes


def assert_exact(records, renders_late=False):
    """A reset may silently take the tier too, and a pull may evict what its own request needs."""
    outcomes = replay(records, renders_late=renders_late)
    wrong = [one for one in outcomes if one.hit.tokens != one.actual]
    assert len(wrong) <= 3
    assert {one.cause for one in wrong} <= {"evicted"}
    assert not any(one.is_exact for one in wrong)
    exact = [one.hit for one in outcomes if one.is_exact]
    assert len(exact) > 0.7 * len(outcomes)
    assert sum(hit.cpu_tokens > 0 for hit in exact) >= 3
    assert sum(hit.pulled_tokens > 0 for hit in exact) >= 3


def assert_catches_up(records, first):
    outcomes = replay(records, first)
    assert not outcomes[0].is_exact
    assert not [one for one in outcomes if one.is_exact and one.hit.tokens != one.actual]
    assert "pull" not in [one.cause for one in outcomes]
    assert {one.cause for one in outcomes[-25:]} <= {None, "evicted"}
