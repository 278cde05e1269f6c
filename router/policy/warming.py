"""Plans the one-token requests that keep the fleet's cache when its engines change.

A new target gets the hottest prefixes before it takes its share. A draining target's live
conversations go to the targets that have the fewest. Both go by pull where a pair is proven, and
else by prefill, while the receiver has no other prefill to do. Long prompts go in pieces.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from router.cache.index import CacheIndex
from router.policy.booking import Booking
from router.policy.costs import Cost
from router.policy.demand import Demand
from router.policy.prefixes import MIN_TOKENS, Prefix, Prefixes
from router.policy.target import Target

WARM_S = 20.0  # the longest that a new target is spared
SOURCE_WAIT_S = 8.0  # for probes, since the first pull of a pair can take 5 s
WARM_SHARE = 0.25  # of a new target's GPU cache, so that the rest is free for what it is sent
# Of prefill, and of a pull: about 0.1 s of an H100 or its link, for which a user may have to wait.
PIECE_TOKENS, PULL_PIECE_TOKENS = 4096, 8192
PULL_BACKLOG_S = 0.1  # a source gets more to send once it has less left than this
MAX_SENT = 4  # requests in flight for one new or draining target
MAX_LOOKS = 6  # prompts priced in one step, which bounds its time
# A layout that is rendered after the dispatch is awaited for this long, for this many requests.
LATE_S, MAX_LATE = 5.0, 1024


@dataclass(slots=True)
class _Task:
    started_at: float
    budget_tokens: float  # of prefill for a draining target, and of everything for a new one
    hot: list[Prefix] | None = None  # what a new target has yet to get
    sent: dict[Prefix, Booking] = field(default_factory=dict)  # the latest piece of each
    looked_at: float = -math.inf


class Warmer:
    def __init__(
        self,
        index: CacheIndex,
        price: Callable[[Demand, Sequence[Target], float], list[Cost]],
        book: Callable[[Demand, Cost, int, float], Booking],
    ) -> None:
        self.prefixes = Prefixes()
        self._index, self._price, self._book = index, price, book
        self._targets: Sequence[Target] | None = None  # of the last step
        self._tasks: dict[Target, _Task] = {}
        self._late: deque[tuple[Booking, int, float]] = deque()
        self._looks = 0

    def note(self, booking: Booking, shared_tokens: int, now: float) -> None:
        """With each user's request, and the longest hit that another target had for it."""
        prompt = booking.forecast.prompt
        if prompt.exact or prompt.layout.is_content:
            self._remember(booking, shared_tokens, now)
            return
        self._late.append((booking, shared_tokens, now))
        if len(self._late) > MAX_LATE:
            self._remember(*self._late.popleft())

    def step(self, targets: Sequence[Target], now: float) -> list[Booking]:
        self._targets, self._looks = targets, MAX_LOOKS
        self._take_late(now)
        self.prefixes.trim(now)
        for target in targets:
            if target.is_new or target.is_draining:
                self._begin(target, now)
        bookings: list[Booking] = []
        for target, task in sorted(self._tasks.items(), key=lambda item: item[1].looked_at):
            self._collect(task)
            if target not in targets or (task.hot is None and not target.is_draining):
                self._end(target)
            elif task.hot is not None:
                bookings += self._fill(target, task, task.hot, now)
            else:
                bookings += self._empty(target, task, now)
        return bookings

    def unmoved_tokens(self, target: Target, now: float) -> int:
        if self._targets is not None and not (target in self._targets and self._heirs(target)):
            return 0
        live = self.prefixes.live(target.conversations, target.cache_tokens, now)
        late = [one.forecast.prompt.total_tokens for one, *_ in self._late if one.target is target]
        return sum(max(1, len(one) - one.shared_tokens) for one in live) + sum(late)

    def _remember(self, booking: Booking, shared_tokens: int, now: float) -> None:
        prompt, target = booking.forecast.prediction.prompt, booking.target
        latest = self.prefixes.note(prompt, target.group, booking.best_tokens, now)
        if latest is not None:
            latest.shared_tokens = min(shared_tokens, len(latest))
            latest.move(target.conversations)

    def _take_late(self, now: float) -> None:
        late, self._late = self._late, deque()
        for entry in late:
            booking, _, sent_at = entry
            is_final = booking.forecast.prediction.prompt.exact or not booking.awaits_layout
            if is_final or now >= sent_at + LATE_S:
                self._remember(*entry)
            else:
                self._late.append(entry)

    def _begin(self, target: Target, now: float) -> None:
        gpu_tokens = target.cache.capacity_blocks * target.cache.geometry.block_tokens
        task = self._tasks.get(target)
        if target.is_draining:
            if not task or task.hot is not None:
                self._tasks[target] = _Task(now, target.cache_tokens)
                target.warming_until = -math.inf
        elif hot := [x for x in self.prefixes.hottest(target.group, now) if _can_take(target, x)]:
            self._tasks[target] = _Task(now, WARM_SHARE * gpu_tokens, hot)
            target.warming_until = now + WARM_S
        target.is_new = False

    def _end(self, target: Target) -> None:
        del self._tasks[target]
        target.warming_until = -math.inf

    def _collect(self, task: _Task) -> None:
        """A prefix is done with after its last piece, and after one that failed."""
        for prefix, booking in list(task.sent.items()):
            is_whole = booking.forecast.prompt.total_tokens == len(prefix)
            if booking.is_open or (booking.is_served and not is_whole):
                continue
            del task.sent[prefix]
            if task.hot is not None:
                task.hot.remove(prefix)
            elif prefix.home is not None:  # else a later turn has taken its place
                prefix.move(booking.target.conversations if booking.is_served else None)

    def _fill(self, target: Target, task: _Task, hot: list[Prefix], now: float) -> list[Booking]:
        bookings = []
        has_time = now < task.started_at + WARM_S
        for prefix in hot[:MAX_LOOKS] if has_time and target.available else ():
            if not self._may_look(task, prefix, now):
                continue
            (cost,) = self._costs(prefix, [target], now)
            lacking = len(prefix) - cost.held_tokens
            if lacking <= target.cache.geometry.block_tokens or lacking > task.budget_tokens:
                hot.remove(prefix)
                task.sent.pop(prefix, None)
            elif _is_ready(cost, now, _awaits(task, [target], now)):
                bookings.append(piece := self._send(task, prefix, cost, now))
                task.budget_tokens -= piece.forecast.prompt.total_tokens - cost.held_tokens
            else:
                break
        if not (hot and has_time):
            self._end(target)
        return bookings

    def _empty(self, target: Target, task: _Task, now: float) -> list[Booking]:
        heirs, bookings = self._heirs(target), []
        live = self.prefixes.live(target.conversations, target.cache_tokens, now)
        for prefix in list(itertools.islice(live, MAX_LOOKS + MAX_SENT)) if heirs else ():
            if target.sent_at > now + PULL_BACKLOG_S or not self._may_look(task, prefix, now):
                continue
            costs = self._costs(prefix, [one for one in heirs if _can_take(one, prefix)], now)
            (own,) = self._index.match(prefix.prompt(len(prefix)), [target.cache], now)
            best = max(costs, key=lambda cost: cost.held_tokens, default=None)
            if best is None or own.tokens < best.held_tokens + MIN_TOKENS:
                task.sent.pop(prefix, None)
                prefix.move(best.target.conversations if best and own.tokens else None)
                continue
            if own.pending_tokens and target.prefills:
                continue  # its tier has yet to get them
            if begun := task.sent.get(prefix):
                costs = [cost for cost in costs if cost.target is begun.target] or costs
            costs = _least_used([cost for cost in costs if cost.pull.source is target] or costs)
            if not costs[0].pull.source and task.budget_tokens <= 0:
                prefix.move(None)
                continue
            awaits = _awaits(task, [target, *heirs], now)
            if not (cost := next((one for one in costs if _is_ready(one, now, awaits)), None)):
                break
            bookings.append(piece := self._send(task, prefix, cost, now))
            task.budget_tokens -= piece.forecast.prompt.total_tokens - cost.hit.tokens
        return bookings

    def _heirs(self, target: Target) -> list[Target]:
        same = [one for one in self._targets or () if one.group == target.group]
        return [one for one in same if one.available and one is not target and one.cache.enabled]

    def _may_look(self, task: _Task, prefix: Prefix, now: float) -> bool:
        in_flight = [one for one, booking in task.sent.items() if booking.is_open]
        if not self._looks or prefix in in_flight or len(in_flight) >= MAX_SENT:
            return False
        self._looks, task.looked_at = self._looks - 1, now
        return True

    def _costs(self, prefix: Prefix, targets: list[Target], now: float) -> list[Cost]:
        return self._price(_demand(prefix, len(prefix), targets), targets, now)

    def _send(self, task: _Task, prefix: Prefix, cost: Cost, now: float) -> Booking:
        """Each piece ends after the last, even if the engine has not kept that."""
        last = task.sent.get(prefix)
        done = last.forecast.prompt.total_tokens if last else 0
        stop = max(cost.hit.tokens, done) + PIECE_TOKENS
        if cost.hit.pulled_tokens > PULL_PIECE_TOKENS:
            stop = max(cost.held_tokens, done) + PULL_PIECE_TOKENS
        demand = _demand(prefix, stop, [cost.target])
        (piece,) = self._price(demand, [cost.target], now)
        task.sent[prefix] = booking = self._book(demand, piece, piece.hit.tokens, now)
        return booking


