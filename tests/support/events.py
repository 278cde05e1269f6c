"""KV events as vLLM spells them, and a publisher that can lose them."""

import asyncio
import time
from collections import deque

import msgspec
import xxhash
import zmq
import zmq.asyncio
from yarl import URL

from tests.support.ports import reserved_port
from tests.support.prompts import BLOCK

CLEARED = {"type": "AllBlocksCleared"}
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class Chain:
    """The full blocks of a rendered prompt. `first` and `stop` select some of them."""

    def __init__(self, rendered, block_size=BLOCK, adapter=None):
        self.block_size = block_size
        self.hashes = []
        self._tokens = rendered.tokens
        self._adapter = adapter
        self._extra_keys = []
        for start in range(0, len(rendered.tokens) - block_size + 1, block_size):
            keys = [adapter] if adapter else []
            keys += [
                [identifier, offset - start]
                for _, identifier, offset, length in rendered.media
                if offset < start + block_size and offset + length > start
            ]
            keys += [rendered.salt] if rendered.salt and not start else []
            content = [self.hashes[-1:], self._tokens[start : start + block_size], keys]
            self.hashes.append(xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(content)))
            self._extra_keys.append(keys or None)

    def stored(self, first=0, stop=None, **fields):
        stop = len(self.hashes) if stop is None else stop
        return {
            "type": "BlockStored",
            "block_hashes": self.hashes[first:stop],
            "parent_block_hash": self.hashes[first - 1] if first else None,
            "token_ids": self._tokens[first * self.block_size : stop * self.block_size],
            "block_size": self.block_size,
            "lora_id": 1 if self._adapter else None,
            "medium": "GPU",
            "lora_name": self._adapter,
            "extra_keys": self._extra_keys[first:stop],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
            **fields,
        }

    def removed(self, first=0, stop=None, **fields):
        hashes = self.hashes[first:stop][::-1]
        return {
            "type": "BlockRemoved",
            "block_hashes": hashes,
            "medium": "GPU",
            "group_idx": 0,
            **fields,
        }


class Publisher:
    """`replay` is "topic", "no-topic" (the frames of older engines), or None."""

    def __init__(self, replay="topic", topic="", host="127.0.0.1", kept_batches=10_000):
        self.sequence = 0
        self.history = deque(maxlen=kept_batches)  # clear it to make replays expire
        self.replays = []  # the first number of each replay asked for
        self.may_replay = asyncio.Event()  # clear it to hold the answers
        self.may_replay.set()
        self.source = {"endpoint": None, "replay_endpoint": None, "topic": topic}
        self._layout = replay
        self._host = host
        self._context = None

    def start(self):
        """On the same ports as before, and from number 0."""
        self.sequence = 0
        self.history.clear()
        self._context = zmq.Context()
        self._context.ipv6 = ":" in self._host
        self._context.sndhwm = 100_000
        self._context.linger = 0
        self._live = self._bind(zmq.XPUB, "endpoint")
        self._subscribed = False
        self._server = None
        if self._layout:
            self._replay = self._bind(zmq.ROUTER, "replay_endpoint", zmq.asyncio.Socket)
            self._server = asyncio.create_task(self._serve_replays())

    def _bind(self, kind, name, socket_class=zmq.Socket):
        socket = self._context.socket(kind, socket_class=socket_class)
        if not self.source[name]:
            address = URL.build(scheme="tcp", host=self._host, port=reserved_port(self._host))
            self.source[name] = str(address)
        socket.bind(self.source[name])
        return socket

    async def stop(self):
        context, self._context = self._context, None
        if context:
            if self._server:
                self._server.cancel()
                await asyncio.wait([self._server])
                self._replay.close()
            self._live.close()
            context.term()

    async def restart(self):
        await self.stop()
        self.start()

    @property
    def is_running(self):
        return self._context is not None

    @property
    def has_subscriber(self):
        while self._live.poll(0):
            self._subscribed = self._live.recv()[0] == 1
        return self._subscribed

    def publish(self, *events, drop=False):
        """A dropped batch can still be replayed."""
        self.publish_raw(msgspec.msgpack.encode([time.time(), events, 0]), drop)

    def publish_raw(self, payload, drop=False):
        frames = [self.source["topic"].encode(), self.sequence.to_bytes(8), payload]
        self.history.append(frames)
        self.sequence += 1
        if not drop:
            self.send_frames(frames)

    def send_frames(self, frames):
        self._live.send_multipart(frames)

    async def _serve_replays(self):
        skipped = 0 if self._layout == "topic" else 1
        while True:
            client, _, start = await self._replay.recv_multipart()
            self.replays.append(int.from_bytes(start))
            await self.may_replay.wait()
            wanted = [frames for frames in self.history if frames[1] >= start]
            for frames in [*wanted, [b"", _END_OF_REPLAY, b""]]:
                await self._replay.send_multipart([client, b"", *frames[skipped:]])
