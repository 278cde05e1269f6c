"""A backend that answers at once, and costs far less than the router in front of it.

A token is four bytes of the messages. A conversation is named by the start of its first message,
and only ever grows. That is enough to render, keep a cache, publish events and report true usage.
"""

import asyncio
import itertools
import re
import time
from collections import OrderedDict
from typing import Any, cast

import msgspec
import zmq

from router.tools.engine.blocks import BlockRemoved, BlockStored, EventBatch

MODEL = "stub"
NAME_BYTES = 16
TOKEN_BYTES, BLOCK_TOKENS = 4, 16
BLOCK_BYTES = TOKEN_BYTES * BLOCK_TOKENS
CACHE_BLOCKS = 1 << 17
# The rest of a larger body is read and dropped.
KEPT_BYTES = 1 << 19

_CHAT = b"/v1/chat/completions"
_RENDER, _TOKENIZE = (_CHAT + b"/render", "token_ids"), (b"/tokenize", "tokens")
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_ANSWER = (
    b'{"id":"chatcmpl-8c1f0a7be3d94a52","object":"chat.completion","created":1,"model":"stub",'
    b'"choices":[{"index":0,"message":{"role":"assistant","content":"Yes."},'
    b'"finish_reason":"stop"}],"usage":{"prompt_tokens":%d,"completion_tokens":2%b}}'
)
_DETAILS = b',"prompt_tokens_details":{"cached_tokens":%d}'
_EVENT = (
    b'data: {"id":"chatcmpl-8c1f0a7be3d94a52","object":"chat.completion.chunk","created":1,'
    b'"model":"stub","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":null}]}\n\n'
)
_LAST_EVENTS = (
    b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"length"}]}\n\n'
    b'data: {"choices":[],"usage":{"prompt_tokens":%d,"completion_tokens":2%b}}\n\n'
    b"data: [DONE]\n\n"
)
CHUNK = b"%x\r\n%b\r\n" % (len(_EVENT), _EVENT)
_METRICS = (
    'vllm:num_requests_running{engine="0",model_name="stub"} 0\n'
    'vllm:num_requests_waiting{engine="0",model_name="stub"} 0\n'
    f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{CACHE_BLOCKS}"}} 1\n'
)
_COUNTERS = b"".join(
    b'vllm:%b_total{engine="0",model_name="stub"} %%d\n' % name
    for name in (b"generation_tokens", b"prefix_cache_queries", b"prefix_cache_hits")
)


