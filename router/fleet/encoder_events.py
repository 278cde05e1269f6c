"""Follows what engines' encoder caches hold, where they publish that.

These events are a set, not a count, and a lost one costs at most one needless encoding. So there is
no replay: routing history, which is kept in any case, covers what is missed.
"""

import asyncio
from collections.abc import Mapping

import zmq

from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.fleet.inbox import event_context, messages
from router.protocol.encoder_events import decode_encoder_batch
from router.tasks import cancel_all

# Events say what leaves the cache, so the size that history assumes only has to bound memory.
CAPACITY_TOKENS = 4_000_000
_UNKNOWN_ITEM_TOKENS = 256
_LOOK_FOR_RANKS_S = 1.0


class EncoderEvents:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._context = event_context()
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}

    async def follow(self, endpoints: Mapping[str, str]) -> None:
        """By backend URL, the address of its first rank."""
        before = self._tasks
        self._tasks = {
            pair: before.pop(pair) if pair in before else asyncio.create_task(self._read(*pair))
            for pair in endpoints.items()
        }
        await cancel_all(before.values())

    async def close(self) -> None:
        await self.follow({})
        self._context.destroy(linger=0)

    async def _read(self, url: str, endpoint: str) -> None:
        host, _, port = endpoint.rpartition(":")
        backend = self._fleet.backends[url]
        connected: set[int] = set()
        last_sequence: dict[int, int] = {}
        with self._context.socket(zmq.SUB) as socket:
            socket.linger, socket.ipv6 = 0, "[" in host
            socket.subscribe(b"")

            def connect_new_ranks() -> None:
                # Each rank adds its place among this server's ranks to the port.
                for offset in set(range(len(backend.ranks))) - connected:
                    socket.connect(f"{host}:{int(port) + offset}")
                    connected.add(offset)

            while True:
                connect_new_ranks()
                async for frames in messages(socket, _LOOK_FOR_RANKS_S):
                    connect_new_ranks()
                    _apply(frames, backend, last_sequence)


def _apply(frames: list[bytes], backend: Backend, last_sequence: dict[int, int]) -> None:
    batch = decode_encoder_batch(frames[-1]) if len(frames) == 3 else None
    if batch is None:
        return
    rank = backend.ranks.get(batch.rank) or next(iter(backend.ranks.values()))
    cache, sequence = rank.target.encoder, int.from_bytes(frames[1])
    cache.capacity_tokens = CAPACITY_TOKENS
    if sequence <= last_sequence.get(rank.number, -1):  # the engine has restarted
        cache.clear()
    last_sequence[rank.number] = sequence
    for identifier, is_held in batch.changes:
        if identifier is None:
            cache.clear()
        elif is_held:
            cache.store(identifier, _UNKNOWN_ITEM_TOKENS)
        else:
            cache.remove(identifier)
