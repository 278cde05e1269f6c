"""Recent prompts as token ids, in memory only: each conversation's latest, and shared prefixes.

A prefix is known by a hash of the tokens before its last *mark*. Marks are at fixed positions, so
a prompt finds the one that it continues by trying its own marks, back from where its hit ends.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator

import msgspec
from xxhash import xxh3_64_intdigest

from router.protocol.prompt import TOKEN_BYTES, Layout, Prompt

MIN_TOKENS = 64  # between marks; a shorter prefix is not worth a request
MARK_BITS = 5  # later marks are 3% to 6% apart
MAX_TRIES = 24  # marks, which span a reply of over half of a conversation
MAX_BLOCK_TOKENS = 512  # by which a hit usually falls short of the last turn
# Bounds on each of the two tables.
MAX_CONVERSATIONS, MAX_CONVERSATION_BYTES = 8192, 128 << 20
MAX_SHARED, MAX_SHARED_BYTES = 1024, 16 << 20
MAX_AGE_S = 600.0  # after which a prompt is forgotten
# A conversation is live for as long as the longest of this many pauses between turns,
PAUSES = 256
MIN_LIVE_S = 30.0  # and at least this long
USES_HALF_LIFE_S = 120.0
HOT_USES = 2.5  # so three recent hits


class Prefix(msgspec.Struct, eq=False):
    key: int
    group: Hashable
    tokens: bytes
    salt: str | None
    adapter: str | None
    used_at: float
    uses: float = 0.0  # of a shared prefix, at that time
    shared_tokens: int = 0  # of a conversation: what another target held of it
    home: dict[int, "Prefix"] | None = None  # its target's `conversations`

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def prompt(self, tokens: int) -> Prompt:
        return Prompt.whole(
            Layout(self.tokens[: tokens * TOKEN_BYTES], (), self.salt, self.adapter)
        )

    def uses_at(self, now: float) -> float:
        return float(self.uses * 0.5 ** ((now - self.used_at) / USES_HALF_LIFE_S))

    def move(self, home: dict[int, "Prefix"] | None) -> None:
        if self.home is not None:
            del self.home[self.key]
        self.home = home
        if home is not None:
            home[self.key] = self


class _Table(OrderedDict[int, Prefix]):
    """The least recently used first."""

    size = 0  # in bytes

    def take(self, key: int) -> Prefix | None:
        if (prefix := self.pop(key, None)) is not None:
            self.size -= len(prefix.tokens)
            prefix.move(None)
        return prefix

    def put(self, prefix: Prefix) -> None:
        self[prefix.key] = prefix
        self.size += len(prefix.tokens)

    def trim(self, count: int, size: int, now: float) -> None:
        while self:
            oldest = next(iter(self.values()))
            if len(self) <= count and self.size <= size and now < oldest.used_at + MAX_AGE_S:
                return
            self.take(oldest.key)


class Prefixes:
    def __init__(self) -> None:
        self._conversations, self._shared = _Table(), _Table()
        self._pauses_s: deque[float] = deque(maxlen=PAUSES)
        self._live_s: float | None = None  # by those, once it is asked for

    def note(self, prompt: Prompt, group: Hashable, best_tokens: int, now: float) -> Prefix | None:
        """Returns the prompt as a conversation, unless too little of it is plain token ids."""
        layout = prompt.layout
        length = min(prompt.known_tokens, layout.media[0].offset if layout.media else len(layout))
        if length < MIN_TOKENS or layout.is_content or layout.siblings or not layout.reads_cache:
            return None
        tokens, names = layout.tokens[: length * TOKEN_BYTES], (layout.salt, layout.adapter)
        seed = hash((group, names, tokens[: MIN_TOKENS * TOKEN_BYTES]))
        latest = Prefix(_key(tokens, _mark(length), seed), group, tokens, *names, now)
        earlier = self._conversations.take(latest.key)
        at = _mark(min(length, best_tokens + MAX_BLOCK_TOKENS))
        for _ in range(MAX_TRIES if best_tokens else 0):
            if earlier is not None or not at:
                break
            earlier, at = self._conversations.take(_key(tokens, at, seed)), _mark(at - 1)
        if earlier is not None and earlier.key != latest.key:
            self._pauses_s.append(now - earlier.used_at)
            self._live_s = None
        elif (hit := min(best_tokens, length)) >= MIN_TOKENS:
            key = _key(tokens, _mark(hit), seed)
            shared = self._shared.take(key)
            if shared is None:
                shared = Prefix(key, group, tokens[: hit * TOKEN_BYTES], *names, now)
            shared.uses, shared.used_at = shared.uses_at(now) + 1, now
            self._shared.put(shared)
            self._shared.trim(MAX_SHARED, MAX_SHARED_BYTES, now)
        self._conversations.put(latest)
        self._conversations.trim(MAX_CONVERSATIONS, MAX_CONVERSATION_BYTES, now)
        return latest if latest.key in self._conversations else None

    def trim(self, now: float) -> None:
        self._conversations.trim(MAX_CONVERSATIONS, MAX_CONVERSATION_BYTES, now)
        self._shared.trim(MAX_SHARED, MAX_SHARED_BYTES, now)

    def hottest(self, group: Hashable, now: float) -> list[Prefix]:
        hot = [x for x in self._shared.values() if x.group == group and x.uses_at(now) >= HOT_USES]
        return sorted(hot, key=lambda one: -one.uses_at(now))

    def live(self, conversations: dict[int, Prefix], tokens: int, now: float) -> Iterator[Prefix]:
        """Those of a target that may go on, the latest first, as far as `tokens` can hold them."""
        self._live_s = self._live_s or max([MIN_LIVE_S, *self._pauses_s])
        since = now - self._live_s
        for one in reversed(conversations.values()):
            if tokens <= 0:
                return
            if one.used_at >= since:
                tokens -= len(one.tokens) // TOKEN_BYTES - one.shared_tokens
                yield one


def _mark(tokens: int) -> int:
    """The last at or before this position."""
    gap = (1 << tokens.bit_length()) >> MARK_BITS
    return tokens - tokens % (gap if gap > MIN_TOKENS else MIN_TOKENS)


def _key(tokens: bytes, mark: int, seed: int) -> int:
    window = tokens[(mark - MIN_TOKENS) * TOKEN_BYTES : mark * TOKEN_BYTES]
    return xxh3_64_intdigest(window, (seed + mark) % (1 << 64))
