"""Relays a WebSocket session of /v1/realtime, message by message.

A client may name its model only in its first message, which it sends once an engine has greeted
it. So the session starts on any engine that has the route, and moves if that message says so.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass

import aiohttp
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web
from yarl import URL

from router.client import Client
from router.engines.base import decode_page
from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.protocol.request import Request
from router.proxy.connection import MAX_HEADER_BYTES
from router.proxy.exchange import Exchange
from router.routing.intake import Body, Intake
from router.routing.job import Fault, Job, Sender
from router.routing.plan import Plan
from router.routing.router import Router
from router.routing.stats import Trace
from router.routing.tenants import Tenants
from router.tasks import cancel_all
from router.upstream import CONNECT_TIMEOUT_S, Upstream

MAX_MESSAGE_BYTES = 16 << 20  # as in vLLM's server
HEARTBEAT_S = 30.0
_MAX_UPDATE_CHARACTERS = 65536
_NO_WEBSOCKET = "This route takes a WebSocket connection."
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_SILENT = logging.Logger("aiohttp", logging.CRITICAL)  # it would quote a header that it refuses

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


@dataclass(slots=True)
class _Event:
    type: str = ""
    model: str | None = None


@dataclass(slots=True)
class Realtime:
    tenants: Tenants
    intake: Intake
    router: Router
    fleet: Fleet
    upstream: Upstream

    async def relay(self, client: Client, route: str) -> None:
        """Raises ApiError."""
        if not (isinstance(client, Exchange) and client.is_upgrade):
            raise ApiError(400, "bad_http", _NO_WEBSOCKET)
        async with _with_aiohttp(client) as request:
            await self._relay(request, route)

    async def _relay(self, client: web.BaseRequest, route: str) -> None:
        limit = min(MAX_MESSAGE_BYTES, self.intake.memory.limits.body_bytes)
        ours = web.WebSocketResponse(max_msg_size=limit, compress=False, heartbeat=HEARTBEAT_S)
        if not ours.can_prepare(client):
            raise ApiError(400, "bad_http", _NO_WEBSOCKET)
        trace = self.router.open(route, client.headers)
        try:
            sender = await self.tenants.admit(route, client.headers.copy())
            for name in [x for x in sender.headers if x.lower().startswith("sec-websocket-")]:
                sender.headers.popall(name, None)
            async with contextlib.AsyncExitStack() as stack:
                model = client.query.get("model") or None
                plan, theirs = await self._connect(stack, client, sender, trace, model)
                await ours.prepare(client)
                trace.status = 101
                last = await _pass_until_first(theirs, ours)
                if named := self._other_model(last, plan):
                    plan.outcome = "ok"
                    await stack.aclose()
                    plan, theirs = await self._connect(stack, client, sender, trace, named)
                    await theirs.receive()  # the client has had its greeting
                if last.type in _DATA:
                    await _send(theirs, last)
                    last = await _race(_pass_all(theirs, ours), _pass_all(ours, theirs))
                code = _close_code(last)
                plan.outcome = "cut" if code == WSCloseCode.INTERNAL_ERROR else "ok"
                await ours.close(code=code)
                await theirs.close(code=code)
        except ApiError as error:
            trace.status, trace.error = error.status, error.reason
            if not ours.prepared:
                raise
            await ours.send_json({"type": "error", "error": error.message, "code": error.reason})
            await ours.close(code=WSCloseCode.TRY_AGAIN_LATER)
        except ConnectionError:
            if not ours.prepared:
                raise
            await ours.close(code=WSCloseCode.INTERNAL_ERROR)
        finally:
            self.router.close(trace)

    def _other_model(self, message: WSMessage, plan: Plan) -> str | None:
        """One that this engine does not serve, and another does."""
        is_short = message.type is WSMsgType.TEXT and len(message.data) <= _MAX_UPDATE_CHARACTERS
        event = decode_page(message.data.encode(), _Event) if is_short else None
        if event and event.type == "session.update" and event.model in self.fleet.by_model:
            return None if plan.backend in self.fleet.serving(event.model) else event.model
        return None

    async def _connect(
        self,
        stack: contextlib.AsyncExitStack,
        client: web.BaseRequest,
        sender: Sender,
        trace: Trace,
        model: str | None,
    ) -> tuple[Plan, aiohttp.ClientWebSocketResponse]:
        """`stack` ends both. Raises ApiError."""
        request = Request(client.rel_url.raw_path, {}, sender.tenant.caller.scope, model)
        sender = dataclasses.replace(sender, refused_by=set(sender.refused_by))
        job = Job(request, None, sender, Body(self.intake.memory), trace)
        if sender.refused_by:
            await self.tenants.prove(sender, model)
        await self.router.lay_out(job)
        if job.is_unlisted:  # the route knows no adapters
            raise self.fleet.why_unrouted(model)
        http = await stack.enter_async_context(aiohttp.ClientSession(middlewares=[_no_redirect]))
        lacking = False
        while True:
            try:
                plan = await self.router.plan(job)
            except ApiError:
                if lacking and not job.faults:
                    raise ApiError(404, "no_route", "No backend serves this route.") from None
                raise
            stack.callback(plan.close)
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    theirs = await http.ws_connect(
                        URL(plan.backend.url + client.rel_url.raw_path_qs, encoded=True),
                        headers=plan.headers(),
                        ssl=self.upstream.tls,
                        max_msg_size=MAX_MESSAGE_BYTES,
                        heartbeat=HEARTBEAT_S,
                    )
            except (aiohttp.ClientError, OSError) as error:
                if getattr(error, "status", None) in (403, 404):  # vLLM says 403
                    lacking, plan.outcome = True, "client_error"
                    backends = self.fleet.backends.values()
                    sender.refused_by.update(x for x in backends if x.group == plan.rank.group)
                else:
                    plan.outcome = "backend_error"
                    job.faults.append(Fault(plan.rank, "status", "it refused the session", True))
                plan.close()
            else:
                plan.begin(101)
                return plan, await stack.enter_async_context(theirs)


@contextlib.asynccontextmanager
async def _with_aiohttp(client: Exchange) -> AsyncIterator[web.BaseRequest]:
    """Gives aiohttp the connection, since it speaks WebSocket. Its handler only stands by."""
    parsed = asyncio.Future[web.BaseRequest]()

    async def stand_by(request: web.BaseRequest) -> web.StreamResponse:
        parsed.set_result(request)
        return await asyncio.Future()  # until the connection closes

    server = web.Server(
        stand_by,
        handler_cancellation=True,
        logger=_SILENT,
        access_log=None,
        max_field_size=MAX_HEADER_BYTES,
    )
    client.connection.switch(client, server())
    yield await parsed


async def _no_redirect(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """`ws_connect` would follow one."""
    reply = await handler(request)
    if 300 <= reply.status < 400:
        reply.close()
        raise aiohttp.ClientError
    return reply


async def _send(sink: Socket, message: WSMessage) -> None:
    await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)


async def _pass_all(source: Socket, sink: Socket) -> WSMessage:
    """Returns the message that ends the session."""
    while (message := await source.receive()).type in _DATA:
        await _send(sink, message)
    return message


async def _pass_until_first(theirs: Socket, ours: Socket) -> WSMessage:
    """The client's first message, or the one by which either side closes before it."""
    if (greeting := await theirs.receive()).type not in _DATA:
        return greeting
    await _send(ours, greeting)
    return await _race(_pass_all(theirs, ours), ours.receive())


async def _race(*steps: Coroutine[None, None, WSMessage]) -> WSMessage:
    """What the first to end gives."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        await cancel_all(tasks)


def _close_code(last: WSMessage) -> int:
    if last.type is not WSMsgType.CLOSE:
        return WSCloseCode.INTERNAL_ERROR
    return int(last.data or WSCloseCode.OK)