def _demand(prefix: Prefix, tokens: int, targets: list[Target]) -> Demand:
    prompts = {prefix.group: prefix.prompt(tokens)}
    return Demand(targets, prompts, max_output_tokens=1, may_pull=True, is_warming=True)


def _can_take(target: Target, prefix: Prefix) -> bool:
    has_adapter = prefix.adapter is None or prefix.adapter in target.adapters
    return has_adapter and target.group == prefix.group and target.cache.enabled


def _awaits(task: _Task, targets: list[Target], now: float) -> bool:
    return now < task.started_at + SOURCE_WAIT_S and any(one.awaits_sources for one in targets)


def _least_used(costs: list[Cost]) -> list[Cost]:
    """Those with about the fewest conversations: a successor, if there is one, and else all."""
    costs = sorted(costs, key=lambda cost: len(cost.target.conversations))
    most = 1.5 * len(costs[0].target.conversations) + MAX_SENT
    return [cost for cost in costs if len(cost.target.conversations) <= most]


def _is_ready(cost: Cost, now: float, awaits_sources: bool) -> bool:
    target, source = cost.target, cost.pull.source
    taken = target.context_tokens + target.kv_correction + cost.prompt.total_tokens
    if target.in_flight and (
        taken > target.kv_capacity or now < target.blocked_at + PULL_BACKLOG_S
    ):
        return False
    if source:
        return source.sent_at <= now + PULL_BACKLOG_S
    is_prefilling = target.starting or now < target.prefilled_at or target.foreign_waiting
    return not (awaits_sources or is_prefilling)
