"""Listens to one rank's KV events for a few seconds, with the router's own subscriber and index."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import zmq
import zmq.asyncio

from router.cache.backend import BackendCache
from router.cache.events import BlockStored, EngineHash
from router.engines.base import Engine, EventSource
from router.fleet.inbox import open_socket
from router.fleet.subscriber import END_OF_REPLAY, StreamStatus, Subscriber
from router.protocol.prompt import Layout
from router.tasks import cancel_all

# A publisher drops what it sends before our subscription has reached it, and does not say when.
SUBSCRIPTION_S = 0.1
_BEYOND_ALL = 2**62


@dataclass(frozen=True, slots=True)
class Stored:
    """The start of a prompt, as an engine announced it."""

    tokens: tuple[int, ...] = ()
    identifiers: frozenset[str] = frozenset()
    salt: str = ""
    slack_tokens: int = 0  # what a prompt may have beyond its last block is less than this


class Tap(Subscriber):
    """Asks for no history, since a long replay holds up an engine's live events."""

    def __init__(
        self, context: zmq.asyncio.Context, engine: Engine, source: EventSource, cache: BackendCache
    ) -> None:
        self.cache = cache
        self.counts = StreamStatus()
        self.stored: dict[str, Stored] = {}  # the longest so far, for each salt that is watched
        self.replay_endpoint = source.replay_endpoint
        self._ends: dict[EngineHash, Stored] = {}
        self._news = asyncio.Event()
        live_only = msgspec.structs.replace(source, replay_endpoint=None)
        super().__init__(context, engine, live_only, cache, self.counts)
        self._task = asyncio.create_task(self.run(lambda: None))

    async def close(self) -> None:
        await cancel_all([self._task])

    async def connects(self, timeout_s: float) -> bool:
        try:
            await asyncio.wait_for(self.counts.is_live.wait(), timeout_s)
        except TimeoutError:
            return False
        await asyncio.sleep(SUBSCRIPTION_S)
        return True

    def watch(self, salt: str) -> None:
        self.stored[salt] = Stored(salt=salt)

    async def wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not is_done():
                    self._news.clear()
                    await self._news.wait()

    async def first_hash(self, layout: Layout, timeout_s: float) -> int | None:
        """The engine's name for the prompt's first block, once it has announced that."""
        cache = self.cache
        await self.wait_until(lambda: cache.is_announced(layout, 1), timeout_s)
        return next(iter(cache.table.hashes_along(cache.path_of(layout, 1), 1)), None)

    def on_batch(self, payload: bytes) -> None:
        super().on_batch(payload)
        for event in self._engine.decode_batch(payload):
            if isinstance(event, BlockStored):
                self._note(event)
        self._news.set()

    def _note(self, event: BlockStored) -> None:
        hashes, parent = event.block_hashes, event.parent_block_hash
        # Window and Mamba groups leave blocks out.
        if not hashes or len(event.token_ids) != len(hashes) * event.block_size:
            return
        keys = [key for block in event.extra_keys or () for key in block or ()]
        if parent is None:
            before = next((Stored(salt=salt) for salt in self.stored if salt in keys), None)
        else:
            before = self._ends.get(parent)
        if before is None:
            return
        lookahead = len(event.lookahead_token_ids[-1]) if event.lookahead_token_ids else 0
        after = self._ends[hashes[-1]] = Stored(
            (*before.tokens, *event.token_ids),
            before.identifiers | {str(key[0]) for key in keys if isinstance(key, list) and key},
            before.salt,
            event.block_size + lookahead,
        )
        if len(after.tokens) > len(self.stored[after.salt].tokens):
            self.stored[after.salt] = after

    async def replays(self, timeout_s: float) -> bool:
        """Asks for the last batch again. If none was seen, the end marker has to do."""
        endpoint, counts = self.replay_endpoint or "", self.counts
        start = counts.lost_batches + counts.batches - 1 if counts.batches else _BEYOND_ALL
        replayed = 0
        with contextlib.suppress(zmq.ZMQError, TimeoutError):
            with open_socket(self._context, zmq.DEALER, endpoint) as dealer:
                dealer.connect(endpoint)
                async with asyncio.timeout(timeout_s):
                    await dealer.send_multipart([b"", start.to_bytes(8)])
                    while END_OF_REPLAY not in (await dealer.recv_multipart())[-2:-1]:
                        replayed += 1
            return bool(replayed) or start == _BEYOND_ALL
        return False
