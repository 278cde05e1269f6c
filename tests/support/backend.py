"""A mock vLLM server or renderer on loopback, with a prefix cache that never evicts by itself.

Each request has a kind: generate, render, stored (GET or cancel of a response), health, models,
version, metrics, sources, fingerprint, or other. For any kind:

    backend.script("generate", answer(500), reset)    the next two, then as usual
    backend.always["render"] = hang                   until it is deleted again
    gate = backend.hold("generate")                   all wait for `gate.set()`
    backend.seen("render")                            what has arrived
"""

import asyncio
import functools
import json
import time
import uuid
from collections import defaultdict, deque
from itertools import takewhile

from aiohttp import web
from yarl import URL

from tests.support.events import Chain, Publisher
from tests.support.ports import reserved_port
from tests.support.prompts import (
    API_PATHS,
    BLOCK,
    CHAT,
    COMPLETIONS,
    MEDIA_TOKENS,
    MODEL,
    RESPONSES,
    render,
)
from tests.support.replies import answer, generation, stream

_KINDS = {
    **dict.fromkeys(API_PATHS, "generate"),
    **{f"{path}/render": "render" for path in API_PATHS},
    "/health": "health",
    "/v1/models": "models",
    "/version": "version",
    "/metrics": "metrics",
    "/kv_event_sources": "sources",
    "/inference/v1/render_fingerprint": "fingerprint",
}


class Seen:
    def __init__(self, kind, request, body):
        self.kind = kind
        self.request = request
        self.path = request.raw_path
        self.headers = request.headers
        self.body = body
        self.outcome = None  # then "answered", or "aborted" if the connection closed first

    @functools.cached_property
    def json(self):
        return json.loads(self.body)


