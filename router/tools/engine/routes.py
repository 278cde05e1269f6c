"""vLLM's HTTP routes."""

import base64
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from router.protocol.apis import APIS, CHAT, COMPLETIONS, MESSAGES, Api
from router.protocol.errors import ApiError
from router.tools.engine import bodies
from router.tools.engine.frontend import MAX_BYTES, Frontend
from router.tools.engine.metrics import EngineMetrics
from router.tools.engine.publisher import Publisher
from router.tools.engine.replies import DONE, REPLIES, Json, Reply
from router.tools.engine.runner import Runner
from router.tools.engine.scheduler import Request
from router.tools.engine.stepper import Delta, Deltas, Stepper

# The release whose wire this engine speaks.
VLLM_VERSION = "0.32.0"


@dataclass(frozen=True)
class Routes:
    runner: Runner
    frontend: Frontend
    stepper: Stepper
    publisher: Publisher
    metrics: EngineMetrics
    block_size: int
    max_model_len: int
    api_key: str | None

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BYTES)
        for api in APIS.values():
            app.router.add_post(api.path, partial(self._generate, api))
            app.router.add_post(f"{api.path}/render", partial(self._render, api))
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/version", self._version)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/kv_event_sources", self._event_sources)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Like vLLM, this leaves everything outside /v1 open, and does not read x-api-key.
        if self.api_key and request.path.startswith("/v1"):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
                return _json({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except ApiError as error:
            openai_shaped = error.reason == "schema" or request.path.endswith("/render")
            body = error.body(CHAT.path if openai_shaped else request.path)
            return web.Response(body=body, status=error.status, content_type="application/json")

    async def _generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        body = bodies.parse(await request.read(), api)
        prompts = await self.frontend.requests(api, body)
        reply = REPLIES[api](body, self.runner.name, prompts, self.block_size)
        with self.stepper.generate(reply.requests) as deltas:
            if not body.stream:
                while reply.unfinished:
                    await _next_delta(reply, deltas)
                return _json(reply.whole())
            stream = web.StreamResponse(
                headers={"Content-Type": "text/event-stream; charset=utf-8"}
            )
            with suppress(ConnectionError):
                await stream.prepare(request)
                await _stream(api, reply, deltas, stream)
            return stream

    async def _render(self, api: Api, request: web.Request) -> web.Response:
        body = bodies.parse(await request.read(), api)
        if body.previous_response_id:
            field = "previous_response_id"
            raise ApiError(400, "state", f"A request with `{field}` is not rendered.", field)
        jobs = await self.frontend.requests(api, body)
        rendered = [self._rendered(api, body, job) for job in jobs]
        return _json(rendered if api is COMPLETIONS else rendered[0])

    def _rendered(self, api: Api, body: bodies.Body, job: Request) -> Json:
        media = job.prompt.media
        tensors = (base64.b64encode(self.runner.tensor(item)).decode() for item in media)
        features = {
            "mm_hashes": {"image": [item.identifier for item in media]},
            "mm_placeholders": {
                "image": [{"offset": item.offset, "length": item.length} for item in media]
            },
            "kwargs_data": {"image": list(tensors)} if body.wants_tensors else None,
            "mm_metadata": None,
        }
        return {
            "request_id": REPLIES[api].id_prefix + secrets.token_hex(8),
            "token_ids": list(job.prompt.tokens),
            "features": features if media else None,
            "sampling_params": {
                "temperature": job.temperature,
                "max_tokens": job.max_tokens,
                "skip_reading_prefix_cache": not job.prompt.reads_cache,
            },
            "model": self.runner.name,
            "stream": bool(body.stream),
            "cache_salt": job.prompt.salt,
            "priority": 0,
        }

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = bodies.parse(await request.read(), None)
        if not (body.messages or isinstance(body.prompt, str)):
            raise ApiError(400, "schema", "Give `messages`, or a string as `prompt`.")
        [prompt] = await self.frontend.prompts(CHAT if body.messages else COMPLETIONS, body)
        tokens = list(prompt.tokens)
        return _json({"count": len(tokens), "max_model_len": self.max_model_len, "tokens": tokens})

    async def _models(self, request: web.Request) -> web.Response:
        model = {
            "id": self.runner.name,
            "object": "model",
            "created": int(self.metrics.started_at),
            "owned_by": "vllm",
            "root": self.runner.name,
            "parent": None,
            "max_model_len": self.max_model_len,
        }
        return _json({"object": "list", "data": [model]})

    async def _version(self, request: web.Request) -> web.Response:
        return _json({"version": VLLM_VERSION})

    async def _health(self, request: web.Request) -> web.Response:
        self.stepper.check_alive()
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self.metrics)
        return web.Response(body=text, content_type="text/plain", charset="utf-8")

    async def _event_sources(self, request: web.Request) -> web.Response:
        return _json({"0": self.publisher.source})


def _json(payload: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


async def _next_delta(reply: Reply, deltas: Deltas) -> Delta:
    delta = await deltas.get()
    if isinstance(delta, ApiError):
        raise delta
    reply.add(delta)
    return delta


async def _stream(api: Api, reply: Reply, deltas: Deltas, stream: web.StreamResponse) -> None:
    await stream.write(reply.opening())
    try:
        while reply.unfinished:
            delta = await _next_delta(reply, deltas)
            await stream.write(reply.chunk(delta, first=len(reply.pieces[delta.choice]) == 1))
    except ApiError as error:
        data = b"data: %b\n\n" % error.body(api.path)
        await stream.write_eof(b"event: error\n" + data if api is MESSAGES else data + DONE)
    else:
        await stream.write_eof(reply.closing())
