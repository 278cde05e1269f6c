"""KV events over ZeroMQ, framed as vLLM frames them, with replay."""

from collections import deque

import msgspec
import zmq
import zmq.asyncio

from router.tools.engine.blocks import EventBatch

# vLLM's defaults.
REPLAY_BATCHES = 10_000
HIGH_WATER_MARK = 100_000

END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class Publisher:
    """Binds loopback only: events carry prompts in the clear."""

    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
        self._live = self._context.socket(zmq.PUB)
        self._replay = self._context.socket(zmq.ROUTER)
        self._history: deque[tuple[bytes, bytes]] = deque(maxlen=REPLAY_BATCHES)
        self._sequence = 0
        self.source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": _bind(self._live),
            "replay_endpoint": _bind(self._replay),
            "buffer_steps": REPLAY_BATCHES,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": "",
        }

    async def publish(self, batch: EventBatch) -> None:
        frames = (self._sequence.to_bytes(8), msgspec.msgpack.encode(batch))
        self._sequence += 1
        self._history.append(frames)
        await self._live.send_multipart((b"", *frames))

    async def serve_replays(self) -> None:
        while True:
            match await self._replay.recv_multipart():
                case [client, _, start]:
                    for sequence, payload in [*self._history, (END_OF_REPLAY, b"")]:
                        if not payload or int.from_bytes(sequence) >= int.from_bytes(start):
                            await self._replay.send_multipart((client, b"", b"", sequence, payload))

    def close(self) -> None:
        self._context.destroy(linger=0)


def _bind(socket: zmq.asyncio.Socket) -> str:
    socket.bind("tcp://127.0.0.1:0")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