def _tokens(text: memoryview) -> list[int]:
    return text[: len(text) // TOKEN_BYTES * TOKEN_BYTES].cast("H")[::2].tolist()


class Stub:
    """`async with Stub() as backend` serves at `backend.url`.

    Without flags it is like vLLM without them: it only tokenizes, and tells nothing of its cache.
    """

    def __init__(self, has_flags: bool = True, renders: bool = True) -> None:
        self.url, self.port = "", 0
        self.rendered = self.stored_blocks = 0
        self._has_flags = has_flags
        layout_path, self._layout_field = _RENDER if has_flags else _TOKENIZE
        self._paths = (_CHAT, layout_path) if renders else (_CHAT,)
        self.queried_tokens = self.hit_tokens = 0
        self.connections: list[asyncio.Transport] = []
        # By conversation: where the caller writes its chunks, and what ends it.
        self.streams: dict[bytes, tuple[asyncio.Transport, bytes]] = {}
        self._held: OrderedDict[bytes, range] = OrderedDict()  # block hashes, by conversation
        self._held_blocks = 0
        self._first_hashes = itertools.count(1 << 62, 1 << 20)
        self._sequence, self._steps = itertools.count(), itertools.count(1)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._events = self._context.socket(zmq.PUB)
        self._events.setsockopt(zmq.SNDHWM, 100_000)
        self._events.bind("tcp://127.0.0.1:0")
        self.endpoint = self._events.getsockopt_string(zmq.LAST_ENDPOINT)
        pages: dict[bytes, Any] = {
            b"/health": {},
            b"/version": {"version": "0.32.0"},
            b"/v1/models": {"object": "list", "data": [{"id": MODEL, "root": MODEL}]},
            b"/kv_event_sources": {"0": {"endpoint": self.endpoint}} if has_flags else {},
        }
        self._pages = {path: msgspec.json.encode(page) for path, page in pages.items()}
        self._pages[b"/metrics"] = _METRICS.encode()

    async def __aenter__(self) -> "Stub":
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: _Connection(self), "127.0.0.1", 0, backlog=2048
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *error: object) -> None:
        self._server.close()
        for transport in self.connections:
            transport.abort()
        self._context.destroy(linger=0)

    @property
    def is_full(self) -> bool:
        return self.stored_blocks > CACHE_BLOCKS

    def reply(self, path: bytes, body: bytes, transport: asyncio.Transport) -> bytes:
        if not body:
            page = self._pages.get(path)
            if page and path == b"/metrics":  # with no steps, streams that wait make it look hung
                page += _COUNTERS % (next(self._steps), self.queried_tokens, self.hit_tokens)
            return _OK % (len(page), page) if page else _NOT_FOUND
        if path not in self._paths:
            return _NOT_FOUND
        start = body.index(b'"content":"') + len(b'"content":"')
        end = len(body) if len(body) >= KEPT_BYTES else body.rindex(b'"}]')
        text = memoryview(body)[start:end]
        if path != _CHAT:
            self.rendered += 1
            page = msgspec.json.encode({self._layout_field: _tokens(text)})
            return _OK % (len(page), page)
        tokens, cached = len(text) // TOKEN_BYTES, self.prefill(text)
        self.queried_tokens += tokens
        self.hit_tokens += cached
        usage = tokens, _DETAILS % cached if self._has_flags else b""
        if b'"stream":true' in body[:start] + body[end:]:
            last = _LAST_EVENTS % usage
            ending = b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last)
            self.streams[bytes(text[:NAME_BYTES])] = transport, ending
            return _STREAM + CHUNK
        page = _ANSWER % usage
        return _OK % (len(page), page)

    def prefill(self, text: memoryview) -> int:
        """Stores a prompt's blocks, and returns how many of its tokens were cached."""
        name, blocks = bytes(text[:NAME_BYTES]), len(text) // BLOCK_BYTES
        held = self._held.pop(name, None) or range(first := next(self._first_hashes), first)
        self._held[name] = grown = range(held.start, held.start + max(blocks, len(held)))
        if new := grown[len(held) :]:
            self._held_blocks += len(new)
            self.stored_blocks += len(new)
            evicted = self._evict()
            if self._has_flags:
                added = text[len(held) * BLOCK_BYTES : blocks * BLOCK_BYTES]
                self._publish(evicted, held[-1] if held else None, new, added)
        return BLOCK_TOKENS * min(len(held), (len(text) // TOKEN_BYTES - 1) // BLOCK_TOKENS)

    def _evict(self) -> list[range]:
        evicted = []
        while self._held_blocks > CACHE_BLOCKS:
            evicted.append(self._held.popitem(last=False)[1])
            self._held_blocks -= len(evicted[-1])
        return evicted

    def _publish(
        self, evicted: list[range], parent: int | None, new: range, text: memoryview
    ) -> None:
        """Removals are one event a block, tail first, as vLLM sends them."""
        removed = [BlockRemoved((block,)) for hashes in evicted for block in reversed(hashes)]
        stored = BlockStored(
            block_hashes=list(new),
            parent_block_hash=parent,
            token_ids=_tokens(text),
            block_size=BLOCK_TOKENS,
            extra_keys=[None] * len(new),
        )
        batch = msgspec.msgpack.encode(EventBatch(time.time(), [*removed, stored]))
        self._events.send_multipart((b"", next(self._sequence).to_bytes(8), batch))


class _Connection(asyncio.Protocol):
    """HTTP/1.1 without pipelining. Routers send a Content-Length, and Envoy may send chunks."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._head = b""
        self._path: bytes | None = None
        self._pieces: list[bytes] = []
        self._length = self._received = 0
        self._chunks: bytearray | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._stub.connections.append(self._transport)

    def data_received(self, data: bytes) -> None:
        if self._path is None:
            head, is_whole, data = (self._head + data).partition(b"\r\n\r\n")
            self._head = b"" if is_whole else head
            if not is_whole:
                return
            length = _LENGTH.search(head)
            self._path = head.split(b" ", 2)[1]
            self._length, self._received = int(length[1]) if length else 0, 0
            self._chunks = bytearray() if not length and b"chunked" in head else None
        if self._chunks is not None:
            self._chunks += data
            if not self._chunks.endswith(b"\r\n0\r\n\r\n"):
                return
            data = b"".join(self._chunks.split(b"\r\n")[1::2])  # compact JSON has no line break
        if self._received < KEPT_BYTES:
            self._pieces.append(data[: KEPT_BYTES - self._received])
        self._received += len(data)
        if self._received >= self._length:
            path, body = self._path, b"".join(self._pieces)
            self._path, self._pieces = None, []
            self._transport.write(self._stub.reply(path, body, self._transport))
