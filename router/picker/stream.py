"""One ext_proc stream, which carries one HTTP request and then its reply.

Each message wants an answer. In the mode FULL_DUPLEX_STREAMED, which gateways use, the gateway
keeps no copy of a body and passes on only what the answers hold. A stream that ends with the status
OK lets its request go on unprocessed, so a refusal is always an answer of its own.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import grpc
from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse
from multidict import CIMultiDict

from router.protocol.errors import ApiError
from router.routing.intake import Body

DESTINATION = "x-gateway-destination-endpoint"
_SERVED, _SUBSET = f"{DESTINATION}-served", f"{DESTINATION}-subset"
_BALANCER, _HINTS = "envoy.lb", "envoy.lb.subset_hint"  # namespaces of metadata
MAX_CHUNK_BYTES = 62_000  # some gateways take no message over 64 kB
_DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED
_BREAKS_A_LINE = re.compile(r"[\r\n\0]").search


class ClosedError(Exception):
    """The client or the gateway has gone, or the gateway has answered by itself."""


class Stream:
    def __init__(self, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        self.method = self.path = self.query = ""
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.subset: frozenset[str] | None = None
        self.is_answered = False  # with a destination, or with a reply of ours
        self.status = 0  # of the reply
        self.reply_headers: CIMultiDict[str] = CIMultiDict()
        self.added_headers: Mapping[str, str] = {}  # to the reply
        self.served: str | None = None  # unless the gateway does not tell
        self.piece = b""  # of the reply's body, in the last message
        self.is_last = False  # that message ends its request or reply
        self._request_mode = self._reply_mode = _DUPLEX
        self._kind = ""  # of the last message
        self._has_body = False
        self._context = context

    @property
    def mode_problem(self) -> str | None:
        """In any other mode the request is on its way before its body is whole."""
        if self._request_mode in (_DUPLEX, ProcessingMode.BUFFERED):
            return None
        return "Set its request_body_mode to FULL_DUPLEX_STREAMED or BUFFERED."

    @property
    def peer(self) -> str:
        """Names the gateway's connection."""
        return self._context.peer()

    def takes_lists(self, tells_served: bool) -> bool:
        """Of endpoints. The protocol allows them, but some gateways fail the request for one.

        Envoy does, unless its load balancer is the one that also names the endpoint that served,
        and Envoy Gateway uses another. agentgateway does, though it names that endpoint.
        """
        pairs: Any = self._context.invocation_metadata() or ()
        metadata = dict(pairs)
        if any(name.startswith("x-envoy-") for name in metadata):
            return tells_served
        return bool(metadata.get("user-agent", "").startswith("grpc-"))

    @property
    def shows_reply(self) -> bool:
        return bool(self._reply_mode != ProcessingMode.NONE)

    async def read_head(self) -> None:
        """Raises ApiError. Any coroutine here may raise ClosedError."""
        message = await self._read()
        if self._kind != "request_headers":
            raise ApiError(400, "bad_http", "The gateway must send the request's headers first.")
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._reply_mode = message.protocol_config.response_body_mode
        self._has_body = not message.request_headers.end_of_stream
        self.is_last = not self._has_body
        pseudo, headers = _decode(message.request_headers)
        self.method = pseudo.get(":method", "POST")
        self.path, mark, query = pseudo.get(":path", "").partition("?")
        self.query = mark + query
        self._note_subset(message)
        # They go on to engines and render servers, in HTTP/1.1.
        if _BREAKS_A_LINE("".join([*headers.keys(), *headers.values()])):
            raise ApiError(400, "bad_http", "A header holds a line break.")
        self.headers = headers

    async def upload(self, body: Body) -> None:
        """Raises ApiError."""
        if self.is_last:
            return
        length = self.headers.get("Content-Length", "")
        body.expect(int(length) if length.isascii() and length.isdigit() and not length[18:] else 0)
        if self._request_mode != _DUPLEX:
            await self._write(ProcessingResponse(request_headers={}))
        await body.receive(self._pieces())

    async def _pieces(self) -> AsyncIterator[bytes]:
        while not self.is_last:
            message = await self._read()
            if self._kind == "response_headers":  # such as for a timeout of the gateway's
                self.is_answered = True
                self._note_reply(message)
                await self.pass_reply()
            if self._kind not in ("request_body", "request_trailers"):
                raise ClosedError
            self._note_subset(message)
            self.is_last = (
                message.request_body.end_of_stream
                or self._kind == "request_trailers"
                or self._request_mode != _DUPLEX
            )
            yield message.request_body.body

    async def forward(
        self, endpoints: Iterable[str], path: str, headers: CIMultiDict[str], body: Sequence[bytes]
    ) -> None:
        """Has the gateway send this in the request's place, to the first endpoint that it can."""
        destination, is_whole = ",".join(endpoints), self._request_mode != _DUPLEX
        answer = ProcessingResponse()
        answer.dynamic_metadata.fields[_BALANCER].struct_value[DESTINATION] = destination
        phase = answer.request_body if is_whole and self._has_body else answer.request_headers
        phase.response.clear_route_cache = True  # some gateways choose a route by the header
        changed, removed = self._differences(headers)
        changed[DESTINATION] = destination
        if path != self.path:
            changed[":path"] = path + self.query
        if self._has_body:
            changed["content-length"] = str(sum(map(len, body)))
            if is_whole:
                phase.response.body_mutation.body = b"".join(body)
        _set_headers(phase.response.header_mutation, changed)
        phase.response.header_mutation.remove_headers.extend(removed - changed.keys())
        await self._write(answer)
        if self._has_body and not is_whole:
            has_trailers = self._kind == "request_trailers"
            for echo in _echoes("request_body", body, not has_trailers):
                await self._write(echo)
            if has_trailers:
                await self._write(ProcessingResponse(request_trailers={}))
        self.is_answered = True

    def _differences(self, wanted: CIMultiDict[str]) -> tuple[dict[str, str], set[str]]:
        """The headers to set and to remove. The gateway minds the host and the framing."""
        given = self.headers
        changed = {x.lower(): wanted[x] for x in wanted if wanted.getall(x) != given.getall(x, ())}
        removed = {name.lower() for name in given if name not in wanted}
        removed -= {"host", "content-length"}
        # A compressed reply hides its usage, and the other two are not the client's to say.
        removed.update(name for name in ("accept-encoding", _SERVED, _SUBSET) if name in given)
        return changed, removed

    async def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """Has the gateway give this reply, or cut off the one that it has begun."""
        answer = ProcessingResponse(immediate_response={"status": {"code": status}, "body": body})
        _set_headers(answer.immediate_response.headers, headers)
        await self._write(answer)
        self.is_answered = True

    async def read_reply(self, silence_s: float | None = None) -> None:
        """The reply's next message. Raises TimeoutError."""
        if silence_s:
            async with asyncio.timeout(silence_s):
                return await self.read_reply()
        message = await self._read()
        while self._kind == "request_trailers":  # which follow a buffered body
            await self._write(ProcessingResponse(request_trailers={}))
            message = await self._read()
        if not self._kind.startswith("response"):
            raise ClosedError
        return self._note_reply(message)

    def _note_reply(self, message: Any) -> None:
        if self._kind == "response_headers":
            pseudo, self.reply_headers = _decode(message.response_headers)
            status = pseudo.get(":status", "")
            self.status = int(status) if re.fullmatch(r"[1-5]\d\d", status) else 200
            self.is_last = message.response_headers.end_of_stream or not self.shows_reply
            if (served := _metadata(message, _BALANCER, _SERVED)) is not None:
                self.served = served.string_value or None
        else:
            self.status, self.piece = self.status or 200, message.response_body.body
            self.is_last = message.response_body.end_of_stream or self._kind != "response_body"

    async def pass_on(self) -> None:
        """Lets the reply's last message through."""
        if self._kind == "response_body" and self._reply_mode == _DUPLEX:
            for echo in _echoes(self._kind, (self.piece,), self.is_last):
                await self._write(echo)
            return
        answer = ProcessingResponse(**{self._kind: {}})
        if self._kind == "response_headers":
            _set_headers(answer.response_headers.response.header_mutation, self.added_headers)
        await self._write(answer)

    async def pass_reply(self) -> None:
        """From its last message to its end, unread."""
        await self.pass_on()
        while not self.is_last:
            await self.read_reply()
            await self.pass_on()

    def _note_subset(self, message: Any) -> None:
        if (hint := _metadata(message, _HINTS, _SUBSET)) is not None:
            # A filter that copies it from a header makes one string of it.
            texts = [one.string_value for one in hint.list_value.values] or [hint.string_value]
            self.subset = frozenset(one.strip() for one in ",".join(texts).split(","))

    async def _read(self) -> Any:
        try:
            message = await self._context.read()
        except grpc.aio.BaseError:
            raise ClosedError from None
        if message is grpc.aio.EOF:
            raise ClosedError
        self._kind = message.WhichOneof("request") or ""
        return message

    async def _write(self, answer: Any) -> None:
        try:
            await self._context.write(answer)
        except grpc.aio.BaseError:
            raise ClosedError from None


