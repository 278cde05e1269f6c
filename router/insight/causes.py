"""Gives each token that an engine computed one cause.

From the end of the hit onward, a stretch of the prompt goes to the first of these that covers it:

    elsewhere        the index knew of it on another engine
    restart          it was last sent to an engine that has since lost its cache
    evicted          ... that has since turned over enough of its cache, or announced removals
    elsewhere        ... that is another, and should still hold it
    unknown          ... that is this one, and should still hold it
    isolated         it was sent before under another salt or adapter
    prompt_changed   it was sent before, but behind something slightly different
    new              all else, with the last, partial block, which no cache holds
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass, field

import msgspec

from router.insight.curve import Curve
from router.insight.history import MAX_MARKS, History, Visit
from router.insight.ledger import Ledger
from router.insight.misses import Changes, Isolation, Scope
from router.insight.tally import AGES_S, UNCACHED, UNKNOWN, Account, Reason, Tally
from router.policy.target import prefill_work
from router.protocol.sketch import Sketch

NEW, ELSEWHERE, RESTART = ("new", ""), ("elsewhere", ""), ("restart", "")
CACHED: Reason = ("", "")
# Running requests take room too, so an engine may evict well before it has written its capacity.
EARLY_EVICTION = 0.5
PLACE_ERROR = 0.25  # of a number of tokens that was interpolated from bytes
_TIMES_PER_TURNOVER, _TIMES = 64, 1024


class Cache:
    """One engine's."""

    def __init__(self, pool: str) -> None:
        self.pool = pool  # the caches that could serve each other's requests
        self.block_tokens = 16
        self.capacity_tokens: float = math.inf
        self.is_enabled = True
        self.is_imagined = False  # it is the whole pool, and hits as an LRU cache would
        self.pace = 1.0  # seconds for each second of an H100 with an 8B model
        self.epoch = 0  # changes when it loses all
        self.removed_tokens: int | None = None  # ever, if it announces them
        self.written_tokens = 0
        self.ledger: Ledger | None = None  # if it has counters
        self._times: deque[tuple[int, float]] = deque(maxlen=_TIMES)  # by the tokens written

    def refresh(self) -> None:
        """Brings `epoch` and `removed_tokens` up to date."""

    def note_written(self, tokens: int, now: float) -> None:
        self.written_tokens += tokens
        times, step = self._times, min(self.capacity_tokens, 1 << 22) / _TIMES_PER_TURNOVER
        if len(times) > 1 and times[-1][0] - times[-2][0] < step:
            times.pop()
        times.append((self.written_tokens, now))

    def time_of(self, written_tokens: float) -> float:
        """When it had written so much, or else when it last wrote."""
        times = self._times
        return times[min(bisect_left(times, (written_tokens,)), len(times) - 1)][1]


class Served(msgspec.Struct, gc=False):
    """A request that an engine has computed. Times are NaN where they are unknown."""

    cache: Cache
    epoch: int
    account: Account
    sent_at: float
    ended_at: float
    prompt_tokens: int
    is_counted: bool = True  # else that is an estimate
    output_tokens: int = 0
    cached_tokens: int | None = None  # as reported
    predicted_tokens: int = 0
    best_tokens: int = 0  # on any engine
    is_exact: bool = False  # those two


class Stamp(msgspec.Struct, gc=False):
    """What is kept of a request: where it went, and how things stood there after it."""

    cache: Cache
    epoch: int
    sent_at: float
    ended_at: float
    written_tokens: int
    removed_tokens: int | None
    prompt_tokens: int
    output_tokens: int
    chain: int  # of its last part
    # The last use before it was sent, and how far that went.
    earlier: "tuple[Stamp, int] | None" = None


class Reuse(msgspec.Struct, gc=False):
    """A stretch of a prompt, in tokens, and the last visit to it."""

    visit: Visit[Stamp]
    marks: int
    start: int
    stop: int
    distance: int
    is_whole: bool  # the visit's whole prompt ends here, so the place is exact
    reason: Reason = UNKNOWN
    presumed: int = 0  # as far as this it is taken to have hit, for want of a report