class MockBackend:
    """`events` and `replay` are fixed at the start. Most other attributes may change."""

    def __init__(
        self,
        *,
        model=MODEL,
        root=None,
        version="0.35.0",
        api_key=None,
        events=True,
        replay="topic",
        topic="",
        ranks=(0,),
        block_size=BLOCK,
        gpu_blocks=100_000,
        max_model_len=None,
        max_loras=None,
        host="127.0.0.1",
        tls=None,
        keep_alive_s=75.0,
    ):
        self.model, self.root, self.version, self.api_key = model, root, version, api_key
        self.block_size, self.gpu_blocks = block_size, gpu_blocks
        self.adapters = []
        self.resolvable = []  # adapters that it lists only after their first use
        self.max_model_len, self.max_loras = max_model_len, max_loras
        self.template = None  # if set, it has a render fingerprint, which covers this
        self.awake = True
        self.layout_routes = {"render"}  # and "tokenize", if that is to give tokens
        self.queried_tokens = self.hit_tokens = 0
        self.caches = True
        self.reports_cached_tokens = True
        self.other_requests = 0  # the running requests of other routers, in its metrics
        self.generated_tokens = 0
        self.kv_usage = 0.0
        self.waiting = 0  # the requests that its metrics show as queued
        self.render = functools.partial(render, media_tokens=MEDIA_TOKENS)  # body to `Rendered`
        self.always = {}
        self.ranks = list(ranks)
        self.publishers = [Publisher(replay, topic, host) for _ in ranks if events]
        self.url = None
        self._host, self._port, self._tls, self._keep_alive_s = host, 0, tls, keep_alive_s
        self._scripts = defaultdict(deque)
        self._gates = {}
        self._seen = defaultdict(list)
        self._server = None

    async def start(self):
        """After `stop`, it is a new and empty engine on the same ports."""
        self.held = [set() for _ in self.ranks]  # block hashes
        self.responses = {}
        self.started_at = time.time()
        for publisher in self.publishers:
            publisher.start()
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=self._keep_alive_s,
        )
        self._port = self._port or reserved_port(self._host)
        self._socket = await asyncio.get_running_loop().create_server(
            self._server, self._host, self._port, ssl=self._tls, backlog=2048
        )
        scheme = "https" if self._tls else "http"
        self.url = str(URL.build(scheme=scheme, host=self._host, port=self._port))

    async def stop(self):
        """As if it were killed."""
        server, self._server = self._server, None
        if server:
            self._socket.close()
            await asyncio.sleep(0)
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await asyncio.sleep(0)
            await server.shutdown(1.0)
            for publisher in self.publishers:
                await publisher.stop()

    async def restart(self):
        await self.stop()
        await self.start()

    @property
    def publisher(self):
        return self.publishers[0]

    def script(self, kind, *handlers):
        self._scripts[kind].extend(handlers)

    def hold(self, kind):
        self._gates[kind] = asyncio.Event()
        return self._gates[kind]

    def seen(self, kind="generate"):
        return self._seen[kind]

    def count(self, kind="generate"):
        return len(self._seen[kind])

    def open(self, kind="generate"):
        return sum(seen.outcome is None for seen in self._seen[kind])

    def chain(self, body):
        adapter = body.get("model") if body.get("model") in self.adapters else None
        return Chain(self.render(body), self.block_size, adapter)

    def store(self, body, position=0, announce=True):
        """Caches a prompt on the rank at that position. Returns how many blocks it had before."""
        chain, held = self.chain(body), self.held[position]
        before = len(list(takewhile(held.__contains__, chain.hashes)))
        held.update(chain.hashes)
        if announce and self.publishers and before < len(chain.hashes):
            self.publishers[position].publish(chain.stored(before))
        return before

    async def _handle(self, request):
        kind = _KINDS.get(request.path, "stored" if request.path.startswith(RESPONSES) else "other")
        if request.path == "/tokenize" and "tokenize" in self.layout_routes:
            kind = "tokenize"
        seen = Seen(kind, request, await request.content.read())
        # A canary meets what all generations meet, but takes no script and is counted apart.
        is_canary = kind == "generate" and "warmroute" in request.headers.get("Via", "")
        self._seen["canary" if is_canary else kind].append(seen)
        try:
            if gate := self._gates.get(kind):
                await gate.wait()
            script = None if is_canary else self._scripts[kind]
            reply = await (script.popleft() if script else self.always.get(kind, self.as_usual))(
                seen
            )
            seen.outcome = "answered"
            return reply
        except ConnectionError:
            return web.Response(status=499)
        finally:
            seen.outcome = seen.outcome or "aborted"

    async def as_usual(self, seen):
        """The handler for what is not scripted."""
        guarded = self.api_key and seen.path.startswith(("/v1", "/v2"))
        if guarded and seen.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if seen.kind in ("generate", "render") or (seen.kind == "other" and seen.body[:1] == b"{"):
            model = seen.json.get("model")
            if model in self.resolvable and model not in self.adapters:
                self.adapters.append(model)
            if model and model not in (self.model, *self.adapters):
                error = {"message": f"The model `{model}` does not exist.", "code": 404}
                return web.json_response({"error": error}, status=404)
            limit = self.max_model_len
            if limit and len(self.render(seen.json).tokens) >= limit:
                error = {"message": f"This model's maximum context length is {limit} tokens."}
                return web.json_response({"error": error | {"code": 400}}, status=400)
        return await getattr(self, f"_{seen.kind}")(seen)

    async def _generate(self, seen):
        path, body = seen.request.path, seen.json
        if body.get("previous_response_id") not in (None, *self.responses):
            return await answer(404)(seen)
        tokens = len(self.render(body).tokens)
        blocks = (
            self.store(body, int(seen.headers.get("X-data-parallel-rank", 0))) if self.caches else 0
        )
        cached = min(blocks, max(0, tokens - 1) // self.block_size) * self.block_size
        self.generated_tokens += 1
        self.queried_tokens += tokens
        self.hit_tokens += cached
        reply_id = body.get("request_id") or f"resp_{uuid.uuid4().hex}"
        whole, events = generation(
            path,
            reply_id,
            f"from {self.url}",
            tokens,
            cached if self.reports_cached_tokens else None,
        )
        if path == RESPONSES:
            self.responses[reply_id] = whole
        if not body.get("stream"):
            return web.json_response(whole)
        if path in (CHAT, COMPLETIONS) and not body.get("stream_options"):
            del events[-2]  # the usage
        return await stream(*events)(seen)

    async def _tokenize(self, seen):
        return web.json_response({"tokens": self.render(seen.json).tokens})

    async def _render(self, seen):
        if "render" not in self.layout_routes:
            return web.json_response({"detail": "Not Found"}, status=404)
        reply = self.render(seen.json).reply()
        return web.json_response([reply] if seen.path.startswith(COMPLETIONS) else reply)

    async def _stored(self, seen):
        response = self.responses.get(seen.request.path.split("/")[3])
        return await answer(200 if response else 404, response)(seen)

    async def _other(self, seen):
        return web.json_response({"path": seen.path, "backend": self.url})

    async def _health(self, seen):
        return web.Response()

    async def _models(self, seen):
        cards = [{"id": self.model, "object": "model", "root": self.root or self.model}]
        if self.max_model_len:
            cards[0]["max_model_len"] = self.max_model_len
        cards += [{"id": name, "root": f"/{name}", "parent": self.model} for name in self.adapters]
        return web.json_response({"object": "list", "data": cards})

    async def _version(self, seen):
        return web.json_response({"version": self.version})

    async def _fingerprint(self, seen):
        if self.template is None:
            return await answer(404)(seen)
        name = f"rf1:{self.template}:vllm-py/{self.version}"
        manifest = {"files": {"config.json": "0"}, "flags": {"chat_template": self.template}}
        return web.json_response({"render_fingerprint": name, "manifest": manifest})

    async def _sources(self, seen):
        pairs = zip(self.ranks, self.publishers, strict=False)
        return web.json_response({rank: publisher.source for rank, publisher in pairs})

    async def _metrics(self, seen):
        running = self.open() // len(self.ranks) + self.other_requests
        lines = [f"process_start_time_seconds {self.started_at}"]
        if self.max_loras:
            names = {one.json["model"] for one in self.seen() if one.outcome is None}
            active = ",".join(names.intersection(self.adapters))
            labels = f'max_lora="{self.max_loras}",running_lora_adapters="{active}"'
            lines.append(f"vllm:lora_requests_info{{{labels}}} {time.time()}")
        for rank in self.ranks:
            labels = f'engine="{rank}",model_name="{self.model}"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {running}",
                f"vllm:num_requests_waiting{{{labels}}} {self.waiting}",
                f"vllm:kv_cache_usage_perc{{{labels}}} {self.kv_usage}",
                f"vllm:generation_tokens_total{{{labels}}} {self.generated_tokens}",
                f"vllm:prefix_cache_queries_total{{{labels}}} {self.queried_tokens}",
                f"vllm:prefix_cache_hits_total{{{labels}}} {self.hit_tokens}",
                f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {int(self.awake)}',
                f'vllm:cache_config_info{{block_size="{self.block_size}",engine="{rank}",'
                f'enable_prefix_caching="{self.caches}",num_gpu_blocks="{self.gpu_blocks}"}} 1',
            ]
        return web.Response(text="\n".join(lines) + "\n")
