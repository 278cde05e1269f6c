"""Follows what an engine's encoder cache holds, where it publishes that.

These events are a set, not a count, and a lost one costs at most one needless encoding. So there is
no replay: routing history, which is kept in any case, covers what is missed.
"""

import zmq.asyncio

from router.fleet.backend import Backend
from router.fleet.inbox import messages, open_socket

# Events say what leaves the cache, so the size that history assumes only has to bound memory.
CAPACITY_TOKENS = 4_000_000
_UNKNOWN_ITEM_TOKENS = 256


async def follow_encoder_events(
    context: zmq.asyncio.Context, endpoint: str, backend: Backend
) -> None:
    """Each rank adds its place among this server's ranks to the endpoint's port."""
    host, _, port = endpoint.rpartition(":")
    ranks, last_sequence = backend.ranks.copy(), dict[int, int]()
    with open_socket(context, zmq.SUB, endpoint) as socket:
        socket.subscribe(b"")
        for offset in range(len(ranks)):
            socket.connect(f"{host}:{int(port) + offset}")
        async for frames in messages(socket, None):
            if len(frames) != 3 or not (batch := backend.engine.decode_encoder_batch(frames[2])):
                continue
            rank = ranks.get(batch.rank) or next(iter(ranks.values()))
            cache, sequence = rank.encoder, int.from_bytes(frames[1])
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