@dataclass(slots=True)
class Pool:
    history: History[Stamp] = field(default_factory=History)
    curve: Curve = field(default_factory=Curve)
    capacity_tokens: float = math.inf
    # What sampled visits stand for. It was taken for new, so later new tokens make up for that.
    owed: defaultdict[Account, dict[Reason, int]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(slots=True)
class Example:
    """The field that costs the most of a kind of change, by majority vote."""

    field: str = ""
    token: int = 0
    lead: int = 0

    def vote(self, field: str, token: int, tokens: int) -> None:
        self.lead += tokens if field == self.field else -tokens
        if self.lead <= 0 or field == self.field:
            self.field, self.token, self.lead = field, token, min(abs(self.lead), 64 * tokens)


class _Split:
    """A prompt's misses, handed out from the end of its hit in whole blocks."""

    def __init__(self, served: Served, hit: int) -> None:
        self.tokens: defaultdict[Reason, int] = defaultdict(int)
        self.at = hit
        self._block = served.cache.block_tokens
        self._last = served.prompt_tokens - 1

    def take(self, stop: int, reason: Reason) -> int:
        stop = min(stop, self._last) // self._block * self._block
        if (tokens := stop - self.at) <= 0:
            return 0
        self.tokens[reason] += tokens
        self.at = stop
        return tokens


class Analyst:
    def __init__(self, max_marks: int = MAX_MARKS) -> None:
        self.tally = Tally()
        self.pools: dict[str, Pool] = {}
        self.examples: defaultdict[tuple[Account, str], Example] = defaultdict(Example)
        self.has_gaps = False  # so many requests were skipped that a prompt may only look new
        self._max_marks = max_marks
        self._isolation, self._changes = Isolation(), Changes()

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            self.pools[name] = Pool()
            for pool in self.pools.values():
                pool.history.max_marks = self._max_marks // len(self.pools)
        return self.pools[name]

    def count(self, served: Served, is_skipped: bool = False) -> None:
        """For a request that has no sketch."""
        hit, total = served.cached_tokens, served.prompt_tokens
        hit = min(served.predicted_tokens if hit is None else hit, total)
        if served.predicted_tokens < served.best_tokens > hit:
            best = min(served.best_tokens, total)
            self._book(served, {ELSEWHERE: best - hit, UNKNOWN: total - best}, is_skipped)
        else:
            self._book(served, {UNKNOWN: total - hit}, is_skipped)

    def explain(self, served: Served, sketch: Sketch, scope: Scope) -> None:
        pool, total, key = self.pool(served.cache.pool), served.prompt_tokens, scope.key
        marks = [mark ^ key for mark in sketch.marks]
        found = pool.history.find(marks)
        reuses = _reuses(pool, served, sketch, found)
        hit = served.predicted_tokens if served.cached_tokens is None else served.cached_tokens
        split = _Split(served, min(hit, total))
        if served.best_tokens > served.predicted_tokens:
            split.take(served.best_tokens, ELSEWHERE)

        own, shared, isolation = self._isolation.note(
            sketch.marks, found[-1][2] if found else 0, scope
        )
        # What is added to the last prompt here changes nothing, even if it was seen before.
        is_fork = not (reuses and reuses[-1].is_whole)
        fork = sketch.mark_place(own)
        change = self._changes.find(sketch, fork, scope) if is_fork else None
        self._changes.note(sketch, scope)

        # Templates differ in whether tools come before the system prompt.
        is_leading = change and change[0].kind in ("options", "system", "tools")
        for reuse in reuses:
            if is_leading and not served.cache.is_imagined:
                split.take(min(reuse.stop, reuse.presumed), CACHED)
            else:
                _take_reuse(pool, served, split, reuse)
        if shared:
            split.take(
                sketch.tokens_before(sketch.mark_place(shared), total), ("isolated", isolation)
            )
        if change:
            (part, stop), token = change, split.at
            if lost := split.take(sketch.tokens_before(stop, total), ("prompt_changed", part.kind)):
                self.examples[served.account, part.kind].vote(part.field, token, lost)
        tokens = split.tokens
        tokens[NEW] += total - split.at
        if pool.owed:
            _repay(pool, served.account, tokens)
        if self.has_gaps:
            tokens[UNKNOWN] += tokens.pop(NEW)
        tokens.pop(CACHED, None)
        self._book(served, tokens, False)
        _remember(pool, served, sketch, marks, reuses)

    def _book(self, served: Served, tokens: dict[Reason, int], is_skipped: bool) -> None:
        cache, total, computed = served.cache, served.prompt_tokens, sum(tokens.values())
        tally = self.tally
        if cache.ledger and served.cached_tokens is None:
            tally = cache.ledger.expect(total, served.is_counted)
        elif cache.ledger:
            cache.ledger.note_reported(total, computed)
        sums = tally[served.account]
        sums.prompt_tokens += total
        if is_skipped:
            sums.skipped_tokens += total
            cache.written_tokens += computed + served.output_tokens
        else:
            cache.note_written(computed + served.output_tokens, served.ended_at)
        token_s = cache.pace * prefill_work(total - computed, total) / (computed or 1)
        for reason, count in tokens.items():
            sums.tokens[reason] += count
            sums.seconds[reason] += count * token_s


def _reuses(
    pool: Pool, served: Served, sketch: Sketch, found: list[tuple[Visit[Stamp], int, int]]
) -> list[Reuse]:
    total, reuses = served.prompt_tokens, list[Reuse]()
    chains = {part.chain for part in sketch.parts} if found else ()
    start = end = 0
    for visit, first, last in found:
        if first > end:  # a visit that is no longer kept lay between
            start = max(start, sketch.tokens_before(sketch.mark_place(first), total))
        stamp, end = visit.note, last
        stop = sketch.tokens_before(sketch.mark_place(last), total)
        if is_whole := stamp.chain in chains and len(visit.marks) - (last - first) <= 1:
            stop = stamp.prompt_tokens
        stop = max(start, min(stop, total))
        distance = pool.history.distance(visit)
        reuses.append(
            reuse := Reuse(visit, last - first + is_whole, start, stop, distance, is_whole)
        )
        _judge(pool, served, sketch, reuse, is_last=visit is found[-1][0])
        start = reuse.stop
    return reuses


def _judge(pool: Pool, served: Served, sketch: Sketch, reuse: Reuse, is_last: bool) -> None:
    """Sets the reason for which it may have missed, and corrects its end by the hit."""
    cache, stamp = served.cache, reuse.visit.note
    if is_blind := served.cached_tokens is None and not served.is_exact:
        reuse.presumed = _presumed(pool, served, reuse)
    if cache.is_imagined:
        reuse.reason = _evicted(stamp, served.sent_at)
        return
    held = max(served.best_tokens, served.cached_tokens or 0)
    if is_last and held > reuse.stop:  # as far as the next mark, or into the reply
        most = (1 + PLACE_ERROR) * reuse.stop + cache.block_tokens + stamp.output_tokens
        reuse.stop = min(held, int(most), served.prompt_tokens)
    loss, missed = _loss(pool, served, stamp, reuse), reuse.stop - held
    error = float(cache.block_tokens)
    if not (reuse.is_whole or sketch.is_tokens):
        error = max(2 * error, PLACE_ERROR * reuse.stop, (reuse.stop - reuse.start) / 2)
    if loss or missed <= 0:
        reuse.reason = loss or UNKNOWN
    elif missed <= error and held and not is_blind:
        reuse.stop = max(reuse.start, held)
    elif stamp.cache is not cache and not served.is_exact:
        reuse.reason = ELSEWHERE
    elif _may_have_removed(stamp, missed):
        reuse.reason = _evicted(stamp, served.sent_at)


def _presumed(pool: Pool, served: Served, reuse: Reuse) -> int:
    """How far an LRU cache would have hit."""
    cache, stamp = served.cache, reuse.visit.note
    written = 0 if cache.is_imagined else cache.written_tokens - stamp.written_tokens
    removed = (cache.removed_tokens or 0) - (stamp.removed_tokens or 0)
    is_intact = stamp.cache is cache and stamp.epoch == served.epoch and removed <= written
    room = min(cache.capacity_tokens - written, pool.capacity_tokens - reuse.distance)
    return int(min(reuse.start + room, reuse.stop)) if is_intact and cache.is_enabled else 0


def _may_have_removed(stamp: Stamp, tokens: int) -> bool:
    cache = stamp.cache
    if cache.removed_tokens is None:
        return cache.capacity_tokens == math.inf  # so that nothing tells against it
    return cache.removed_tokens - (stamp.removed_tokens or 0) >= tokens / 2


def _loss(pool: Pool, served: Served, stamp: Stamp, reuse: Reuse) -> Reason | None:
    """Why an engine that was sent a prompt may well not hold it."""
    cache = stamp.cache
    if not served.cache.is_enabled:
        return "unknown", UNCACHED
    cache.refresh()
    if cache.epoch != stamp.epoch:
        return RESTART
    written = cache.written_tokens - stamp.written_tokens
    if (
        max(written / cache.capacity_tokens, reuse.distance / pool.capacity_tokens)
        >= EARLY_EVICTION
    ):
        return _evicted(stamp, served.sent_at)
    return None


def _evicted(stamp: Stamp, now: float) -> Reason:
    cache = stamp.cache
    age_s = now - cache.time_of(stamp.written_tokens + cache.capacity_tokens)
    return "evicted", next((name for name, most_s in AGES_S.items() if age_s < most_s), "")


def _take_reuse(pool: Pool, served: Served, split: _Split, reuse: Reuse) -> None:
    stamp, weight, taken = reuse.visit.note, reuse.visit.weight, {}
    split.take(reuse.start, NEW)
    taken[CACHED] = split.take(min(reuse.stop, reuse.presumed), CACHED)
    if stamp.sent_at > served.sent_at and not served.cache.is_imagined:
        # That one came later and ended sooner, so what counts is what it found.
        if stamp.earlier:
            before, stop = stamp.earlier
            split.take(min(stop, reuse.stop), _loss(pool, served, before, reuse) or UNKNOWN)
        split.take(reuse.stop, NEW)
    else:
        taken[reuse.reason] = split.take(reuse.stop, reuse.reason)
    for reason, tokens in taken.items() if weight > 1 else ():
        owed = pool.owed[served.account]
        owed[reason] = owed.get(reason, 0) + (weight - 1) * tokens


def _repay(pool: Pool, account: Account, tokens: defaultdict[Reason, int]) -> None:
    owed = pool.owed.pop(account, {})
    for reason, amount in owed.items():
        paid = min(amount, tokens[NEW])
        tokens[NEW] -= paid
        tokens[reason] += paid
        if amount > paid:
            pool.owed[account][reason] = amount - paid


def _remember(
    pool: Pool, served: Served, sketch: Sketch, marks: list[int], reuses: list[Reuse]
) -> None:
    cache, total, earlier = served.cache, served.prompt_tokens, None
    block = cache.block_tokens
    pool.curve.prompt_tokens += total
    for reuse in reuses:
        start, stop = (min(at, total - 1) // block * block for at in (reuse.start, reuse.stop))
        pool.curve.add(reuse.distance, stop - start, reuse.visit.weight)
        pool.history.take_over(reuse.visit, reuse.marks, reuse.stop)
    if reuses and not cache.is_imagined:
        last = reuses[-1].visit.note
        if last.ended_at > served.sent_at:
            earlier = last.earlier
        else:
            earlier = msgspec.structs.replace(last, earlier=None), reuses[-1].stop
    stamp = Stamp(
        cache,
        served.epoch,
        served.sent_at,
        served.ended_at,
        cache.written_tokens,
        cache.removed_tokens,
        total,
        served.output_tokens,
        sketch.parts[-1].chain,
        earlier,
    )
    pool.history.add(marks, (total + served.output_tokens) // block * block, stamp)
