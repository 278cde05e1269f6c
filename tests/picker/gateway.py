"""A scripted gateway, for what Envoy cannot be made to do on cue. See also tests/deploy."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from grpc_health.v1 import health_pb2, health_pb2_grpc
from multidict import CIMultiDict

from tests.support.prompts import CHAT
from tests.support.router import JSON, Reply

DESTINATION = "x-gateway-destination-endpoint"


def endpoint(backend):
    return backend.url.partition("//")[2]


@dataclass
class Pick:
    """The request as the gateway would send it on."""

    endpoints: list
    headers: CIMultiDict
    chunks: list

    @property
    def body(self):
        return b"".join(self.chunks)


class Call:
    def __init__(self, rpc):
        self.rpc = rpc
        self._headers, self._has_body = CIMultiDict(), False

    async def send(self, metadata=None, **fields):
        message = ProcessingRequest(**fields)
        for namespace, values in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(values)
        await self.rpc.write(message)

    async def send_head(
        self, path=CHAT, headers=None, method="POST", subset=None, has_body=True, **fields
    ):
        self._headers = CIMultiDict({":method": method, ":path": path, **JSON, **(headers or {})})
        self._has_body = has_body and method == "POST"
        hint = {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}}
        head = _head(self._headers, not self._has_body)
        await self.send(None if subset is None else hint, request_headers=head, **fields)

    async def send_body(self, body, ends=True):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        for start in range(0, len(data) or 1, 50_000):
            is_last = ends and start + 50_000 >= len(data)
            chunk = {"body": data[start : start + 50_000], "end_of_stream": is_last}
            await self.send(request_body=chunk)

    async def pick(self):
        """A `Pick`, or the picker's own `Reply`."""
        answer = await self.rpc.read()
        if answer.HasField("immediate_response"):
            own = answer.immediate_response
            return Reply(own.status.code, _mutated(CIMultiDict(), own.headers), own.body)
        headers = _mutated(self._headers, answer.request_headers.response.header_mutation)
        assert headers.getall(DESTINATION) == [answer.dynamic_metadata["envoy.lb"][DESTINATION]]
        chunks = await self._chunks("request_body") if self._has_body else []
        return Pick(headers[DESTINATION].split(","), headers, chunks)

    async def _chunks(self, kind):
        chunks = []
        while (answer := await self.rpc.read()).HasField(kind):
            streamed = getattr(answer, kind).response.body_mutation.streamed_response
            chunks.append(streamed.body)
            if streamed.end_of_stream:
                return chunks
        assert answer.HasField(kind.replace("body", "trailers"))
        return chunks

    async def reply_head(self, status=200, headers=JSON, served=None):
        """The headers that the client gets."""
        headers = CIMultiDict({":status": str(status), **headers})
        metadata = served and {"envoy.lb": {f"{DESTINATION}-served": served}}
        await self.send(metadata, response_headers=_head(headers, False))
        answer = await self.rpc.read()
        assert answer.HasField("response_headers")
        return _mutated(headers, answer.response_headers.response.header_mutation)

    async def reply_piece(self, piece):
        await self.send(response_body={"body": piece})
        echo = (await self.rpc.read()).response_body.response.body_mutation.streamed_response
        assert (echo.body, echo.end_of_stream) == (piece, False)

    async def reply_end(self, piece=b""):
        await self.send(response_body={"body": piece, "end_of_stream": True})
        assert b"".join(await self._chunks("response_body")) == piece
        assert await self.rpc.code() == grpc.StatusCode.OK


class Gateway:
    def __init__(self, channel, router):
        self.channel = channel
        self.router = router

    def call(self):
        return Call(ExternalProcessorStub(self.channel).Process())

    async def open(self, body, path=CHAT, headers=None, **options):
        call = self.call()
        await call.send_head(path, headers, "GET" if body is None else "POST", **options)
        if body is not None:
            await call.send_body(body)
        return call

    async def pick(self, body, path=CHAT, headers=None, **options):
        """For a client that leaves as soon as its request has been routed."""
        call = await self.open(body, path, headers, **options)
        pick = await call.pick()
        call.rpc.cancel()
        return pick

    async def post(self, body, path=CHAT, headers=None, use=None, **options):
        """All the way. With `use`, that backend serves, whatever was picked."""
        call = await self.open(body, path, headers, **options)
        if isinstance(pick := await call.pick(), Reply):
            return pick
        served = endpoint(use) if use else pick.endpoints[0]
        method, path = pick.headers.pop(":method"), pick.headers.pop(":path")
        async with self.router.http.request(
            method, f"http://{served}{path}", headers=pick.headers, data=pick.body or None
        ) as reply:
            whole = await reply.read()
        headers = await call.reply_head(reply.status, reply.headers, served)
        # Cut in the middle of events, as a gateway may.
        for start in range(0, len(whole), 97):
            await call.reply_piece(whole[start : start + 97])
        await call.reply_end()
        return Reply(reply.status, headers, whole)

    async def is_serving(self, service):
        check = health_pb2_grpc.HealthStub(self.channel).Check
        reply = await check(health_pb2.HealthCheckRequest(service=service))
        return reply.status == reply.SERVING


@contextlib.asynccontextmanager
async def mortal_gateway(router):
    """Gives a `Gateway`, and a function that cuts its connection with no word of HTTP/2."""
    writers, pumps = [], []

    async def pump(reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", router.inside.picker.port)
        writers.extend((writer, onward))
        pumps.extend(map(asyncio.create_task, (pump(reader, onward), pump(back, writer))))

    def die():
        server.close()
        for task in pumps:
            task.cancel()
        for writer in writers:
            writer.transport.abort()

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            yield Gateway(channel, router), die
        finally:
            die()


def _head(headers, ends):
    listed = [{"key": name.lower(), "raw_value": text.encode()} for name, text in headers.items()]
    return {"headers": {"headers": listed}, "end_of_stream": ends}


def _mutated(headers, mutation):
    headers = headers.copy()
    for name in mutation.remove_headers:
        headers.popall(name, None)
    for option in mutation.set_headers:
        assert option.append_action == option.OVERWRITE_IF_EXISTS_OR_ADD
        headers[option.header.key] = option.header.raw_value.decode()
    return headers