def _decode(head: Any) -> tuple[dict[str, str], CIMultiDict[str]]:
    """The pseudo-headers, and the others."""
    pseudo, headers = {}, CIMultiDict[str]()
    for header in head.headers.headers:
        name, value = header.key, header.raw_value.decode(errors="surrogateescape") or header.value
        if name.startswith(":"):
            pseudo[name] = value
        else:
            headers.add(name, value)
    return pseudo, headers


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        option = mutation.set_headers.add(
            append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
        )
        option.header.key = name.lower()
        option.header.raw_value = value.encode(errors="surrogateescape")


def _metadata(message: Any, namespace: str, key: str) -> Any:
    values = message.metadata_context.filter_metadata.get(namespace)
    return None if values is None else values.fields.get(key)


def _echoes(kind: str, pieces: Iterable[bytes], is_last: bool) -> Iterator[Any]:
    """As few as will hold the pieces, since a message costs far more than a copy."""
    parts, room = [], MAX_CHUNK_BYTES
    for piece in pieces:
        start = 0
        while len(piece) - start > room:
            parts.append(piece[start : start + room])
            yield _echo(kind, b"".join(parts), False)
            parts, start, room = [], start + room, MAX_CHUNK_BYTES
        parts.append(piece[start:])
        room -= len(piece) - start
    yield _echo(kind, b"".join(parts), is_last)


def _echo(kind: str, chunk: bytes, is_last: bool) -> Any:
    answer = ProcessingResponse()
    streamed = getattr(answer, kind).response.body_mutation.streamed_response
    streamed.body, streamed.end_of_stream = chunk, is_last
    return answer
